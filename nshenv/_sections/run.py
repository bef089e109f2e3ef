"""What a watch saw of a run."""

from pathlib import Path
from typing import Annotated, Any

from .._model.arguments import number_by_value
from .._model.markers import ComparedAs, Gathered, KeyKinds, Kind, Personal, Since
from .base import Count, Moment, Section

_ROUNDING_SWITCHES = KeyKinds(
    dict.fromkeys(("attention_backends", "mkldnn_enabled", "num_threads"), Kind.ROUNDING)
)


class EnvironmentRunConfig(Section):
    """A watched command or block: how it ended, and what it used. No lock enforces these fields."""

    command: Annotated[list[str] | None, Kind.CONTEXT] = None
    """The command as it was given, with credentials masked."""

    has_raw_bytes: Annotated[bool | None, Kind.CONTEXT, Since(3)] = None
    """Whether the command held bytes that are not UTF-8. A record spells each such byte in hexadecimal."""

    watched_by: Annotated[str | None, Kind.CONTEXT, Since(3)] = None
    """`library` if the native library saw every program's files; `audit hook` if only Python's were seen."""

    cwd: Annotated[Path | None, Kind.CONTEXT] = None
    """The folder in which the command was given."""

    standard_input: Annotated[str | None, Kind.CONTEXT, Since(3)] = None
    """The input that the command was given by `<`."""

    started_at: Annotated[Moment | None, Kind.VOLATILE] = None
    """When it started, in UTC."""

    ended_at: Annotated[Moment | None, Kind.VOLATILE] = None
    """When it ended; null if it still runs, or was killed together with its watch."""

    exit_code: Annotated[int | None, Kind.RESULTS, Gathered()] = None
    """Its exit status, or -N for signal N; null if it never ended."""

    error: Annotated[str | None, Kind.CONTEXT, Personal()] = None
    """The last line of the exception that ended it, with credentials masked."""

    uncaught_errors: Annotated[list[str] | None, Kind.CONTEXT] = None
    """The classes of the exceptions that ended any of its Python processes, also if the command went on."""

    peak_memory: Annotated[Count | None, Kind.VOLATILE] = None
    """The most resident memory of any one of its processes, in bytes."""

    arguments: Annotated[dict[str, Any] | None, Kind.PARAMS, ComparedAs(number_by_value)] = None
    """The program and its arguments, by flag. One that only names where output goes is `(output)`."""

    interpreter_flags: Annotated[list[str] | None, Kind.PARAMS] = None
    """Python's `-O` and `-X` options."""

    world_size: Annotated[int | None, Kind.PARAMS] = None
    """Number of ranks."""

    variables: Annotated[dict[str, str] | None, Kind.PARAMS, ComparedAs(number_by_value), Gathered()] = None
    """The environment variables that its code, configs and `.env` name, other than credentials."""

    sources: Annotated[dict[str, str] | None, Kind.CODE, Gathered()] = None
    """SHA-256 of each loaded source file or compiled module that no package owns, and of a notebook's cells."""

    packages: Annotated[list[str] | None, Kind.CONTEXT] = None
    """The packages that it imported or loaded a library from."""

    edited_files: Annotated[dict[str, str] | None, Kind.BUILDS, Gathered()] = None
    """SHA-256 of each loaded file of a package that is not what the package's RECORD says."""

    libraries: Annotated[dict[str, str] | None, Kind.BUILDS, Gathered()] = None
    """Digest, by file name, of each shared library that it loaded from outside the packages and the system."""

    system_libraries: Annotated[list[str] | None, Kind.CONTEXT] = None
    """The shared libraries that it loaded from the system or from Python's own folders."""

    caches: Annotated[dict[str, str] | None, Kind.INPUTS, Gathered(), Since(3)] = None
    """A digest of the rows that it read from each cache of `datasets`, whether or not it built that cache."""

    listed_folders: Annotated[dict[str, str] | None, Kind.VOLATILE, Since(3)] = None
    """For each folder of data that it listed, a digest of the names in it, and one of their order."""

    seeds: Annotated[dict[str, int | str] | None, Kind.NUMERICS, Gathered(), Since(3)] = None
    """The last seed that it gave `random` and `numpy`; a checksum of one that is no plain number."""

    unseeded: Annotated[list[str] | None, Kind.CONTEXT, Since(3)] = None
    """The generators of `random` and numpy that it used with no seed."""

    is_torch_seeded: Annotated[bool | None, Kind.CONTEXT] = None
    """Whether it seeded torch; null if it did not import torch."""

    torch_seed: Annotated[int | None, Kind.NUMERICS, Gathered()] = None
    """The last seed that it gave torch."""

    torch_switches: Annotated[dict[str, Any] | None, Kind.NUMERICS, Gathered(), _ROUNDING_SWITCHES] = None
    """The switches of the `torch` section as it left them. Those that move only the last bits are `rounding`."""

    written_paths: Annotated[list[str] | None, Kind.CONTEXT, Since(3)] = None
    """The folders that it made and the files that it wrote outside those, up to 1,000."""

    written_folders: Annotated[list[str] | None, Kind.CONTEXT] = None
    """The folders that it wrote to, without caches and temporary ones."""

    expected_folders: Annotated[list[str] | None, Kind.CONTEXT] = None
    """The folders that it wrote a file into and did not make."""

    written_outside: Annotated[list[str] | None, Kind.CONTEXT] = None
    """The files that it left outside the checkout; if they are many, their folders."""

    outputs: Annotated[dict[str, str] | None, Kind.RESULTS, Gathered()] = None
    """SHA-256 of each result; `missing`, or past the budget `inexact:` and the digest of its samples."""

    metrics: Annotated[dict[str, int | float | str] | None, Kind.RESULTS, Gathered(), Since(3)] = None
    """The last value of each number that it declared, logged through a trainer, or wrote to JSON or CSV."""

    steps: Annotated[list[dict[str, Any]] | None, Kind.RESULTS, Gathered(), Since(3)] = None
    """For each optimizer, samples of the weights and gradients at steps 1, 2, 4, 8 and so on."""

    output_values: Annotated[dict[str, str] | None, Kind.VOLATILE, Since(3)] = None
    """For each JSON, CSV or `torch.save` result, a digest of its values; for one that grew, of what was added."""

    are_outputs_declared: Annotated[bool | None, Kind.VOLATILE, Since(3)] = None
    """Whether its results were declared. If not, they are all the files that it wrote and left, other than logs."""

    other_outputs: Annotated[dict[str, str] | None, Kind.VOLATILE, Since(3)] = None
    """As `outputs`, for the files that it wrote and left and that are no results."""

    escaped: Annotated[list[str] | None, Kind.CONTEXT, Since(3)] = None
    """The programs whose files the watch could not see, such as static ones."""

    unseen: Annotated[list[str] | None, Kind.CONTEXT] = None
    """The reasons why the watch is known to have missed some of what the run used."""
