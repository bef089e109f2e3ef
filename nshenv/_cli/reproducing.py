"""The commands that keep a run for later, and those that bring it back."""

import enum
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from .._system.errors import NshenvError
from .._system.text import printable
from .options import Force, Format, MaxFileSize, MaxPatchSize, limits
from .output import progress, say

if TYPE_CHECKING:
    from .._workspace.plan import Plan

Record = Annotated[Path, Argument(metavar="RECORD", help="A record, a pack, a checkpoint or a run's folder.")]
Destination = Annotated[Path, Argument(metavar="DEST", help="A folder that is empty or does not exist.")]


class _PackageFormat(str, enum.Enum):
    requirements = "requirements"
    conda = "conda"
    pylock = "pylock"


def export(
    record: Record,
    format: Annotated[
        _PackageFormat, Option(help="For pip and uv, for conda, or a pylock.toml with hashes.")
    ] = _PackageFormat.requirements,
) -> None:
    """Print a record's packages as a list that installs."""
    from .._storage.requirements import as_requirements
    from .._storage.run import Run
    from .._workspace.export import as_conda, as_pylock

    run = Run.open(record)
    if format is _PackageFormat.conda:
        result = as_conda(run)
    elif format is _PackageFormat.pylock:
        result = as_pylock(run)
    else:
        result = as_requirements(run.document)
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
        Path | None,
        Option(metavar="PATH", help="A path in the repository; by default the working directory."),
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
    from .._system import foreground
    from .._system.inherited import Inherited, variables_for
    from .._workspace.snapshot import enter, take

    inherited = Inherited.set_aside() if command else None
    dest, sizes = Path(os.path.realpath(dest)), limits(max_file_size, max_patch_size)
    with progress() as step:
        take(dest, root, submodules, include or (), exclude or (), limits=sizes, on_progress=step)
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
    record: Record,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The zip to write.")],
    anonymous: Annotated[
        bool, Option("--anonymous", help="Drop the user, host, author, remote, history and home paths.")
    ] = False,
    max_input_size: Annotated[
        float, Option(metavar="MIB", min=0, max=4096, help="Most inputs to include, in MiB.")
    ] = 100,
    inputs: Annotated[
        list[Path] | None,
        Option(
            "--input", metavar="PATH", help="Add this too: a folder, or a file even if it holds a credential."
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Put a run's record, code, local packages and inputs into one zip."""
    from .._workspace.pack import write_pack

    with progress() as step:
        write_pack(record, output, anonymous, int(max_input_size * 2**20), inputs or (), force, step)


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
