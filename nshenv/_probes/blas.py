"""The linear algebra libraries that a process has loaded."""

import os
import re
import sys
from collections.abc import Iterable

from .._model.capture import current, not_looked_at
from .._observer.open_files import mapped_files

# MKL loads further libraries of its own at the first call, which would tell only when the process was asked.
_BLAS = re.compile(r"lib(\w*openblas|mkl_rt|mkl_core|blis|blas\.|flexiblas|armpl|nvpl_blas|satlas|tatlas).*")


def blas_among(paths: Iterable[str]) -> list[str]:
    """Return the file names of the BLAS libraries among some paths, sorted."""
    return sorted({name for name in map(os.path.basename, paths) if _BLAS.fullmatch(name)})


def loaded_blas() -> list[str] | None:
    """Return this process's BLAS libraries. It is not recorded until numpy or torch has had the chance to load one."""
    paths = {} if current().python or not sys.modules.keys() & {"numpy", "torch"} else mapped_files("self")
    if not paths:
        not_looked_at()
        return None
    return blas_among(paths)
