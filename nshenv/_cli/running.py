"""The commands for a job's script: running under a watch, and finding where to resume."""

import gc
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import cast

from typer import Argument, Exit, Option

from .._observer.variables import NO_STEPS
from .._system.errors import NshenvError, warn
from . import options
from .options import limits, one_of


def run(
    command: list[str] = Argument(metavar="COMMAND", help="After --, the command and its arguments."),
    run_dir: Path | None = Option(
        None, "-o", "--run-dir", metavar="DIR", help="The run's folder.", show_default="runs/<time>"
    ),
    input: list[str] = options.INPUTS,
    output: list[str] = Option(
        [], metavar="PATH", help="Count only this file or folder as a result; repeat it."
    ),
    lock: Path | None = Option(None, metavar="FILE", help="Refuse to run unless this lock or record holds."),
    on_drift: str = one_of(
        "warn", "error", "ignore", help="What to do if this attempt differs from the one before in DIR."
    ),
    ignore: list[str] = options.IGNORE,
    include: list[str] = Option([], metavar="WHAT", help="Count drift in this too, such as rounding."),
    variable: list[str] = options.VARIABLES,
    patch: bool = Option(True, help="Write uncommitted changes beside the record."),
    max_file_size: float = options.MAX_FILE_SIZE,
    max_patch_size: float = options.MAX_PATCH_SIZE,
    timeout: float = options.TIMEOUT,
    explain: bool = Option(
        False, "--explain", help="At the end, print what each path was taken for, and why."
    ),
    steps: bool = Option(True, help="Keep samples of the weights and gradients at steps 1, 2, 4 and so on."),
    stop_after: str = Option("", hidden=True),
) -> None:
    """Run a command, unedited, and record what it used. Exits as the command did."""
    from .._system import foreground
    from .._system.foreground import Inherited, require_memory_to_record, variables_for

    logging.getLogger("nshenv").setLevel(logging.WARNING)  # The streams are the command's.
    inherited = Inherited.set_aside()
    try:
        require_memory_to_record()
        from .._attempt.command import run_command
        from .._attempt.options import OnDrift, Options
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
    chosen = Options.parse(
        {"inputs": input or None, "variables": variable, "timeout": timeout},
        lock,
        cast("OnDrift", on_drift),
        ignore,
        include,
        limits=limits(max_file_size, max_patch_size) if patch else None,
        outputs=output,
        is_command_line=True,
    )
    foreground.exit_as(
        run_command(
            command,
            run_dir,
            replace(chosen, explains=explain, steps=stop_after if steps else NO_STEPS),
            inherited,
        )
    )


def resume(
    folder: Path = Argument(metavar="DIR", help="The checkpoints' folder, or the run's root."),
    pipeline_stages: int | None = Option(
        None, min=1, metavar="N", help="Number of pp<k> folders; by default the most that any has."
    ),
) -> None:
    """Print the newest complete checkpoint. Exits 1 if there is none yet, 2 if it is unclear which is newest."""
    from ..cluster import resolve_resume_path

    path = resolve_resume_path(folder, pipeline_stages=pipeline_stages)
    if path is None:
        raise Exit(1)
    sys.stdout.buffer.write(os.fsencode(path) + b"\n")
