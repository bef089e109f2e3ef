"""The commands that get a run back."""

import enum
import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from .._system.errors import NshenvError, describe
from .options import (
    Format,
    MaxFileSize,
    MaxPatchSize,
    limits,
)
from .output import progress, say

Record = Annotated[Path, Argument(metavar="RECORD", help="A saved record, or a checkpoint that holds one.")]
Destination = Annotated[Path, Argument(metavar="DEST", help="A folder that is empty or does not exist.")]


class _PackageFormat(str, enum.Enum):
    requirements = "requirements"
    conda = "conda"


def export(
    record: Record,
    format: Annotated[
        _PackageFormat, Option(help="For pip and uv, or for conda.")
    ] = _PackageFormat.requirements,
) -> None:
    """Print a record's packages as a list that installs."""
    from .._reproduce.export import as_conda, as_requirements
    from .._storage.any_record import AnyRecord
    from .._storage.load import load

    result = (as_conda if format is _PackageFormat.conda else as_requirements)(load(record, cls=AnyRecord))
    print(result.text, end="")
    for note in result.notes:
        say(note)


def snapshot(
    dest: Destination,
    command: Annotated[
        list[str] | None,
        Argument(metavar="COMMAND", help="After --, a command to run in the snapshot."),
    ] = None,
    root: Annotated[
        Path | None, Option(help="A path in the repository; by default the working directory.")
    ] = None,
    submodules: Annotated[bool, Option(help="Copy submodules too.")] = True,
    include: Annotated[list[str] | None, Option(metavar="PATTERN", help="Copy these files too.")] = None,
    exclude: Annotated[list[str] | None, Option(metavar="PATTERN", help="Do not copy these files.")] = None,
    chdir: Annotated[
        bool, Option(help="Run COMMAND in the snapshot's copy of the working directory.")
    ] = True,
    max_file_size: MaxFileSize = 1,
    max_patch_size: MaxPatchSize = 10,
) -> None:
    """Freeze the code as it is now. Prints the snapshot's path, or runs COMMAND on the frozen code."""
    from .._reproduce.snapshot import enter, take
    from .._system.foreground import collecting_signals, run_in_foreground

    dest, sizes = Path(os.path.realpath(dest)), limits(max_file_size, max_patch_size)
    with progress() as step:
        take(dest, root, submodules, include or (), exclude or (), limits=sizes, on_progress=step)
    if not command:
        print(dest)
        return
    with enter(dest, chdir=chdir), collecting_signals() as received:
        try:
            status = run_in_foreground(command, received)
        except OSError as error:
            raise NshenvError(f"the snapshot is taken, but in {os.getcwd()}, {describe(error)}") from error
    raise Exit(status if status >= 0 else 128 - status)


def _confirm(installs: bool) -> None:
    warning = "Installing runs code that the record names. " if installs else ""
    print(f"{warning}Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin is None or sys.stdin.readline().strip().lower() not in ("y", "yes"):
        print(file=sys.stderr)
        raise NshenvError("nothing was restored; to go on without being asked, pass --yes")


def restore(
    record: Record,
    dest: Destination,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and stop.")] = False,
    code_only: Annotated[bool, Option("--code-only", help="Build no virtualenv.")] = False,
    repo: Annotated[str | None, Option(metavar="PATH|URL", help="Fetch the commit from here.")] = None,
    python: Annotated[str | None, Option(metavar="PATH", help="Build on this interpreter.")] = None,
    patch: Annotated[Path | None, Option(help="The patch, if it is not beside the record.")] = None,
    no_patch: Annotated[bool, Option("--no-patch", help="Restore the commit without its changes.")] = False,
) -> None:
    """Rebuild a run's code in DEST/code and its packages in DEST/venv."""
    from .._reproduce.plan import make_plan
    from .._reproduce.restore import carry_out
    from .._system.text import printable
    from .diff_view import print_diff

    plan = make_plan(record, dest, repo=repo, python=python, patch=patch or not no_patch, code_only=code_only)
    lines = [f"{number}. {step}" for number, step in enumerate(plan.steps(), 1)]
    lines += (printable(f"Note: {note}") for note in plan.notes)
    print("Plan:", *lines, sep="\n  ", file=sys.stdout if dry_run else sys.stderr)
    if dry_run:
        return
    if not yes:
        _confirm(installs=plan.python is not None)
    # A status line would hide git's request for a password.
    restored = carry_out(plan, say)
    for note in restored.notes:
        say(note)
    if restored.venv is None:
        print("Only the code was restored, and only the code is compared.")
    print_diff(restored.diff, Format.table.value)
    if restored.command:
        print(
            f"\nThe recorded command, with paths in the checkout moved to the restored one:\n  {restored.command}"
        )
    raise Exit(int(not restored.matches))
