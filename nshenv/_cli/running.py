"""The commands for a job's script: running under a watch, and finding where to resume."""

import argparse
import contextlib
import functools
import gc
import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from .._observer.variables import NO_STEPS
from .._system.errors import NshenvError, warn
from . import options
from .options import limits
from .parsing import COMMAND, argument, command, one_of, repeated, switch

if TYPE_CHECKING:
    from .._attempt.options import OnDrift, Options
    from .._code.worktree import Limits


@command(
    "-o runs/monday -- python train.py --lr 0.1",
    argument(COMMAND, nargs="+", metavar="COMMAND", help="After --, the command and its arguments."),
    argument("-o", "--run-dir", type=Path, metavar="DIR", help="The run's folder; by default runs/<time>."),
    options.INPUTS,
    repeated(
        "--output",
        dest="outputs",
        metavar="PATH",
        help="Count only this file or folder as a result; repeat it.",
    ),
    argument(
        "--lock",
        type=Path,
        metavar="FILE",
        help="Do not start unless the environment matches this lock or record.",
    ),
    one_of(
        "--on-drift",
        "warn",
        "error",
        "ignore",
        help="What to do if this attempt differs from the one before in DIR. The default is warn.",
    ),
    options.IGNORE,
    repeated("--include", metavar="WHAT", help="Count drift in these kinds or paths too, such as rounding."),
    options.VARIABLES,
    switch("--patch", default=True, help="Write uncommitted changes beside the record. On by default."),
    options.MAX_FILE_SIZE,
    options.MAX_PATCH_SIZE,
    options.TIMEOUT,
    switch("--explain", help="At the end, print what each path was taken for, and why."),
    switch(
        "--steps",
        default=True,
        help="Keep samples of the weights and gradients at steps 1, 2, 4 and so on. On by default.",
    ),
    argument("--stop-after", default="", help=argparse.SUPPRESS),
)
def run(
    command: list[str],
    run_dir: Path | None,
    inputs: list[str],
    outputs: list[str],
    lock: Path | None,
    on_drift: "OnDrift",
    ignore: list[str],
    include: list[str],
    variables: list[str],
    patch: bool,
    max_file_size: float,
    max_patch_size: float,
    timeout: float,
    explain: bool,
    steps: bool,
    stop_after: str,
) -> NoReturn:
    """Run a command, unedited, and record what it used.

    Exits as the command did.
    """
    from .._system import foreground
    from .._system.foreground import Inherited, Listener, require_memory_to_record, variables_for

    inherited = Inherited.set_aside()
    # Options that may be wrong or may refuse the command, and inputs that it may change, are seen to first.
    may_hurry = not (lock or on_drift == "error" or ignore or include or inputs)

    def sizes() -> "Limits | None":
        return limits(max_file_size, max_patch_size) if patch else None

    @functools.cache
    def parsed() -> "Options":
        from dataclasses import replace

        from .._attempt.options import Options

        capture = {"inputs": inputs or None, "variables": variables, "timeout": timeout}
        chosen = Options.parse(
            capture, lock, on_drift, ignore, include, limits=sizes(), outputs=outputs, is_command_line=True
        )
        return replace(chosen, explains=explain)

    def run_with(listener: Listener) -> int:
        try:
            require_memory_to_record()
            from .._attempt.running import WatchedRun

            if not may_hurry:
                importlib.import_module(".._attempt.options", __package__)
        except (NshenvError, ImportError, MemoryError, OSError) as error:
            # A job that is allowed little memory, or that has broken one of our dependencies, still runs.
            if lock:
                warn(f"{lock} could not be checked", error)
                return 1
            warn("The command runs unwatched", error)
            status = foreground.status_if_not_runnable(command[0])
            with foreground.collecting_signals(inherited, listener) as relay:
                return status or foreground.run_as_a_shell_would(command, relay, variables_for(command[0]))
        gc.freeze()
        # This command may last for a week, so it must collect garbage, but not while the user's command waits.
        gc.set_threshold(100_000)
        gc.enable()
        if not may_hurry:
            parsed()
        watched = WatchedRun(command, parsed, timeout, stop_after if steps else NO_STEPS)
        return watched.run(run_dir, sizes(), inherited, listener, may_hurry=may_hurry)

    with contextlib.ExitStack() as undo:
        # The listener starts up during our imports, and so takes no processor from the command.
        status = run_with(Listener(undo))
    foreground.exit_as(status)


@command(
    "checkpoints",
    argument("folder", type=Path, metavar="DIR", help="The checkpoints' folder, or the run's root."),
    argument(
        "--pipeline-stages",
        type=options.ONE_OR_MORE,
        metavar="N",
        help="How many pp<k> folders a complete checkpoint has; by default the most that any has.",
    ),
)
def resume(folder: Path, pipeline_stages: int | None) -> int:
    """Print the newest complete checkpoint.

    Exits 1 if there is none yet, and 2 if it is unclear which is newest.
    """
    from ..cluster import resolve_resume_path

    path = resolve_resume_path(folder, pipeline_stages=pipeline_stages)
    if path is None:
        return 1
    sys.stdout.buffer.write(os.fsencode(path) + b"\n")
    return 0
