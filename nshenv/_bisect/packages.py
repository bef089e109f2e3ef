"""Switching the packages of one scratch environment between those of two runs."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from .._code.archive import MAX_SIZE
from .._system.files import write_atomically
from .._workspace.environment import install_project
from .._workspace.indexes import Index
from .._workspace.installer import Installer
from .._workspace.plan import Plan
from .differences import requirement_in
from .trees import Tree, differing

_BUILD_FILE = re.compile(
    r".*(\.(c|cc|cpp|cxx|h|hpp|cu|cuh|pyx|pxd|rs|f90)|/setup\.(py|cfg)|/pyproject\.toml)"
)


class _Way(NamedTuple):
    """One way to install a requirement."""

    tool: str
    source: Index | None
    """None for the user's own indexes."""
    line: str

    def arguments(self) -> list[str]:
        return [*(self.source.options() if self.source else ()), "--", self.line]


class Packages:
    """The packages of a restore of the good run."""

    def __init__(self, good: Plan, bad: Plan, names: Collection[str], code: Tree) -> None:
        """`names` are the packages that may be switched, and `code` is what the project was installed from."""
        assert good.packages is not None
        self._good, self._bad, self._first_code = good, bad, code
        self._installer = Installer(good.layout.venv)
        self._tool = good.packages.tools[0]  # uv, where it is there, switches far faster.
        self._installed: dict[str, Plan | None] = dict.fromkeys(names, good)
        """Whose copy of each package is there; None after a failure, when that is not known."""
        self._built_code: Tree | None = code

    def _ways_to(self, plan: Plan, name: str) -> list[_Way]:
        """Return each way in which a run's copy of a package may be had, the likeliest first."""
        assert plan.packages is not None
        item, package = requirement_in(plan, name), (plan.record.python_packages or {})[name]
        assert item is not None
        wheel = plan.packages.packed_wheels.get(name)
        if wheel and plan.archive:
            # Two packs may have different wheels of one name.
            write_atomically(
                str(item.line), plan.archive.read(f"wheels/{wheel}", MAX_SIZE) or b"", overwrite=True
            )
        ways = plan.packages.ways_to(item, package.model_copy(update={"installer": self._tool}))
        return [_Way(tool, index, str(item.line)) for tool, index in ways]

    def _install(self, wanted: dict[str, Plan]) -> str | None:
        """Install packages, together where the usual index has them and else one by one."""
        ways = {name: self._ways_to(plan, name) for name, plan in wanted.items()}
        usual = {
            name: first.line
            for name, (first, *_) in ways.items()
            if first.source is None and "==" in first.line
        }
        if usual and not self._installer.install(self._tool, ["--", *usual.values()]):
            ways = {name: ways[name] for name in ways if name not in usual}
        for name, tries in ways.items():
            complaints = (self._installer.install(way.tool, way.arguments(), again=True) for way in tries)
            first = next(complaints)
            if first and all(complaints):
                return f"{name} would not install: {first}"
        return None

    def switch(self, as_in_bad: Collection[str]) -> str | None:
        """Make these packages the bad run's, and the others the good run's. Return why that failed, if it did."""
        sides = {name: self._bad if name in as_in_bad else self._good for name in self._installed}
        changed = {name: plan for name, plan in sides.items() if self._installed[name] is not plan}
        self._installed |= dict.fromkeys(changed)
        absent = [name for name, plan in changed.items() if name not in (plan.record.python_packages or ())]
        complaint = self._installer.uninstall(self._tool, absent) if absent else None
        complaint = complaint or self._install(
            {name: changed[name] for name in changed if name not in absent}
        )
        if not complaint:
            self._installed |= changed
        return complaint

    def _remove_build_folder(self, project: Path, code: Tree) -> None:
        """Remove what an earlier build left. setuptools would take it for newer than the sources, and install it."""
        folder = project / "build"
        prefix = f"{folder.relative_to(self._good.dest)}/"
        for file in folder.glob("**/*") if not folder.is_symlink() else ():
            if file.is_file() and prefix + str(file.relative_to(folder)) not in code:
                file.unlink()

    def rebuild_project(self, code: Tree) -> str | None:
        """Install the project anew if its install does not follow the code that is now in place."""
        assert self._good.packages is not None
        built, self._built_code = self._built_code, None
        is_new = code != built
        changed = [*differing(self._first_code, code), *differing(self._first_code, built or {})]
        has_other_build = built is None or any(map(_BUILD_FILE.fullmatch, changed))
        for name, (folder, is_editable) in self._good.packages.projects.items():
            # What an editable install built in place is put back before each trial.
            if folder.is_relative_to(self._good.layout.code) and (has_other_build if is_editable else is_new):
                recorded = (self._good.record.python_packages or {})[name]
                self._remove_build_folder(folder, code)
                complaint = self._installer.uninstall(self._tool, [name])
                complaint = complaint or install_project(
                    self._installer, self._tool, recorded, folder, is_editable
                )
                if complaint:
                    return f"{name} would not install: {complaint}"
        self._built_code = code
        return None
