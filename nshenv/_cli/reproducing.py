"""The commands that keep a run for later, and those that bring it back or bisect it."""

import gc
import json
import math
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from .._system.errors import NshenvError
from .._system.text import listing, printable
from . import options
from .options import limits
from .output import progress, say
from .parsing import COMMAND, argument, command, number, one_of, repeated, switch

if TYPE_CHECKING:
    from .._workspace.plan import Plan

_RECORD = argument(
    "record",
    type=Path,
    metavar="RECORD",
    help="A record, a pack, a run's folder, or a file that a run wrote.",
)
_DESTINATION = argument("dest", type=Path, metavar="DEST", help="A folder that is empty or does not exist.")
_YES = switch("-y", "--yes", help="Do not ask.")
_DRY_RUN = switch("--dry-run", help="Print the plan and stop.")
_REPO = argument("--repo", metavar="PATH|URL", help="Fetch the commit from here.")
_PYTHON = argument("--python", metavar="PATH", help="Build on this interpreter.")
_INSTALLER = one_of(
    "--installer",
    "uv",
    "pip",
    default=None,
    help="Install every package with this tool, and not with the one that first installed it.",
)


@command(
    "runs/monday > requirements.txt",
    _RECORD,
    one_of(
        "--format",
        "requirements",
        "conda",
        "pylock",
        help="Write for pip and uv, for conda, or a pylock.toml with hashes.",
    ),
)
def export(record: Path, format: str) -> None:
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


@command(
    "../frozen -- sbatch job.sh",
    _DESTINATION,
    argument(
        COMMAND, nargs="*", default=[], metavar="COMMAND", help="After --, a command to run in the snapshot."
    ),
    argument(
        "--root",
        type=Path,
        metavar="PATH",
        help="A path in the repository; by default the working directory.",
    ),
    switch("--submodules", default=True, help="Copy submodules too. On by default."),
    repeated("--include", metavar="PATTERN", help="Copy these files too."),
    repeated("--exclude", metavar="PATTERN", help="Do not copy these files."),
    switch("--chdir", default=True, help="Run COMMAND in the snapshot's copy of this folder. On by default."),
    options.MAX_FILE_SIZE,
    options.MAX_PATCH_SIZE,
)
def snapshot(
    dest: Path,
    command: list[str],
    root: Path | None,
    submodules: bool,
    include: list[str],
    exclude: list[str],
    chdir: bool,
    max_file_size: float,
    max_patch_size: float,
) -> None:
    """Freeze the code as it is now.

    Prints the snapshot's path, or runs COMMAND on the frozen code.
    """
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


@command(
    "runs/monday -o monday.zip",
    _RECORD,
    argument("-o", "--output", required=True, type=Path, metavar="FILE", help="The zip to write."),
    switch("--anonymous", help="Drop the user, host, author, remote, history and home paths."),
    argument(
        "--max-input-size",
        type=number(float, lambda size: 0 <= size <= 4096, "a number from 0 to 4096"),
        default=100,
        metavar="MIB",
        help="Include inputs up to this size in all, in MiB. The default is 100.",
    ),
    repeated(
        "--input",
        dest="inputs",
        type=Path,
        metavar="PATH",
        help="Add this file or folder. A file that you name goes in even if it holds a credential.",
    ),
    options.FORCE,
)
def pack(
    record: Path, output: Path, anonymous: bool, max_input_size: float, inputs: list[Path], force: bool
) -> int:
    """Put a run's record, code, local packages and inputs into one zip.

    Exits 1 if a rerun would lack something.
    """
    from .._workspace.pack import write_pack

    with progress() as step:
        left_out = write_pack(record, output, inputs, int(max_input_size * 2**20), anonymous, force, step)
    if left_out.needed:
        say(
            f"{output} is written, but cannot be rerun without {listing(left_out.needed, 20)}. --input PATH adds one."
        )
    return int(bool(left_out.needed))


