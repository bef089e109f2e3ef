"""The commands that keep a run for later, and those that bring it back or bisect it."""

import gc
import json
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Argument, BadParameter, Exit, Option

from .._system.errors import NshenvError
from .._system.text import listing, printable
from . import options
from .options import limits, one_of
from .output import progress, say

if TYPE_CHECKING:
    from .._workspace.plan import Plan

_RECORD = Argument(metavar="RECORD", help="A record, a pack, a run's folder, or a file that a run wrote.")
_DESTINATION = Argument(metavar="DEST", help="A folder that is empty or does not exist.")
_YES = Option(False, "--yes", "-y", help="Do not ask.")
_DRY_RUN = Option(False, "--dry-run", help="Print the plan and stop.")
_REPO = Option(None, metavar="PATH|URL", help="Fetch the commit from here.")
_PYTHON = Option(None, metavar="PATH", help="Build on this interpreter.")
_INSTALLER = one_of(
    "uv", "pip", help="Install with this, whichever installed each package.", has_default=False
)


def export(
    record: Path = _RECORD,
    format: str = one_of(
        "requirements", "conda", "pylock", help="For pip and uv, for conda, or a pylock.toml with hashes."
    ),
) -> None:
    """Print a record's packages as a list that installs."""
    from .._storage.requirements import as_requirements
    from .._storage.writers import open_run
    from .._workspace.export import as_conda, as_pylock

    run = open_run(record)
    writers = {"conda": as_conda, "pylock": as_pylock}
    result = writers[format](run) if format in writers else as_requirements(run.document)
    print(result.text, end="")
    for note in result.notes:
        say(note)


def snapshot(
    dest: Path = _DESTINATION,
    command: list[str] = Argument([], metavar="COMMAND", help="After --, a command to run in the snapshot."),
    root: Path | None = Option(
        None, metavar="PATH", help="A path in the repository; by default the working directory."
    ),
    submodules: bool = Option(True, help="Copy submodules too."),
    include: list[str] = Option([], metavar="PATTERN", help="Copy these files too."),
    exclude: list[str] = Option([], metavar="PATTERN", help="Do not copy these files."),
    chdir: bool = Option(True, help="Run COMMAND in the snapshot's copy of the working directory."),
    max_file_size: float = options.MAX_FILE_SIZE,
    max_patch_size: float = options.MAX_PATCH_SIZE,
) -> None:
    """Freeze the code as it is now. Prints the snapshot's path, or runs COMMAND on the frozen code."""
    from .._system import foreground
    from .._system.foreground import Inherited, variables_for
    from .._workspace.snapshot import enter, take

    inherited = Inherited.set_aside() if command else None
    dest = Path(os.path.realpath(dest))
    sizes = limits(max_file_size, max_patch_size)
    with progress() as step:
        take(dest, root, submodules, include, exclude, limits=sizes, on_progress=step)
    if not command:
        print(dest)
        return
    with enter(dest, chdir=chdir), foreground.collecting_signals(inherited) as relay:
        status = foreground.status_if_not_runnable(command[0])
        if status:
            say(f"the snapshot is taken, and the command was looked for in {os.getcwd()}")
        else:
            status = foreground.run_as_a_shell_would(command, relay, variables_for(command[0]))
    foreground.exit_as(status)


def pack(
    record: Path = _RECORD,
    output: Path = Option(..., "--output", "-o", metavar="FILE", help="The zip to write."),
    anonymous: bool = Option(
        False, "--anonymous", help="Drop the user, host, author, remote, history and home paths."
    ),
    max_input_size: float = Option(100, metavar="MIB", min=0, max=4096, help="Most inputs to include."),
    inputs: list[Path] = Option(
        [],
        "--input",
        metavar="PATH",
        help="Add this too: a folder, or a file even if it holds a credential.",
    ),
    force: bool = options.FORCE,
) -> None:
    """Put a run's record, code, local packages and inputs into one zip. Exits 1 if a rerun would lack something."""
    from .._workspace.pack import write_pack

    with progress() as step:
        left_out = write_pack(record, output, inputs, int(max_input_size * 2**20), anonymous, force, step)
    if left_out.needed:
        say(
            f"{output} is written, but cannot be rerun without {listing(left_out.needed, 20)}. --input PATH adds one."
        )
        raise Exit(1)


