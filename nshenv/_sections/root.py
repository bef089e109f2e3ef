"""The record's root, and what it says of itself: the fields that could not be read, and those of a subclass."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any

from .._model.capture import not_looked_at
from .._model.markers import (
    Gathered,
    Kind,
    Main,
    Personal,
    PlainKeys,
    ReadBy,
    ReadFrom,
    Scope,
    Since,
    Trimmed,
)
from .._probes import batch, invocation
from .._probes.conda import prefix as conda_prefix
from .._probes.git import checkout_holding
from .._probes.inputs import declared_inputs
from .._probes.interpreter import interpreter, version_number
from .._probes.invocation import VARIABLE_KINDS, read_variables
from .._probes.launcher import detect as detect_launcher
from .._probes.packages import installed_packages
from .._probes.params import read_params
from .._probes.request import class_to_describe, run_directory
from .._probes.slurm import raw_job_id
from .._probes.torch import build_if_installed
from . import checks
from .base import FormatNumber, Moment, Section
from .batch import EnvironmentLSFInformationConfig, EnvironmentPBSInformationConfig
from .class_information import EnvironmentClassInformationConfig
from .conda import EnvironmentCondaConfig
from .git import GitRepositoryConfig
from .hardware import EnvironmentHardwareConfig
from .inputs import EnvironmentInputConfig
from .launcher import EnvironmentLauncherConfig
from .linux import EnvironmentLinuxEnvironmentConfig
from .packages import EnvironmentPackageConfig
from .record import Record
from .run import EnvironmentRunConfig
from .slurm import EnvironmentSLURMInformationConfig
from .snapshot import EnvironmentSnapshotConfig
from .torch import EnvironmentTorchConfig


class EnvironmentProblemConfig(Section):
    """A field that could not be read, or not in full."""

    field: Annotated[str | None, Kind.VOLATILE] = None
    """Dotted path of the field."""

    message: Annotated[str | None, Kind.VOLATILE] = None
    """What went wrong."""


class EnvironmentSubclassFieldConfig(Section):
    """What a program that lacks the record's class must know to compare one of that class's own fields."""

    kind: Annotated[str | None, Kind.VOLATILE, checks.KIND] = None
    """The field's kind, such as `inputs`."""

    alias: Annotated[list[str] | None, Kind.VOLATILE] = None
    """The steps of its path as the file spells them, if an alias makes that differ."""

    is_set: Annotated[bool | None, Kind.VOLATILE] = None
    """Whether it is a set, whose order means nothing."""


