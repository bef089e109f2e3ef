"""The command line: arguments, rendering and exit codes."""

import gc
import os
import signal
import sys
from typing import Any

from .._observer.patches import after_import


def _log_to_standard_error(logging: Any, level: str) -> None:
    from .output import say

    class Handler(logging.Handler):  # type: ignore[misc]
        def emit(self, record: Any) -> None:
            for line in record.getMessage().split("\n"):
                say(line)

    logger = logging.getLogger("nshenv")
    logger.handlers = [Handler()]
    logger.setLevel(level)
    logger.propagate = False


def main() -> None:
    # Imports are most of a command's time, and create no garbage worth looking for.
    gc.disable()
    from .._system.errors import NshenvError, describe
    from .app import run_program
    from .output import say, say_traceback

    level = "WARNING" if sys.argv[1:2] == ["run"] else "INFO"  # In `run`, the streams are the command's.
    after_import("logging", lambda logging: _log_to_standard_error(logging, level))
    # Python has None for a stream that is closed, as a daemon's may be.
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        # So that children are ended and half-built folders removed, as after Ctrl-C.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        try:
            sys.exit(run_program(sys.argv[1:]))
        finally:
            sys.stdout.flush()
            gc.freeze()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (NshenvError, OSError) as error:
        say(describe(error))
        sys.exit(2)
    except Exception as error:
        say_traceback(error)
        sys.exit(2)  # Not Python's 1, which a script would take for a difference or for nothing to resume.