def _approve(plans: Mapping["Plan", list[str]], *, yes: bool, dry_run: bool) -> None:
    """Show some plans, each with its last steps. Exit for a dry run, and raise unless the user agrees."""
    steps = [step for plan, last_steps in plans.items() for step in (*plan.steps(), *last_steps)]
    lines = [f"{number}. {step}" for number, step in enumerate(steps, 1)]
    lines += (printable(f"Note: {note}") for plan in plans for note in plan.notes())
    print("Plan:", *lines, sep="\n  ", file=sys.stdout if dry_run else sys.stderr)
    if dry_run:
        raise Exit
    if yes:
        return
    warning = "Installing runs code that the record names. " if any(plan.packages for plan in plans) else ""
    print(f"{warning}Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin is None or sys.stdin.readline().strip().lower() not in ("y", "yes"):
        print(file=sys.stderr)
        raise NshenvError("nothing was restored; to go on without being asked, pass --yes")


def restore(
    record: Path = _RECORD,
    dest: Path = _DESTINATION,
    yes: bool = _YES,
    dry_run: bool = _DRY_RUN,
    code_only: bool = Option(False, "--code-only", help="Build no virtualenv."),
    repo: str | None = _REPO,
    python: str | None = _PYTHON,
    installer: str | None = _INSTALLER,
    patch: Path | None = Option(None, metavar="FILE", help="The patch, if it is not beside the record."),
    no_patch: bool = Option(False, "--no-patch", help="Restore the commit without its changes."),
) -> None:
    """Rebuild a run's code in DEST/code and its packages in DEST/venv."""
    from .._storage.writers import open_run
    from .._workspace.workspace import Workspace
    from .diff_view import print_diff

    choice = patch or not no_patch
    plan = Workspace(open_run(record), dest, repo, python, installer, patch=choice, code_only=code_only)
    _approve({plan: []}, yes=yes, dry_run=dry_run)
    plan.sync()  # A status line would hide git's request for a password.
    restored = plan.result()
    for note in restored.notes:
        say(note)
    if restored.venv is None and (plan.packages or code_only):
        print("Only the code was restored, and only the code is compared.")
    if restored.matches or restored.diff:
        print_diff(restored.diff)
    else:
        print("Not all that the run needed came back; see the messages above.")
    if restored.command:
        print("\nThe recorded command, with paths in the checkout moved to the restored one:")
        print(f"  {restored.command}")
    raise Exit(int(not restored.matches))


def _last_step(plan: "Plan") -> str:
    from .._workspace.originals import outputs_in_the_way

    step = f"Run {plan.runnable_command().as_text()}"
    if in_the_way := listing(map(str, outputs_in_the_way(plan))):
        step += f". It will be kept from changing {in_the_way}, and so may fail; move that aside first"
    return step


def rerun(
    record: Path = _RECORD,
    dest: Path = _DESTINATION,
    input: list[str] = Option([], metavar="OLD=NEW", help="Where an input of the run lies here; repeat it."),
    steps: int | None = Option(
        None, metavar="N", help="Stop after N optimizer steps, and compare the marks."
    ),
    tolerance: float | None = Option(
        None, metavar="SIZE", help="The greatest relative difference that is rounding."
    ),
    yes: bool = _YES,
    dry_run: bool = _DRY_RUN,
    repo: str | None = _REPO,
    python: str | None = _PYTHON,
    installer: str | None = _INSTALLER,
) -> None:
    """Restore a run into DEST, run it again, and compare. Exits 0 if it repeated, exactly or within rounding."""
    from .._workspace.pipeline import steps_to
    from .._workspace.rerun import Reruns
    from .diff_view import print_diff

    pairs = [item.partition("=")[::2] for item in input]
    if not all(old and new for old, new in pairs):
        raise BadParameter("write the recorded name, then =, then the new place", param_hint="--input")
    with tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
        reruns = Reruns(steps_to(record, Path(scratch)), dest, dict(pairs), repo, python, installer)
        reruns.require_valid(steps, tolerance)
        _approve({plan: [_last_step(plan)] for plan in reruns.plans}, yes=yes, dry_run=dry_run)
        result = reruns.run(steps, tolerance)
    for note in result.restored.notes:
        if note not in result.differences:
            say(note)
    if result.restored.diff:
        print_diff(result.restored.diff)
    print(result)
    raise Exit(int(not result.matches))


def bisect(
    good: Path = Argument(metavar="GOOD", help="The run that went well."),
    bad: Path = Argument(metavar="BAD", help="The run that did not."),
    test: list[str] = Argument(
        [],
        metavar="TEST",
        help="After --, a command to run in place of the recorded one, which it finds in $NSHENV_COMMAND. "
        "It exits with 0 for good, and 125 if it cannot tell.",
    ),
    yes: bool = _YES,
    dry_run: bool = _DRY_RUN,
    folder: Path | None = Option(
        None, "--dir", metavar="DIR", help="For the scratch restore and the logs.", show_default="in ~/.cache"
    ),
    format: str = options.FORMAT,
    repo: str | None = _REPO,
    python: str | None = _PYTHON,
    installer: str | None = _INSTALLER,
) -> None:
    """Find which packages, code, variables or arguments turn a good run bad."""
    from .._bisect.bisection import run_task
    from .._bisect.task import Task
    from .._storage.writers import open_run
    from .diff_view import print_report

    gc.enable()  # This may last for hours.
    task = Task([open_run(good), open_run(bad)], test, folder, repo, python, installer)
    if task.differences:
        _approve({task.good: task.steps()}, yes=yes, dry_run=dry_run)
    try:
        result = run_task(task)
    except KeyboardInterrupt:
        say("interrupted; the same command goes on from here")
        raise
    if format == "json":
        print(json.dumps(result.to_dict(), indent=1))
    if not result:
        for line in (result.verdict, *result.notes):
            say(line)
    elif format != "json":
        print_report(result.verdict, result._as_diff(), result.notes, format)
    if result.logs:
        say(f"The trials' logs are in {result.logs}")
    raise Exit(0 if result else 2)
