"""The record's root."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any

from typing_extensions import Self

from .._model import capture, paths
from .._model.capture import DEFAULT_TIMEOUT, Capture, not_looked_at, shared
from .._model.knowledge import canonical_sha256, significant_values
from .._model.markers import ComparedAs, Kind
from .._model.section import Moment, Section
from .._model.selection import Selection, Terms, require_significant
from .._probes.interpreter import interpreter
from .._probes.variables import VARIABLE_KINDS, read_variables
from .._system import environ
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.process import deadline_in
from .._system.redaction import redact_arguments
from .._system.text import as_list
from . import git
from .batch import EnvironmentLSFInformationConfig, EnvironmentPBSInformationConfig
from .class_information import EnvironmentClassInformationConfig, class_of, source_of
from .conda import EnvironmentCondaConfig
from .git import GitRepositoryConfig
from .hardware import EnvironmentHardwareConfig
from .launcher import EnvironmentLauncherConfig
from .linux import EnvironmentLinuxEnvironmentConfig
from .packages import EnvironmentPackageConfig
from .slurm import EnvironmentSLURMInformationConfig
from .snapshot import EnvironmentSnapshotConfig
from .torch import EnvironmentTorchConfig

SCHEMA_VERSION = 1
RUN_DIRECTORIES = ("base_dir", "log_dir", "checkpoint_dir", "stdio_dir")


def version_number(python_version: str) -> str:
    """`3.11.7` from `3.11.7 (main, ...) [GCC 12.2.0]`. A free-threaded build gets a `t`."""
    return python_version.strip().partition(" ")[0] + ("t" if "free-threading" in python_version else "")


def can_skip(path: str) -> bool:
    """Whether a path names one field that has its own reader. A package's metadata is read as a whole."""
    is_metadata = re.match(r"python_packages\.[^.]+\.(?!git(\.|$))", path)
    return bool(paths.beneath(EnvironmentConfig, path)) and not is_metadata and not re.search(r"[*?\[]", path)


class EnvironmentProblemConfig(Section):
    """A field that could not be read, or not in full."""

    field: Annotated[str | None, Kind.VOLATILE] = None
    """Dotted path of the field."""

    message: Annotated[str | None, Kind.VOLATILE] = None
    """What went wrong."""


