"""The commands that compare environments and runs."""

import functools
import json
import re
from pathlib import Path

from typer import Argument, BadParameter, Exit, Option

from . import options
from .options import here, one_of
from .output import progress


def ls(
    folders: list[Path] = Argument(
        [], metavar="DIR", help="Folders to search, at any depth.", show_default="."
    ),
    where: list[str] = Option(
        [], metavar="PATH=VALUE", help="Keep the runs with this value; or use !=, <, <=, > or >=."
    ),
    sort: list[str] = Option(
        [], metavar="NAME", help="Sort by this column; by -NAME for the greatest first."
    ),
    column: list[str] = Option([], metavar="PATH", help="Show this field too; repeat it."),
    format: str = one_of("table", "json", "markdown", "csv", help="How to print the result."),
) -> None:
    """List runs, with their metrics and the parameters that differ among them."""
    from .._compare.listing import Condition, table_of_runs
    from .runs_view import print_runs

    matches = [re.fullmatch(r"(.+?)\s*(!=|<=|>=|=|<|>)(.*)", item, re.DOTALL) for item in where]
    if not all(matches):
        raise BadParameter("write a field, then =, then its value, as in status=failed", param_hint="--where")
    conditions = [Condition(*match.groups()) for match in matches if match]
    with progress() as step:
        rows = table_of_runs(folders or [Path()], conditions, column, sort, step)
    print_runs(rows, format, [*(name.lstrip("-") for name in sort), *column])


def diff(
    records: list[Path] = Argument(
        metavar="RECORD", help="Records, runs, their outputs, or other tools' files."
    ),
    only: list[str] = options.ONLY,
    ignore: list[str] = options.IGNORE,
    include: list[str] = Option([], metavar="WHAT", help="Count these too: unused, or a path of context."),
    all_fields: bool = Option(False, "--all", help="Volatile fields too, and rows that repeat a cause."),
    latest: bool = Option(False, "--latest", help="Take only the newest attempt of each run's folder."),
    code: bool = Option(False, "--code", help="Show the commits and source lines between two runs."),
    format: str = options.FORMAT,
    python: str | None = options.PYTHON,
    timeout: float = options.TIMEOUT,
) -> None:
    """Compare one record with this environment, or several with each other."""
    from .._compare.diff import diff_runs, open_runs
    from .diff_view import print_code_diff, print_diff

    if code:
        if only or ignore or include or all_fields or python:
            raise BadParameter("--code takes none of --only, --ignore, --include, --all and --python")
        from .._workspace.code_diff import code_diff

        changes = code_diff(records)
        print_code_diff(changes, format)
        raise Exit(int(changes.differs))
    with progress() as step:
        runs = open_runs(records, step, latest=latest)
    if python and len(runs) > 1:
        raise BadParameter("--python stands for this environment, which is compared with one record only")
    capture = functools.partial(here, python, timeout, skip=["argv"])
    result = diff_runs(runs, capture, only=only, ignore=ignore, include=include, shows_all=all_fields)
    print_diff(result, format)
    raise Exit(int(bool(result)))


def why(
    files: list[Path] = Argument(metavar="FILE", help="Files or folders that runs have written."),
    within: list[Path] = Option([], "--in", metavar="DIR", help="Look for records in this folder too."),
    format: str = one_of("tree", "json", help="How to print the result."),
) -> None:
    """Show the runs that led to a file. Exits 1 if a source or an input has changed since."""
    from .._lineage import why as lineage

    result = lineage.why(*files, within=within)
    print(json.dumps(result.to_dict(), indent=1) if format == "json" else result)
    raise Exit(int(not result.is_current))


def lock(
    file: Path = Argument(metavar="FILE", help="Where to write the lock."),
    only: list[str] = options.ONLY,
    ignore: list[str] = options.IGNORE,
    include: list[str] = options.INCLUDE,
    input: list[str] = options.INPUTS,
    force: bool = options.FORCE,
    python: str | None = options.PYTHON,
    timeout: float = options.TIMEOUT,
) -> None:
    """Lock this environment's Python, packages and their builds, platform and GPUs."""
    from .._compare.lock import asks_for_builds, make_lock
    from .._system.files import write_atomically

    if str(file) == "-":
        raise BadParameter("a lock is written to a file, not to standard output")
    choice = (only, ignore, [*include, "inputs"] if input else include)
    run = here(python, timeout, inputs=input or None, builds=asks_for_builds(*choice))
    write_atomically(file, make_lock(run, *choice).to_bytes(), overwrite=force)


def check(
    file: Path = Argument(metavar="FILE", help="A lock, a record or a checkpoint."),
    only: list[str] = options.ONLY,
    ignore: list[str] = options.IGNORE,
    include: list[str] = options.INCLUDE,
    files: bool = Option(False, "--files", help="Check each installed file against its RECORD too."),
    format: str = options.FORMAT,
    python: str | None = options.PYTHON,
    timeout: float = options.TIMEOUT,
) -> None:
    """Check this environment against a lock or a record."""
    from .._compare.check import Expectation
    from .diff_view import print_diff

    expectation = Expectation.open(file, only, ignore, include)
    violations = expectation.violations(here(python, timeout, **expectation.capture_options()).facts)
    if files:
        with progress() as step:
            violations = expectation.with_edited_files(violations, python, step)
    checked = expectation.kinds()
    if files:
        checked.append("the installed files")
    print_diff(violations, format, f" Checked: {', '.join(checked)}." if checked and not violations else "")
    raise Exit(int(bool(violations)))
