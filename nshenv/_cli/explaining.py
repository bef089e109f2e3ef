"""The commands that find out why runs differ."""

import enum
import gc
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

from .._system.text import printable
from .options import Format, OutputFormat
from .output import markdown_text, progress, say
from .reproducing import BasePython, DryRun, Installer, Repo, Yes, approve


class _ListFormat(str, enum.Enum):
    table = "table"
    json = "json"
    markdown = "markdown"
    csv = "csv"


def ls(
    folders: Annotated[
        list[Path] | None, Argument(metavar="DIR", help="Folders to search, at any depth.", show_default=".")
    ] = None,
    where: Annotated[
        list[str] | None,
        Option(metavar="PATH=VALUE", help="Only runs with this value, or with != any other."),
    ] = None,
    column: Annotated[
        list[str] | None, Option(metavar="PATH", help="Show this field too; repeat it.")
    ] = None,
    format: Annotated[_ListFormat, Option("--format", help="How to print the result.")] = _ListFormat.table,
) -> None:
    """List runs, with the fields and parameters that differ among them."""
    from .._compare.listing import table_of_runs
    from .runs_view import print_runs

    pairs = [item.partition("=") for item in where or ()]
    if not all(name and equals for name, equals, _ in pairs):
        raise BadParameter("write a field, then =, then its value, as in status=failed", param_hint="--where")
    conditions = [(name, value) for name, _, value in pairs]
    with progress() as step:
        rows = table_of_runs(folders or [Path()], conditions, column or (), step)
    print_runs(rows, format.value)


def bisect(
    good: Annotated[Path, Argument(metavar="GOOD", help="The run that went well.")],
    bad: Annotated[Path, Argument(metavar="BAD", help="The run that did not.")],
    test: Annotated[
        list[str] | None,
        Argument(
            metavar="TEST",
            help="After --, a command to run in place of the recorded one, which it finds in $NSHENV_COMMAND. "
            "It exits with 0 for good, and 125 if it cannot tell.",
        ),
    ] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    folder: Annotated[
        Path | None,
        Option(
            "--dir", metavar="DIR", help="For the scratch restore and the logs.", show_default="in ~/.cache"
        ),
    ] = None,
    format: OutputFormat = Format.table,
    repo: Repo = None,
    python: BasePython = None,
    installer: Installer = None,
) -> None:
    """Find which packages, code, variables or arguments turn a good run bad."""
    from .._bisect.bisection import run_task
    from .._bisect.task import make_task
    from .diff_view import print_rows

    gc.enable()  # This may last for hours.
    tool = installer.value if installer else None
    task = make_task(good, bad, test or [], folder=folder, repo=repo, python=python, installer=tool)
    if task.differences:
        approve(task.good, task.steps(), yes=yes, dry_run=dry_run)
    try:
        result = run_task(task, say)
    except KeyboardInterrupt:
        say("interrupted; the same command goes on from here")
        raise
    if format is Format.json:
        print(json.dumps(result.to_dict(), indent=1))
    if not result:
        for line in (result.verdict, *result.notes):
            say(line)
    elif format is not Format.json:
        text = markdown_text if format is Format.markdown else printable
        print(text(result.verdict))
        print_rows(result._as_diff(), format.value)
        for note in result.notes:
            print(f"\n{text(note)}")
    if result.logs:
        say(f"The trials' logs are in {result.logs}")
    raise Exit(0 if result else 2)
