"""Whether a file is where this process's standard output goes."""

import contextlib
import os
import stat

from .files import PathLike

_STANDARD_OUTPUT = 1


def _is_open_in_pipeline(path: PathLike) -> bool:
    """Return whether another command of this process's parent, such as `tee`, has a file open."""
    import psutil

    real_path = os.path.realpath(path)
    with contextlib.suppress(psutil.Error):
        for sibling in psutil.Process(os.getppid()).children():
            with contextlib.suppress(psutil.Error):
                if any(file.path == real_path for file in sibling.open_files()):
                    return True
    return False


def is_own_output(path: PathLike) -> bool:
    """Return whether standard output is redirected to a file, directly or through a pipeline."""
    try:
        output = os.fstat(_STANDARD_OUTPUT)
        return (
            _is_open_in_pipeline(path)
            if stat.S_ISFIFO(output.st_mode)
            else os.path.samestat(output, os.stat(path))
        )
    except OSError:
        return False
