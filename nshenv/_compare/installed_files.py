"""Checking the installed files against what their packages say they are."""

import functools
from collections.abc import Callable
from dataclasses import replace

from .._model import capture
from .._model.capture import Capture, shared
from .._model.markers import Kind
from .._model.selection import Selection
from .._probes.builds import edited_files
from .._probes.distributions import installed
from .._system.time_limit import deadline_in
from .change import Change, in_order
from .changes import Diff

_TIME_FOR_ALL_FILES = 3600


def with_edited_files(
    violations: Diff, selection: Selection, python: str | None, on_progress: Callable[[str], None]
) -> Diff:
    """Return the violations, and one more for each package whose files are not what its RECORD says."""

    def check(name: str) -> list[str] | None:
        on_progress(f"Checking the files of {name}")
        return edited_files(name)

    with capture.begin(Capture(deadline_in(_TIME_FOR_ALL_FILES), python=python)) as state:
        packages = state.read("", lambda: sorted(shared(installed).copies)) or []
        names = [
            name for name in packages if selection.holds(("python_packages", name, "files"), Kind.BUILDS)
        ]
        found = state.read_each({name: functools.partial(check, name) for name in names})
    failed = {problem["field"] or "*": problem["message"] for problem in state.problems}
    changes = [
        Change(
            f"python_packages.{name}.files",
            Kind.BUILDS,
            ["as installed", found.get(name)],
            reason=failed.get(name),
        )
        for name in [*filter(found.get, found), *failed]
    ]
    unlisted = [
        f"python_packages.{name}.files (no RECORD)"
        for name in names
        if found[name] is None and name not in failed
    ]
    return replace(
        violations,
        changes=in_order([*violations.changes, *changes]),
        not_compared=[*violations.not_compared, *unlisted],
    )