class EnvironmentConfig(Section):
    """What a run ran on."""

    schema_version: Annotated[int | None, Kind.VOLATILE] = None
    """Version of the record's format; null in a record that nshenv did not capture."""

    captured_at: Annotated[Moment | None, Kind.VOLATILE] = None
    """When the record was captured, in UTC."""

    cwd: Annotated[Path | None, Kind.CONTEXT] = None
    """The working directory."""

    argv: Annotated[list[str] | None, Kind.CONTEXT] = None
    """`sys.argv`, with credentials masked. For `python -m name`, it begins with `-m` and the name."""

    python_executable: Annotated[Path | None, Kind.CONTEXT] = None
    """Path of the interpreter."""

    python_path: Annotated[list[Path] | None, Kind.CONTEXT] = None
    """`sys.path`."""

    python_version: Annotated[str | None, Kind.PYTHON, ComparedAs(version_number)] = None
    """`sys.version`. Only the version number counts in a comparison."""

    python_implementation: Annotated[str | None, Kind.PYTHON] = None
    """Such as `CPython` or `PyPy`."""

    git: Annotated[GitRepositoryConfig | None, Kind.CODE] = None
    """The checkout that holds the run's code."""

    snapshot: Annotated[EnvironmentSnapshotConfig | None, Kind.CONTEXT] = None
    """The code snapshot that the process runs from."""

    config: Annotated[EnvironmentClassInformationConfig | None, Kind.CODE] = None
    """Class of the root config."""

    model: Annotated[EnvironmentClassInformationConfig | None, Kind.CODE] = None
    """Class of the model."""

    datamodule: Annotated[EnvironmentClassInformationConfig | None, Kind.CODE] = None
    """Class of the datamodule."""

    linux: Annotated[EnvironmentLinuxEnvironmentConfig | None, Kind.PLATFORM] = None
    """The operating system and the user."""

    hardware: Annotated[EnvironmentHardwareConfig | None, Kind.ACCELERATOR] = None
    """Processors, memory, disk and GPUs."""

    torch: Annotated[EnvironmentTorchConfig | None, Kind.PACKAGES] = None
    """torch's build and switches; null if it is not installed."""

    slurm: Annotated[EnvironmentSLURMInformationConfig | None, Kind.CONTEXT] = None
    """The SLURM job; null outside one."""

    lsf: Annotated[EnvironmentLSFInformationConfig | None, Kind.CONTEXT] = None
    """The LSF job; null outside one."""

    pbs: Annotated[EnvironmentPBSInformationConfig | None, Kind.CONTEXT] = None
    """The PBS job; null outside one."""

    launcher: Annotated[EnvironmentLauncherConfig | None, Kind.CONTEXT] = None
    """The processes that really run; null for a lone process."""

    base_dir: Annotated[Path | None, Kind.CONTEXT] = None
    """The run's top directory."""

    log_dir: Annotated[Path | None, Kind.CONTEXT] = None
    """The run's directory for logs."""

    checkpoint_dir: Annotated[Path | None, Kind.CONTEXT] = None
    """The run's directory for checkpoints."""

    stdio_dir: Annotated[Path | None, Kind.CONTEXT] = None
    """The run's directory for standard output and error."""

    seed: Annotated[int | None, Kind.NUMERICS] = None
    """The global random seed: as given, else `PL_GLOBAL_SEED`."""

    seed_workers: Annotated[bool | None, Kind.NUMERICS] = None
    """Whether data loader workers are seeded, from `PL_SEED_WORKERS`."""

    environment_variables: Annotated[dict[str, str] | None, Kind.CONTEXT, VARIABLE_KINDS] = None
    """The variables on the allow-list, with credentials masked. Those that change results are `numerics`."""

    python_packages: Annotated[dict[str, EnvironmentPackageConfig] | None, Kind.PACKAGES] = None
    """The installed packages, keyed by normalised name."""

    conda: Annotated[EnvironmentCondaConfig | None, Kind.PACKAGES] = None
    """The interpreter's conda environment; null if it has none."""

    problems: Annotated[list[EnvironmentProblemConfig] | None, Kind.VOLATILE] = None
    """The fields that could not be read, and why."""

    not_recorded: Annotated[list[str] | None, Kind.VOLATILE] = None
    """Dotted paths that were not looked at. `*` stands for any key."""

    @classmethod
    def from_current_environment(
        cls,
        root_config: object = None,
        model: object = None,
        datamodule: object = None,
        *,
        base_dir: PathLike | None = None,
        log_dir: PathLike | None = None,
        checkpoint_dir: PathLike | None = None,
        stdio_dir: PathLike | None = None,
        seed: int | None = None,
        git_root: PathLike | None = None,
        variables: Terms = (),
        skip: Terms = (),
        python: PathLike | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        strict: bool = False,
    ) -> Self:
        """Capture this process's environment. A field that cannot be read is null and listed in `problems`.

        Args:
            root_config: Its class is recorded. One with nshtrainer's `id` and `directory`, or with a
                `trainer` that has them, also supplies the four directories.
            model: A class or instance. Its source file is the first place where a repository is sought.
            datamodule: A class or instance.
            base_dir: With the next three, the run's directories. Files in them are not code.
            seed: The seed, if it is not in `PL_GLOBAL_SEED`.
            git_root: The repository to describe.
            variables: Names of more environment variables to record.
            skip: Dotted paths to leave unread, such as `hardware` or `git.changes_sha256`.
            python: Another interpreter to describe.
            timeout: Seconds after which child processes are given up.
            strict: Raise `NshenvError` at the first field that cannot be read.
        """
        state = Capture(
            deadline_in(timeout), strict, set(as_list(skip)), (python and os.fspath(python)) or None
        )
        given = dict(zip(RUN_DIRECTORIES, (base_dir, log_dir, checkpoint_dir, stdio_dir), strict=True))
        with capture.begin(state):
            for path in state.skip:
                if not can_skip(path):
                    state.fail(
                        path,
                        NshenvError("it was to be skipped, but no field that is read alone has this path"),
                    )
            folders = {
                name: state.read(name, _directory_reader(name, folder, root_config))
                for name, folder in given.items()
            }
            state.run_dirs = {name: folder for name, folder in folders.items() if isinstance(folder, Path)}
            if model is not None:
                source = state.read("model", lambda: shared(source_of, class_of(model)))
                state.model_source = source if isinstance(source, Path) else None
            if "git" not in state.skip:
                git.start_reading(git.locate, git_root)
            # The GPU probe has a share of the time, and git, which is already running, comes last.
            record = cls._collect(
                schema_version=lambda: SCHEMA_VERSION,
                captured_at=lambda: datetime.now(timezone.utc),
                cwd=Path.cwd,
                argv=_argv,
                python_executable=lambda: interpreter().executable or None,
                python_path=lambda: interpreter().path,
                python_version=lambda: interpreter().version,
                python_implementation=lambda: interpreter().implementation,
                snapshot=EnvironmentSnapshotConfig.from_current_environment,
                config=_class_reader(root_config),
                model=_class_reader(model),
                datamodule=_class_reader(datamodule),
                linux=EnvironmentLinuxEnvironmentConfig.from_current_environment,
                hardware=EnvironmentHardwareConfig.from_current_environment,
                torch=EnvironmentTorchConfig.from_current_environment,
                slurm=EnvironmentSLURMInformationConfig.from_current_environment,
                lsf=EnvironmentLSFInformationConfig.from_current_environment,
                pbs=EnvironmentPBSInformationConfig.from_current_environment,
                launcher=EnvironmentLauncherConfig.from_current_environment,
                seed=lambda: environ.integer("PL_GLOBAL_SEED") if seed is None else seed,
                seed_workers=lambda: None if (on := environ.integer("PL_SEED_WORKERS")) is None else bool(on),
                environment_variables=lambda: read_variables(as_list(variables)),
                conda=EnvironmentCondaConfig.from_current_environment,
                python_packages=EnvironmentPackageConfig._read_all,
                git=lambda: GitRepositoryConfig.from_current_environment(git_root),
                **{name: functools.partial(folders.get, name) for name in folders},
            )
        problems = [EnvironmentProblemConfig(**problem) for problem in state.problems]
        return record.model_copy(update={"problems": problems, "not_recorded": sorted({*state.not_recorded})})

    def fingerprint(self, only: Terms = (), ignore: Terms = ()) -> str:
        """SHA-256 over the significant fields, or those of the kinds and paths chosen."""
        selection = Selection.parse(type(self), only, ignore)
        require_significant(type(self), selection.only)
        return canonical_sha256(significant_values(self, selection))

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        for name, value in vars(self).items():
            if value is not None:
                yield name, _Abridged(value)


