"""The record's root."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from pydantic import GetJsonSchemaHandler, model_validator
from typing_extensions import Self

from .._model import capture, custom, notebook, schema
from .._model.abridged import Abridged
from .._model.annotations import hidden_fields, is_ours, narrowed_to
from .._model.capture import DEFAULT_TIMEOUT, Capture, not_looked_at
from .._model.dumped import sort_sets
from .._model.fields import custom_templates_of, templates_of
from .._model.fingerprint import fingerprint_of
from .._model.markers import ComparedAs, Kind, ReadBy, ReadFrom, Since
from .._model.paths import dotted
from .._model.plausibility import doubts_about
from .._model.section import Section
from .._model.selection import Selection, Terms
from .._model.types import FormatNumber, Moment
from .._probes import invocation
from .._probes.interpreter import interpreter
from .._probes.params import read_params
from .._probes.request import RUN_DIRECTORIES, Request, run_directory
from .._probes.torch import noting_callers_threads
from .._probes.variables import VARIABLE_KINDS, read_variables
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.text import as_list
from .._system.time_limit import deadline_in, within
from .batch import EnvironmentLSFInformationConfig, EnvironmentPBSInformationConfig

# Older pickles look for `EnvironmentProblemConfig` in this module.
from .bookkeeping import EnvironmentProblemConfig as EnvironmentProblemConfig
from .bookkeeping import EnvironmentSubclassFieldConfig
from .class_information import EnvironmentClassInformationConfig
from .conda import EnvironmentCondaConfig
from .git import GitRepositoryConfig
from .hardware import EnvironmentHardwareConfig
from .inputs import EnvironmentInputConfig
from .launcher import EnvironmentLauncherConfig
from .linux import EnvironmentLinuxEnvironmentConfig
from .packages import EnvironmentPackageConfig
from .run import EnvironmentRunConfig
from .slurm import EnvironmentSLURMInformationConfig
from .snapshot import EnvironmentSnapshotConfig
from .torch import EnvironmentTorchConfig


def version_number(python_version: str) -> str:
    """Return `3.11.7` from `3.11.7 (main, ...) [GCC 12.2.0]`. A free-threaded build gets a `t`."""
    return python_version.strip().partition(" ")[0] + ("t" if "free-threading" in python_version else "")


def _describe_class(obj: object) -> EnvironmentClassInformationConfig | None:
    if obj is None:
        not_looked_at()
        return None
    return EnvironmentClassInformationConfig.from_instance(obj)


class EnvironmentConfig(Section):
    """What a run ran on."""

    schema_version: Annotated[FormatNumber | None, Kind.VOLATILE, ReadBy(lambda: SCHEMA_VERSION)] = None
    """Version of the record's format; null in a record that nshenv did not capture."""

    captured_at: Annotated[Moment | None, Kind.VOLATILE, ReadBy(lambda: datetime.now(timezone.utc))] = None
    """When the record was captured, in UTC."""

    cwd: Annotated[Path | None, Kind.CONTEXT, ReadBy(lambda: Path.cwd())] = None
    """The working directory."""

    argv: Annotated[list[str] | None, Kind.CONTEXT, ReadBy(invocation.arguments)] = None
    """`sys.argv` with credentials masked, or a Hydra job's own overrides. For `python -m name`, it begins so."""

    python_executable: Annotated[
        Path | None, Kind.CONTEXT, ReadBy(lambda: interpreter().executable or None)
    ] = None
    """Path of the interpreter."""

    python_path: Annotated[list[Path] | None, Kind.CONTEXT, ReadBy(lambda: interpreter().path)] = None
    """`sys.path`."""

    python_version: Annotated[
        str | None, Kind.PYTHON, ComparedAs(version_number), ReadBy(lambda: interpreter().version)
    ] = None
    """`sys.version`. Only the version number counts in a comparison."""

    python_implementation: Annotated[
        str | None, Kind.PYTHON, ReadBy(lambda: interpreter().implementation)
    ] = None
    """Such as `CPython` or `PyPy`."""

    git: Annotated[
        GitRepositoryConfig | None,
        Kind.CODE,
        ReadFrom(lambda request: GitRepositoryConfig.from_current_environment(request.git_root)),
    ] = None
    """The checkout that holds the run's code."""

    snapshot: Annotated[EnvironmentSnapshotConfig | None, Kind.CONTEXT] = None
    """The code snapshot that the process runs from."""

    config: Annotated[
        EnvironmentClassInformationConfig | None,
        Kind.CODE,
        ReadFrom(lambda request: _describe_class(request.root_config)),
    ] = None
    """Class of the root config."""

    model: Annotated[
        EnvironmentClassInformationConfig | None,
        Kind.CODE,
        ReadFrom(lambda request: _describe_class(request.model)),
    ] = None
    """Class of the model."""

    datamodule: Annotated[
        EnvironmentClassInformationConfig | None,
        Kind.CODE,
        ReadFrom(lambda request: _describe_class(request.datamodule)),
    ] = None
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

    base_dir: Annotated[Path | None, Kind.CONTEXT, ReadBy(run_directory("base_dir"))] = None
    """The run's top directory."""

    log_dir: Annotated[Path | None, Kind.CONTEXT, ReadBy(run_directory("log_dir"))] = None
    """The run's directory for logs."""

    checkpoint_dir: Annotated[Path | None, Kind.CONTEXT, ReadBy(run_directory("checkpoint_dir"))] = None
    """The run's directory for checkpoints."""

    stdio_dir: Annotated[Path | None, Kind.CONTEXT, ReadBy(run_directory("stdio_dir"))] = None
    """The run's directory for standard output and error."""

    seed: Annotated[int | None, Kind.NUMERICS, ReadFrom(lambda request: invocation.seed(request.seed))] = None
    """The global random seed: as given, else `PL_GLOBAL_SEED`."""

    seed_workers: Annotated[bool | None, Kind.NUMERICS, ReadBy(invocation.seeds_workers)] = None
    """Whether data loader workers are seeded, from `PL_SEED_WORKERS`."""

    environment_variables: Annotated[
        dict[str, str] | None,
        Kind.CONTEXT,
        VARIABLE_KINDS,
        ReadFrom(lambda request: read_variables(request.variables)),
    ] = None
    """The variables on the allow-list, without credentials. Those that change results are `numerics` or `rounding`."""

    python_packages: Annotated[
        dict[str, EnvironmentPackageConfig] | None,
        Kind.PACKAGES,
        ReadFrom(lambda request: EnvironmentPackageConfig._read_all(request.builds)),
    ] = None
    """The installed packages, keyed by normalised name."""

    conda: Annotated[EnvironmentCondaConfig | None, Kind.PACKAGES] = None
    """The interpreter's conda environment; null if it has none."""

    params: Annotated[
        dict[str, Any] | None, Kind.PARAMS, Since(2), ReadFrom(lambda request: read_params(request.params))
    ] = None
    """The hyperparameters, by dotted key, with credentials masked."""

    inputs: Annotated[
        dict[str, EnvironmentInputConfig] | None,
        Kind.INPUTS,
        Since(2),
        ReadFrom(lambda request: EnvironmentInputConfig._read_all(request.inputs, request.git_root)),
    ] = None
    """The data, configs and pretrained models, by path. One in the checkout is relative to it."""

    run: Annotated[EnvironmentRunConfig | None, Kind.CODE, Since(2), ReadBy(not_looked_at)] = None
    """What a watch saw of the run; null if it was not watched."""

    problems: Annotated[list[EnvironmentProblemConfig] | None, Kind.VOLATILE] = None
    """The fields that could not be read, and why."""

    not_recorded: Annotated[list[str] | None, Kind.VOLATILE] = None
    """Dotted paths that were not looked at. `*` stands for any key."""

    subclass_fields: Annotated[dict[str, EnvironmentSubclassFieldConfig] | None, Kind.VOLATILE, Since(2)] = (
        None
    )
    """The fields that a subclass adds, by dotted path; null if there are none."""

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
        params: object = None,
        inputs: PathLike | Iterable[PathLike] | None = None,
        builds: bool = False,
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
            timeout: Seconds for the whole capture. What has not answered by then is a problem.
            strict: Raise `NshenvError` at the first field that cannot be read.
            params: The hyperparameters: a mapping, pydantic model, dataclass, Namespace or OmegaConf object.
            inputs: Files and folders that the run reads.
            builds: Record which build of each package is installed.
        """
        other_python = os.fspath(python) if python else None
        directories = dict(zip(RUN_DIRECTORIES, (base_dir, log_dir, checkpoint_dir, stdio_dir), strict=True))
        request = Request(
            root_config,
            model,
            datamodule,
            directories,
            seed,
            git_root,
            as_list(variables),
            params,
            inputs,
            builds,
        )
        state = Capture(deadline_in(timeout), strict, set(as_list(skip)), other_python)
        with capture.begin(state), noting_callers_threads():
            # Each reader has its own time limit. This thread keeps the job's signals out of the validators too.
            return within(math.inf, lambda: cls._capture(request))

    @classmethod
    def _capture(cls, request: Request) -> Self:
        request.prepare(cls)
        return cls._collect(request)._with_bookkeeping(capture.current())

    @classmethod
    def _readers(cls, subject: object) -> dict[str, Callable[[], Any]]:
        # Git is already running, so it is read after our other fields, which it works beside.
        readers = super()._readers(subject)
        ours = [name for name in EnvironmentConfig.model_fields if name != "git"]
        return {name: readers[name] for name in (*ours, "git", *readers) if name in readers}

    def _with_bookkeeping(self, state: Capture) -> Self:
        """Return this record with what the capture could not read, and with its class's own fields declared."""
        declared = {
            dotted(template): EnvironmentSubclassFieldConfig(**custom.declaration_of(template, leaf))
            for template, leaf in custom_templates_of(type(self)).items()
        }
        problems = [EnvironmentProblemConfig(**problem) for problem in state.problems]
        not_recorded = sorted({*state.not_recorded, *hidden_fields(type(self))})
        record = self.model_copy(
            update={"problems": problems, "not_recorded": not_recorded, "subclass_fields": declared or None}
        )
        found = {doubt.field: doubt.message for doubt in doubts_about(record)}
        found |= custom.unsavable_fields(record)
        # The record holds this same list, so it gains these too.
        problems += [EnvironmentProblemConfig(field=path, message=message) for path, message in found.items()]
        return record

    def fingerprint(self, only: Terms = (), ignore: Terms = (), *, version: int = 1) -> str:
        """Return the SHA-256 of the significant fields, or of those of the kinds and paths chosen.

        Version 1 covers the fields of the first release, and so never moves with an upgrade of nshenv.
        Version 2 adds those of format 2, `rounding` among them, and a subclass's own.
        """
        table = custom.table_of(type(self), [self])
        return fingerprint_of(self, table, Selection.parse(table, only, ignore), version)

    def to_nshtrainer(self) -> Any:
        """Return nshtrainer's own `EnvironmentConfig`, for a `TrainerConfig`, with the fields that it has."""
        try:
            from nshtrainer.util._environment_info import EnvironmentConfig as Theirs
        except ModuleNotFoundError as error:
            raise NshenvError(f"to_nshtrainer needs nshtrainer: {error}") from error
        return Theirs.model_validate(narrowed_to(Theirs, self))

    def _json_values(self, names: Collection[str]) -> dict[str, Any]:
        """Return some of the top fields as JSON values, for comparing. What JSON cannot hold is its `repr`."""
        # A user's own serializer may expect every field.
        wanted = set(names) if is_ours(type(self)) else None
        dumped = type(self).__pydantic_serializer__.to_python(
            self, mode="json", include=wanted, by_alias=False, fallback=repr, warnings=False
        )
        values = {name: value for name, value in dumped.items() if name in names}
        for name, value in values.items():
            sort_sets(getattr(self, name, None), value)
        return values

    @model_validator(mode="before")
    @classmethod
    def _drop_schema_key(cls, given: Any) -> Any:
        """Accept the `$schema` key by which a file names its schema for editors."""
        if isinstance(given, dict) and isinstance(given.get("$schema"), str):
            return {key: value for key, value in given.items() if key != "$schema"}
        return given

    def _identity(self) -> dict[str, Any]:
        # The declaration follows from the class, and `save` adds it to a record that was made by hand.
        return {**vars(self), "subclass_fields": None}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, EnvironmentConfig):
            return NotImplemented
        mine, theirs = (
            (type(item), item._identity(), item.model_extra, item.__pydantic_private__)
            for item in (self, other)
        )
        return mine == theirs

    __hash__ = Section.__hash__

    @classmethod
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the JSON schema, which names its draft (2020-12), and has an id for this class and format."""
        identifier = f"urn:nshenv:format-{SCHEMA_VERSION}:{quote(cls.__name__)}"
        return schema.with_header({"$id": identifier, **super().model_json_schema(*args, **kwargs)})

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        result = super().__get_pydantic_json_schema__(core_schema, handler)
        schema.allow_schema_key(handler.resolve_ref_schema(result))
        return result

    def _repr_html_(self) -> str:
        return notebook.record_as_html(self, custom.table_of(type(self), [self]))

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        for name, value in vars(self).items():
            if value is not None:
                yield name, Abridged(value)


SCHEMA_VERSION: int = max(leaf.since for leaf in templates_of(EnvironmentConfig).values())
"""The present format of the record: the newest that a field's `Since` marker names."""