class EnvironmentConfig(Record):
    """What a run ran on."""

    schema_version: Annotated[FormatNumber | None, Kind.VOLATILE] = None
    """Version of the record's format; null in a record that nshenv did not capture."""

    captured_at: Annotated[Moment | None, Kind.VOLATILE, ReadBy(lambda: datetime.now(timezone.utc))] = None
    """When the record was captured, in UTC."""

    cwd: Annotated[Path | None, Kind.CONTEXT, ReadBy(lambda: Path.cwd())] = None
    """The working directory."""

    argv: Annotated[list[str] | None, Kind.CONTEXT, ReadBy(invocation.arguments)] = None
    """`sys.argv` with credentials masked, or a Hydra job's own overrides. For `python -m name`, it begins so."""

    python_executable: Annotated[
        Path | None, Kind.CONTEXT, Scope.INTERPRETER, ReadBy(lambda: interpreter().executable or None)
    ] = None
    """Path of the interpreter."""

    python_path: Annotated[
        list[Path] | None, Kind.CONTEXT, Scope.INTERPRETER, ReadBy(lambda: interpreter().path)
    ] = None
    """`sys.path`."""

    python_version: Annotated[
        str | None,
        Kind.PYTHON,
        Scope.INTERPRETER,
        Trimmed(version_number),
        checks.PYTHON_VERSION,
        ReadBy(lambda: interpreter().version),
    ] = None
    """`sys.version`. Only the version number counts in a comparison."""

    python_implementation: Annotated[
        str | None, Kind.PYTHON, Scope.INTERPRETER, ReadBy(lambda: interpreter().implementation)
    ] = None
    """Such as `CPython` or `PyPy`."""

    git: Annotated[
        GitRepositoryConfig | None,
        Kind.CODE,
        Main(),
        ReadFrom(lambda request: checkout_holding(request.git_root)),
    ] = None
    """The checkout that holds the run's code."""

    snapshot: Annotated[EnvironmentSnapshotConfig | None, Kind.CONTEXT, Scope.INTERPRETER] = None
    """The code snapshot that the process runs from."""

    config: Annotated[
        EnvironmentClassInformationConfig | None,
        Kind.CODE,
        Scope.PROGRAM,
        ReadFrom(lambda request: class_to_describe(request.root_config)),
    ] = None
    """Class of the root config."""

    model: Annotated[
        EnvironmentClassInformationConfig | None,
        Kind.CODE,
        Scope.PROGRAM,
        ReadFrom(lambda request: class_to_describe(request.model)),
    ] = None
    """Class of the model."""

    datamodule: Annotated[
        EnvironmentClassInformationConfig | None,
        Kind.CODE,
        Scope.PROGRAM,
        ReadFrom(lambda request: class_to_describe(request.datamodule)),
    ] = None
    """Class of the datamodule."""

    linux: Annotated[EnvironmentLinuxEnvironmentConfig | None, Kind.PLATFORM, Scope.NODE] = None
    """The operating system and the user."""

    hardware: Annotated[EnvironmentHardwareConfig | None, Kind.ACCELERATOR, Main(), Scope.NODE] = None
    """Processors, memory, disk and GPUs."""

    torch: Annotated[
        EnvironmentTorchConfig | None,
        Kind.PACKAGES,
        Scope.INTERPRETER | Scope.PROGRAM,
        ReadBy(build_if_installed),
    ] = None
    """torch's build and switches; null if it is not installed."""

    slurm: Annotated[
        EnvironmentSLURMInformationConfig | None, Kind.CONTEXT, Scope.PROCESS, Personal(), ReadBy(raw_job_id)
    ] = None
    """The SLURM job; null outside one."""

    lsf: Annotated[
        EnvironmentLSFInformationConfig | None, Kind.CONTEXT, Scope.PROCESS, Personal(), ReadBy(batch.lsf_job)
    ] = None
    """The LSF job; null outside one."""

    pbs: Annotated[
        EnvironmentPBSInformationConfig | None, Kind.CONTEXT, Scope.PROCESS, Personal(), ReadBy(batch.pbs_job)
    ] = None
    """The PBS job; null outside one."""

    launcher: Annotated[
        EnvironmentLauncherConfig | None, Kind.CONTEXT, Scope.PROCESS, ReadBy(detect_launcher)
    ] = None
    """The processes that really run; null for a lone process."""

    base_dir: Annotated[Path | None, Kind.CONTEXT, ReadBy(run_directory("base_dir"))] = None
    """The run's top directory."""

    log_dir: Annotated[Path | None, Kind.CONTEXT, Scope.PROGRAM, ReadBy(run_directory("log_dir"))] = None
    """The run's directory for logs."""

    checkpoint_dir: Annotated[
        Path | None, Kind.CONTEXT, Scope.PROGRAM, ReadBy(run_directory("checkpoint_dir"))
    ] = None
    """The run's directory for checkpoints."""

    stdio_dir: Annotated[Path | None, Kind.CONTEXT, Scope.PROGRAM, ReadBy(run_directory("stdio_dir"))] = None
    """The run's directory for standard output and error."""

    seed: Annotated[
        int | None,
        Kind.NUMERICS,
        Scope.PROCESS | Scope.PROGRAM,
        Gathered(),
        ReadFrom(lambda request: invocation.seed(request.seed)),
    ] = None
    """The global random seed: as given, else `PL_GLOBAL_SEED`."""

    seed_workers: Annotated[
        bool | None,
        Kind.NUMERICS,
        Scope.PROCESS | Scope.PROGRAM,
        Gathered(),
        ReadBy(invocation.seeds_workers),
    ] = None
    """Whether data loader workers are seeded, from `PL_SEED_WORKERS`."""

    environment_variables: Annotated[
        dict[str, str] | None,
        Kind.CONTEXT,
        Scope.PROCESS,
        VARIABLE_KINDS,
        ReadFrom(lambda request: read_variables(request.variables)),
    ] = None
    """The variables on the allow-list, without credentials. Those that change results are `numerics` or `rounding`."""

    python_packages: Annotated[
        dict[str, EnvironmentPackageConfig] | None,
        Kind.PACKAGES,
        Main(),
        PlainKeys(),
        Scope.INTERPRETER,
        ReadFrom(lambda request: installed_packages(request.builds)),
    ] = None
    """The installed packages, keyed by normalised name."""

    conda: Annotated[
        EnvironmentCondaConfig | None, Kind.PACKAGES, Scope.INTERPRETER, ReadBy(conda_prefix)
    ] = None
    """The interpreter's conda environment; null if it has none."""

    params: Annotated[
        dict[str, Any] | None,
        Kind.PARAMS,
        Scope.PROGRAM,
        Gathered(),
        Since(2),
        ReadFrom(lambda request: read_params(request.params)),
    ] = None
    """The hyperparameters, by dotted key, with credentials masked."""

    inputs: Annotated[
        dict[str, EnvironmentInputConfig] | None,
        Kind.INPUTS,
        Scope.PROGRAM,
        Gathered(),
        Since(2),
        ReadFrom(lambda request: declared_inputs(request.inputs, request.git_root)),
    ] = None
    """The data, configs and pretrained models, by path. One in the checkout is relative to it."""

    loaded_sources: Annotated[
        dict[str, str] | None, Kind.CODE, Scope.PROGRAM, Since(3), ReadBy(not_looked_at)
    ] = None
    """SHA-256 of each of the user's modules that an attempt had loaded as it began. More may have followed."""

    run: Annotated[EnvironmentRunConfig | None, Kind.CODE, Since(2), ReadBy(not_looked_at)] = None
    """What a watch saw of the run; null if it was not watched."""

    problems: Annotated[list[EnvironmentProblemConfig] | None, Kind.VOLATILE] = None
    """The fields that could not be read, and why."""

    not_recorded: Annotated[list[str] | None, Kind.VOLATILE] = None
    """Dotted paths that were not looked at. `*` stands for any key."""

    subclass_fields: Annotated[
        dict[str, EnvironmentSubclassFieldConfig] | None, Kind.VOLATILE, Scope.PROGRAM, Since(2)
    ] = None
    """The fields that a subclass adds, by dotted path; null if there are none."""
