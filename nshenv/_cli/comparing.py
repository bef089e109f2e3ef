"""The commands that compare environments."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

from .._model.capture import DEFAULT_TIMEOUT
from .options import Force, Format, Ignore, Include, Inputs, Only, OutputFormat, Python, Timeout, here
from .output import progress


def _diff_code(records: list[Path], format: Format) -> int:
    from .._workspace.code_diff import code_diff
    from .code_view import print_code_diff

    # A status line would hide git's request for a password.
    result = code_diff(records, lambda _: None)
    print_code_diff(result, format.value)
    return int(result.differs)


def diff(
    records: Annotated[
        list[Path],
        Argument(metavar="RECORD", help="Records, runs, or other tools' files."),
    ],
    only: Only = None,
    ignore: Ignore = None,
    include: Annotated[
        list[str] | None, Option(metavar="WHAT", help="Count these too: unused, or a path of context.")
    ] = None,
    all_fields: Annotated[
        bool, Option("--all", help="Volatile fields too, and rows that repeat a cause.")
    ] = False,
    latest: Annotated[
        bool, Option("--latest", help="Take only the newest attempt of each run's folder.")
    ] = False,
    code: Annotated[
        bool, Option("--code", help="Show the commits and source lines between two runs.")
    ] = False,
    format: OutputFormat = Format.table,
    python: Python = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Compare one record with this environment, or several with each other."""
    if code:
        if only or ignore or include or all_fields or python:
            raise BadParameter(
                "it takes none of --only, --ignore, --include, --all and --python", param_hint="--code"
            )
        raise Exit(_diff_code(records, format))
    from .._compare.diff import diff_runs, open_runs
    from .diff_view import print_diff

    with progress() as step:
        runs = open_runs(records, step, latest=latest)
    if python and len(runs) > 1:
        raise BadParameter(
            "--python stands for this environment, which only a single record is compared with"
        )
    result = diff_runs(
        runs,
        lambda **options: here(python, timeout, skip=["argv"], **options),
        only=only or (),
        ignore=ignore or (),
        include=include or (),
        shows_all=all_fields,
    )
    print_diff(result, format.value)
    raise Exit(int(bool(result)))


def lock(
    file: Annotated[Path, Argument(metavar="FILE", help="Where to write the lock.")],
    only: Only = None,
    ignore: Ignore = None,
    include: Include = None,
    input: Inputs = None,
    force: Force = False,
    python: Python = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Lock this environment's Python, packages and their builds, platform and GPUs."""
    from .._compare.lock import asks_for_builds, make_lock
    from .._system.files import write_atomically

    if str(file) == "-":
        raise BadParameter("a lock is written to a file, not to standard output")
    include = [*(include or ()), *(["inputs"] if input else [])]
    choice = (only or (), ignore or (), include)
    run = here(python, timeout, inputs=input or None, builds=asks_for_builds(*choice))
    write_atomically(file, make_lock(run, *choice).to_bytes(), overwrite=force)


def check(
    file: Annotated[Path, Argument(metavar="FILE", help="A lock, a record or a checkpoint.")],
    only: Only = None,
    ignore: Ignore = None,
    include: Include = None,
    files: Annotated[
        bool, Option("--files", help="Also check each installed file against its package's RECORD.")
    ] = False,
    format: OutputFormat = Format.table,
    python: Python = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Check this environment against a lock or a record."""
    from .._compare.check import Expectation
    from .diff_view import print_diff

    expectation = Expectation.open(file, only or (), ignore or (), include or ())
    violations = expectation.violations(here(python, timeout, **expectation.capture_options()).facts)
    if files:
        with progress() as step:
            violations = expectation.with_edited_files(violations, python, step)
    print_diff(violations, format.value)
    raise Exit(int(bool(violations)))
