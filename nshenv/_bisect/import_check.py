"""Prints those of the named packages that do not import. It runs in a trial's interpreter, which has no nshenv."""

import contextlib
import importlib
import importlib.metadata
import sys

TAG = "nshenv cannot import "
_NOT_LIBRARIES = ("benchmarks", "docs", "examples", "scripts", "setup", "test", "tests")


def _top_modules(name: str) -> list[str]:
    """Return the modules and packages that a distribution puts at the top; none if it is not installed."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        files = importlib.metadata.files(name) or ()
        tops = {file.parts[0].removesuffix(".py") for file in files if file.suffix == ".py"}
        return sorted(
            top for top in tops if top.isidentifier() and top[0] != "_" and top not in _NOT_LIBRARIES
        )
    return []


def main(names: list[str]) -> None:
    for name in names:
        try:
            for module in _top_modules(name):
                importlib.import_module(module)
        except (Exception, SystemExit):
            print(f"\n{TAG}{name}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
