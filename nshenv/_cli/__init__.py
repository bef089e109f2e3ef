"""The command line: arguments, rendering and exit codes."""

import gc
import logging
import os
import signal
import sys


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from .output import say

        for line in record.getMessage().split("\n"):
            say(line)


def main() -> None:
    # Imports are most of a command's time, and create no garbage worth looking for.
    gc.disable()
    from .._system.errors import NshenvError, describe
    from .app import app
    from .output import say, say_traceback

    logger = logging.getLogger("nshenv")
    if not any(isinstance(handler, _StandardError) for handler in logger.handlers):
        logger.addHandler(_StandardError())
    logger.setLevel(logging.INFO)
    logger.propagate = False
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
            app(prog_name="nshenv")
        finally:
            sys.stdout.flush()
            gc.freeze()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (NshenvError, OSError) as error:
        say(describe(error))
        sys.exit(2)
    except Exception as error:
        say_traceback(error)
        sys.exit(2)  # Not Python's 1, which a script would take for a difference or for nothing to resume.
