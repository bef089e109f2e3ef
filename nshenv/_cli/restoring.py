"""The commands that bring a run back, and asking before they do."""

import enum
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import BadParameter, Exit, Option

from .._system.errors import NshenvError
from .._system.text import printable
from .options import Format
from .output import say
from .reproducing import Destination, Record

if TYPE_CHECKING:
    from .._workspace.plan import Plan


class _Installer(str, enum.Enum):
    uv = "uv"
    pip = "pip"


Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan and stop.")]
Repo = Annotated[str | None, Option(metavar="PATH|URL", help="Fetch the commit from here.")]
BasePython = Annotated[str | None, Option(metavar="PATH", help="Build on this interpreter.")]
Installer = Annotated[_Installer | None, Option(help="Install with this, whichever installed each package.")]


def approve(plan: "Plan", last_steps: list[str], *, yes: bool, dry_run: bool) -> None:
    """Show a plan. Exit for a dry run, and raise unless the user agrees."""
    lines = [f"{number}. {step}" for number, step in enumerate([*plan.steps(), *last_steps], 1)]
    lines += (printable(f"Note: {note}") for note in plan.notes())
    print("Plan:", *lines, sep="\n  ", file=sys.stdout if dry_run else sys.stderr)
    if dry_run:
        raise Exit
    if yes:
        return
    warning = "Installing runs code that the record names. " if plan.packages else ""
    print(f"{warning}Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin is None or sys.stdin.readline().strip().lower() not in ("y", "yes"):
        print(file=sys.stderr)
        raise NshenvError("nothing was restored; to go on without being asked, pass --yes")


def restore(
    record: Record,
    dest: Destination,
    yes: Yes = False,
    dry_run: DryRun = False,
    code_only: Annotated[bool, Option("--code-only", help="Build no virtualenv.")] = False,
    repo: Repo = None,
    python: BasePython = None,
    installer: Installer = None,
    patch: Annotated[
        Path | None, Option(metavar="FILE", help="The patch, if it is not beside the record.")
    ] = None,
    no_patch: Annotated[bool, Option("--no-patch", help="Restore the commit without its changes.")] = False,
) -> None:
    """Rebuild a run's code in DEST/code and its packages in DEST/venv."""
    from .._storage.run import Run
    from .._workspace.plan import make_plan
    from .._workspace.restore import restore_into
    from .._workspace.workspace import Workspace
    from .diff_view import print_diff

    tool = installer.value if installer else None
    plan = make_plan(
        Run.open(record),
        dest,
        repo=repo,
        python=python,
        patch=patch or not no_patch,
        code_only=code_only,
        installer=tool,
    )
    approve(plan, [], yes=yes, dry_run=dry_run)
    # A status line would hide git's request for a password.
    restored = restore_into(Workspace(plan, say))
    for note in restored.notes:
        say(note)
    if restored.venv is None:
        print("Only the code was restored, and only the code is compared.")
    if restored.matches or restored.diff:
        print_diff(restored.diff, Format.table.value)
    else:
        print("Not all that the run needed came back; see the messages above.")
    if restored.command:
        print(
            f"\nThe recorded command, with paths in the checkout moved to the restored one:\n  {restored.command}"
        )
    raise Exit(int(not restored.matches))


def rerun(
    record: Record,
    dest: Destination,
    input: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="Where one of the run's inputs lies here; repeat it."),
    ] = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    repo: Repo = None,
    python: BasePython = None,
    installer: Installer = None,
) -> None:
    """Restore a run into DEST, run it again, and compare. Exits 0 only if nothing differed."""
    from .._storage.run import Run
    from .._workspace.plan import make_plan
    from .._workspace.rerun import command_to_rerun, rerun_plan
    from .diff_view import print_diff

    pairs = [item.partition("=")[::2] for item in input or ()]
    if not all(old and new for old, new in pairs):
        raise BadParameter("write the recorded name, then =, then the new place", param_hint="--input")
    tool = installer.value if installer else None
    plan = make_plan(Run.open(record), dest, repo=repo, python=python, installer=tool, inputs=dict(pairs))
    approve(plan, [f"Run {command_to_rerun(plan).as_text()}"], yes=yes, dry_run=dry_run)
    result = rerun_plan(plan, say)
    for note in result.restored.notes:
        if note not in result.differences:
            say(note)
    if result.restored.diff:
        print_diff(result.restored.diff, Format.table.value)
    print(result)
    raise Exit(int(not result.matches))
