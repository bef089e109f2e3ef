"""The command that runs another under a watch."""

import enum
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .._model.capture import DEFAULT_TIMEOUT
from .._system.errors import NshenvError, warn
from .options import Ignore, Inputs, MaxFileSize, MaxPatchSize, Timeout, Variables, limits


class _OnDrift(str, enum.Enum):
    warn = "warn"
    error = "error"
    ignore = "ignore"


def run(
    command: Annotated[
        list[str], Argument(metavar="COMMAND", help="After --, the command and its arguments.")
    ],
    run_dir: Annotated[
        Path | None,
        Option("-o", "--run-dir", metavar="DIR", help="The run's folder.", show_default="runs/<time>"),
    ] = None,
    input: Inputs = None,
    output: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="A file or folder that the run makes; its digest is recorded."),
    ] = None,
    lock: Annotated[
        Path | None, Option(metavar="FILE", help="Refuse to run unless this lock or record holds.")
    ] = None,
    on_drift: Annotated[
        _OnDrift, Option(help="What to do if this attempt differs from the one before in DIR.")
    ] = _OnDrift.warn,
    ignore: Ignore = None,
    include: Annotated[
        list[str] | None,
        Option(metavar="WHAT", help="Make drift in this an error too, such as rounding."),
    ] = None,
    variable: Variables = None,
    patch: Annotated[bool, Option(help="Write uncommitted changes beside the record.")] = True,
    max_file_size: MaxFileSize = 1,
    max_patch_size: MaxPatchSize = 10,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Run a command, unedited, and record what it used. Exits as the command did."""
    import gc

    from .._system import foreground
    from .._system.inherited import Inherited, require_memory_to_record, variables_for

    logging.getLogger("nshenv").setLevel(logging.WARNING)  # The streams are the command's.
    inherited = Inherited.set_aside()
    try:
        require_memory_to_record()
        from .._attempt.command import run_command
        from .._attempt.options import Options
    except (NshenvError, ImportError, MemoryError, OSError) as error:
        # A job that is allowed little memory, or that has broken one of our dependencies, still runs.
        if lock:
            warn(f"{lock} could not be checked", error)
            foreground.exit_as(1)
        warn("The command runs unwatched", error)
        status = foreground.status_if_not_runnable(command[0])
        with foreground.collecting_signals(inherited) as relay:
            status = status or foreground.run_as_a_shell_would(command, relay, variables_for(command[0]))
        foreground.exit_as(status)

    gc.freeze()
    # This command may last for a week, so it must collect garbage, but not while the user's command waits.
    gc.set_threshold(100_000)
    gc.enable()
    options = Options.parse(
        {"inputs": input or None, "variables": variable or (), "timeout": timeout},
        lock,
        on_drift.value,
        ignore or (),
        include or (),
        limits=limits(max_file_size, max_patch_size) if patch else None,
        outputs=output or (),
        is_command_line=True,
    )
    foreground.exit_as(run_command(command, run_dir, options, inherited))
