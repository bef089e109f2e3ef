"""The commands that keep a run for later: its list of packages, a snapshot, a pack."""

import enum
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import (
    Force,
    MaxFileSize,
    MaxPatchSize,
    limits,
)
from .output import progress, say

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