def _approve(plans: Mapping["Plan", list[str]], *, yes: bool, dry_run: bool) -> None:
    """Show some plans, each with its last steps. Exit for a dry run, and raise unless the user agrees."""
    steps = [step for plan, last_steps in plans.items() for step in (*plan.steps(), *last_steps)]
    lines = [f"{number}. {step}" for number, step in enumerate(steps, 1)]
    lines += (printable(f"Note: {note}") for plan in plans for note in plan.notes())
    print("Plan:", *lines, sep="\n  ", file=sys.stdout if dry_run else sys.stderr)
    if dry_run:
        sys.exit(0)
    if yes:
        return
    warning = "Installing runs code that the record names. " if any(plan.packages for plan in plans) else ""
    print(f"{warning}Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin is None or sys.stdin.readline().strip().lower() not in ("y", "yes"):
        print(file=sys.stderr)
        raise NshenvError("nothing was restored; to go on without being asked, pass --yes")


@command(
    "runs/monday ../restored",
    _RECORD,
    _DESTINATION,
    _YES,
    _DRY_RUN,
    switch("--code-only", help="Build no virtualenv."),
    _REPO,
    _PYTHON,
    _INSTALLER,
    argument("--patch", type=Path, metavar="FILE", help="The patch, if it is not beside the record."),
    switch("--no-patch", help="Restore the commit without its changes."),
)
def restore(
    record: Path,
    dest: Path,
    yes: bool,
    dry_run: bool,
    code_only: bool,
    repo: str | None,
    python: str | None,
    installer: str | None,
    patch: Path | None,
    no_patch: bool,
) -> int:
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
    return int(not restored.matches)


def _last_step(plan: "Plan") -> str:
    from .._workspace.originals import outputs_in_the_way

    step = f"Run {plan.runnable_command().as_text()}"
    if in_the_way := listing(map(str, outputs_in_the_way(plan))):
        step += f". It will be kept from changing {in_the_way}, and so may fail; move that aside first"
    return step


@command(
    "monday.zip ../again",
    _RECORD,
    _DESTINATION,
    repeated(
        "--input", dest="inputs", metavar="OLD=NEW", help="Where an input of the run lies here; repeat it."
    ),
    argument(
        "--steps",
        type=number(int, math.isfinite, "a whole number"),
        metavar="N",
        help="Stop after N optimizer steps, and compare the marks.",
    ),
    argument(
        "--tolerance",
        type=number(float, math.isfinite, "a number"),
        metavar="SIZE",
        help="Count relative differences up to this size as rounding.",
    ),
    _YES,
    _DRY_RUN,
    _REPO,
    _PYTHON,
    _INSTALLER,
)
def rerun(
    record: Path,
    dest: Path,
    inputs: list[str],
    steps: int | None,
    tolerance: float | None,
    yes: bool,
    dry_run: bool,
    repo: str | None,
    python: str | None,
    installer: str | None,
) -> int:
    """Restore a run into DEST, run it again, and compare.

    Exits 0 if it repeated, exactly or within rounding.
    """
    from .._workspace.pipeline import steps_to
    from .._workspace.rerun import Reruns
    from .diff_view import print_diff

    pairs = [item.partition("=")[::2] for item in inputs]
    if not all(old and new for old, new in pairs):
        raise NshenvError("--input takes the recorded name, then =, then the new place")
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
    return int(not result.matches)


@command(
    "runs/monday runs/friday -- python -m pytest tests/test_model.py",
    argument("good", type=Path, metavar="GOOD", help="The run that went well."),
    argument("bad", type=Path, metavar="BAD", help="The run that did not."),
    argument(
        COMMAND,
        nargs="*",
        default=[],
        metavar="TEST",
        help="After --, a command to run in place of the recorded one, which it finds in $NSHENV_COMMAND. "
        "It exits with 0 for good, and 125 if it cannot tell.",
    ),
    _YES,
    _DRY_RUN,
    argument(
        "--dir",
        dest="folder",
        type=Path,
        metavar="DIR",
        help="Keep the scratch restore and the logs here; by default in ~/.cache.",
    ),
    options.FORMAT,
    _REPO,
    _PYTHON,
    _INSTALLER,
)
def bisect(
    good: Path,
    bad: Path,
    command: list[str],
    yes: bool,
    dry_run: bool,
    folder: Path | None,
    format: str,
    repo: str | None,
    python: str | None,
    installer: str | None,
) -> int:
    """Find which packages, code, variables or arguments turn a good run bad."""
    from .._bisect.bisection import run_task
    from .._bisect.task import Task
    from .._storage.writers import open_run
    from .diff_view import print_report

    gc.enable()  # This may last for hours.
    task = Task([open_run(good), open_run(bad)], command, folder, repo, python, installer)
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
    return 0 if result else 2