class _Abridged:
    """Keeps `repr` of a record to a few lines."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __repr__(self) -> str:
        value = self._value
        if isinstance(value, dict) or (isinstance(value, list) and len(repr(value)) > 120):
            return f"<{len(value)} items>"
        if isinstance(value, Section):
            shown = {name: item for name, item in vars(value).items() if isinstance(item, str | int)}
            fields = ", ".join(f"{name}={item!r:.60}" for name, item in list(shown.items())[:3])
            return f"{type(value).__name__}({fields}{', ' if fields else ''}...)"
        return repr(value)


def _argv() -> list[str]:
    module = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "__main__")
    start = sys.argv[:1] if module == "__main__" else ["-m", re.sub(r"\.__main__$", "", module)]
    return redact_arguments(map(str, [*start, *sys.argv[1:]]))


def _class_reader(obj: object) -> Callable[[], EnvironmentClassInformationConfig | None]:
    return (
        not_looked_at
        if obj is None
        else lambda: EnvironmentClassInformationConfig.from_current_environment(obj)
    )


def _directory_reader(name: str, given: PathLike | None, root_config: object) -> Callable[[], Path | None]:
    def read() -> Path | None:
        if given is not None:
            return Path(os.path.abspath(given))
        config: Any
        for config in (root_config, getattr(root_config, "trainer", None)):
            if hasattr(config, "id") and hasattr(getattr(config, "directory", None), "resolve_subdirectory"):
                if name == "base_dir":
                    return Path(os.path.abspath(config.directory.resolve_run_root_directory(config.id)))
                return Path(os.path.abspath(config.directory.resolve_subdirectory(config.id, name[:-4])))
        return None

    return read
