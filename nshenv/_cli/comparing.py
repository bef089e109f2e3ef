"""The commands that compare environments and runs."""

import functools
import json
import re
from pathlib import Path

from .._system.errors import NshenvError
from . import options
from .options import here
from .output import progress, say
from .parsing import argument, command, one_of, repeated, switch


@command(
    "runs --where status=ok --sort eval_loss",
    argument(
        "folders",
        nargs="*",
        type=Path,
        metavar="DIR",
        help="Folders to search, at any depth; by default this one.",
    ),
    repeated(
        "--where", metavar="PATH=VALUE", help="Keep the runs with this value; or use !=, <, <=, > or >=."
    ),
    repeated("--sort", metavar="NAME", help="Sort by this column; by -NAME for the greatest first."),
    repeated("--column", metavar="PATH", help="Show this field too; repeat it."),
    one_of("--format", "table", "json", "markdown", "csv", help="How to print the result."),
)
def ls(folders: list[Path], where: list[str], sort: list[str], column: list[str], format: str) -> None:
    """List runs, with their metrics and the parameters that differ among them."""
    from .._compare.listing import Condition, open_all, sorted_by, table_of
    from .runs_view import print_runs

    matches = [re.fullmatch(r"(.+?)\s*(!=|<=|>=|=|<|>)(.*)", item, re.DOTALL) for item in where]
    if not all(matches):
        raise NshenvError("--where takes a field, then =, then its value, as in status=failed")
    conditions = [Condition(*match.groups()) for match in matches if match]
    with progress() as step:
        rows = table_of(open_all(folders or [Path()], step), conditions, column, sort)
    print_runs(rows, format, [*map(sorted_by, sort), *column])


@command(
    "runs/monday runs/friday --ignore context",
    argument(
        "records",
        nargs="+",
        type=Path,
        metavar="RECORD",
        help="Records, runs, their outputs, or other tools' files.",
    ),
    options.ONLY,
    options.IGNORE,
    repeated(
        "--include",
        metavar="WHAT",
        help="Also count these: `unused` for the packages and commits that no run loaded, or a context field.",
    ),
    switch(
        "--all",
        dest="all_fields",
        help="Also show volatile fields, and differences that follow from another.",
    ),
    switch("--latest", help="Take only the newest attempt of each run's folder."),
    switch("--code", help="Show the commits and source lines between two runs."),
    options.FORMAT,
    options.PYTHON,
    options.TIMEOUT,
)
def diff(
    records: list[Path],
    only: list[str],
    ignore: list[str],
    include: list[str],
    all_fields: bool,
    latest: bool,
    code: bool,
    format: str,
    python: str | None,
    timeout: float,
) -> int:
    """Compare one record with this environment, or several with each other."""
    from .._compare.diff import diff_runs, open_runs
    from .diff_view import print_code_diff, print_diff

    if code:
        if only or ignore or include or all_fields or python:
            raise NshenvError("--code takes none of --only, --ignore, --include, --all and --python")
        from .._workspace.code_diff import code_diff

        changes = code_diff(records)
        print_code_diff(changes, format)
        return int(changes.differs)
    with progress() as step:
        runs = open_runs(records, step, latest=latest)
    if python and len(runs) > 1:
        raise NshenvError("--python can be used with only one record")
    capture = functools.partial(here, python, timeout, skip=["argv"])
    result = diff_runs(runs, capture, only=only, ignore=ignore, include=include, shows_all=all_fields)
    print_diff(result, format)
    return int(bool(result))


@command(
    "results/metrics.json",
    argument("files", nargs="+", type=Path, metavar="FILE", help="Files or folders that runs have written."),
    repeated("--in", dest="within", type=Path, metavar="DIR", help="Look for records in this folder too."),
    one_of("--format", "tree", "json", help="How to print the result."),
)
def why(files: list[Path], within: list[Path], format: str) -> int:
    """Show the runs that led to a file.

    Exits 1 if a source or an input has changed since.
    """
    from .._lineage import why as lineage

    result = lineage.why(*files, within=within)
    print(json.dumps(result.to_dict(), indent=1) if format == "json" else result)
    return int(not result.is_current)


@command(
    "runs -o report.html --baseline runs/monday",
    argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="Runs, folders of runs, or files that runs have written.",
    ),
    argument(
        "-o",
        "--output",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help="The page to write; by default report.html.",
    ),
    argument(
        "--baseline", type=Path, metavar="RUN", help="Compare each run with this one; by default the oldest."
    ),
    switch("--force", help="Replace the file even if it is not an earlier report."),
)
def report(paths: list[Path], output: Path, baseline: Path | None, force: bool) -> None:
    """Write one HTML page of some runs: a table, their differences, a plot and a graph."""
    from .._report.page import MARKER, report_of
    from .._system.files import read_start, write_atomically

    with progress() as step:
        page = report_of(paths, baseline, step)
    is_report = output.is_file() and read_start(output, len(MARKER)) == MARKER
    write_atomically(output, page, overwrite=force or is_report)
    say(f"Wrote {output}")


@command(
    "env.lock --ignore python_packages.ipython",
    argument("file", type=Path, metavar="FILE", help="Where to write the lock."),
    options.ONLY,
    options.IGNORE,
    repeated("--include", metavar="WHAT", help="Also lock these kinds or paths, such as code or numerics."),
    repeated("--input", dest="inputs", metavar="PATH", help="Lock this file or folder too; repeat it."),
    options.FORCE,
    options.PYTHON,
    options.TIMEOUT,
)
def lock(
    file: Path,
    only: list[str],
    ignore: list[str],
    include: list[str],
    inputs: list[str],
    force: bool,
    python: str | None,
    timeout: float,
) -> None:
    """Lock this environment's Python, packages and their builds, platform and GPUs."""
    from .._compare.lock import asks_for_builds, make_lock
    from .._system.files import write_atomically

    if str(file) == "-":
        raise NshenvError("a lock is written to a file, not to standard output")
    choice = (only, ignore, [*include, "inputs"] if inputs else include)
    run = here(python, timeout, inputs=inputs or None, builds=asks_for_builds(*choice))
    write_atomically(file, make_lock(run, *choice).to_bytes(), overwrite=force)


@command(
    "env.lock",
    argument("file", type=Path, metavar="FILE", help="A lock, a record or a checkpoint."),
    options.ONLY,
    options.IGNORE,
    repeated("--include", metavar="WHAT", help="Also check these kinds or paths."),
    switch("--files", help="Check each installed file against its RECORD too."),
    options.FORMAT,
    options.PYTHON,
    options.TIMEOUT,
)
def check(
    file: Path,
    only: list[str],
    ignore: list[str],
    include: list[str],
    files: bool,
    format: str,
    python: str | None,
    timeout: float,
) -> int:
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
    return int(bool(violations))
