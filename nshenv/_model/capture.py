"""One capture: its state, and the one place where a failure is caught."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from .._system import time_limit
from .._system.errors import NshenvError, describe, logger
from .._system.process import Child
from .._system.text import encodable, printable
from .._system.time_limit import DEFAULT_TIMEOUT, TimeLimitError, deadline_in, keep_alive
from .paths import FieldPath, dotted

T = TypeVar("T")
Results = dict[Hashable, tuple[Any, Exception | None]]
"""The value or the failure of each shared source that has been called."""
_OVERTIME = 3.0
"""Seconds past the deadline in which fields are still read, since most take no time at all."""

_current: ContextVar["Capture | None"] = ContextVar("nshenv_capture", default=None)
_path: ContextVar[FieldPath] = ContextVar("nshenv_field", default=())
"""The field being read. A reader that has stalled keeps its own."""


class Capture:
    """The state of one call of `from_current_environment`, so that nothing is cached between calls."""

    def __init__(
        self,
        deadline: float | None = None,
        strict: bool = False,
        skip: Collection[str] = (),
        python: str | None = None,
        run_dirs: dict[str, Path] | None = None,
        results: Results | None = None,
    ) -> None:
        self.deadline = deadline_in(DEFAULT_TIMEOUT) if deadline is None else deadline
        self.strict = strict
        self.skip = skip
        self.python = python
        """Another interpreter to describe."""
        self.run_dirs = run_dirs or {}
        self.results = {} if results is None else results
        self.model_source: Path | None = None
        self.problems: list[dict[str, str]] = []
        self.not_recorded: list[str] = []
        self.children: list[Child] = []

    def path_of(self, name: str) -> FieldPath:
        """Return the path of a field of the section being read; for "", of that section itself."""
        return (*_path.get(), name) if name else _path.get()

    def note(self, name: str, message: str) -> None:
        """Add a problem that is no failure, such as a list that was cut."""
        keep_alive()
        self.problems.append({"field": encodable(dotted(self.path_of(name))), "message": message[:1000]})

    def is_unknown(self, name: str) -> bool:
        """Return whether a field of the section being read has failed or was skipped."""
        path = dotted(self.path_of(name))
        return path in self.not_recorded or any(problem["field"] == path for problem in self.problems)

    def forget(self, name: str) -> None:
        """Drop what was noted of a field of the section being read, since it is to be read in another way."""
        path = dotted(self.path_of(name))
        self.problems[:] = [problem for problem in self.problems if problem["field"] != path]
        self.not_recorded[:] = [other for other in self.not_recorded if other != path]

    def fail(self, name: str, error: Exception) -> None:
        """Add a field's failure to the problems; in a strict capture, raise it."""
        if not self.strict:
            self.note(name, describe(error))
        elif isinstance(error, _StrictError):
            raise error
        else:
            # The cause's own text is not redacted, so it stays out of the traceback.
            path = dotted(self.path_of(name)) or "the environment"
            raise _StrictError(f"cannot read {path}: {describe(error)}").with_traceback(
                error.__traceback__
            ) from None

    def read(self, name: str, reader: Callable[[], T]) -> T | None:
        """Return the reader's value; or None, with the reason in `problems` or `not_recorded`."""
        if time_limit.is_supervised():
            return self._guarded(name, reader)
        return self.read_each({name: reader})[name]

    def read_each(self, readers: Mapping[str, Callable[[], T]]) -> dict[str, T | None]:
        """As `read` for several fields, of which one that stalls is given up and costs no other."""
        steps = [functools.partial(self._guarded, name, reader) for name, reader in readers.items()]
        values: dict[str, T | None] = {}
        for name, result in zip(readers, time_limit.each(self.deadline, steps), strict=True):
            if isinstance(result, TimeLimitError):
                self.fail(name, result)
            values[name] = None if isinstance(result, TimeLimitError) else result
        return values

    def _guarded(self, name: str, reader: Callable[[], T]) -> T | None:
        """The failure boundary. It runs in a step's thread, where no signal handler raises."""
        path = self.path_of(name)
        outer = _path.set(path)
        try:
            if self.skip and dotted(path) in self.skip:
                self.not_recorded.append(dotted(path))
                return None
            keep_alive()
            if time.monotonic() > self.deadline + _OVERTIME:
                raise TimeLimitError("it was not read within the time limit")
            return reader()
        except Exception as error:
            self.fail("", error)
            return None
        finally:
            _path.reset(outer)


class _StrictError(NshenvError):
    """A failure on its way out through the enclosing sections."""


@contextlib.contextmanager
def begin(capture: Capture) -> Iterator[Capture]:
    """Make a capture the current one for a block, and end its child processes afterwards."""
    token, outer_path = _current.set(capture), _path.set(())
    try:
        yield capture
    finally:
        _current.reset(token)
        _path.reset(outer_path)
        for child in capture.children:
            child.stop()


@contextlib.contextmanager
def join() -> Iterator[Capture]:
    """Give the capture under way. A section that is read alone gets its own, and logs its problems."""
    capture = _current.get()
    if capture:
        yield capture
        return
    with begin(Capture()) as capture:
        yield capture
    for problem in capture.problems:
        logger().warning("%s", printable(f"{problem['field'] or 'capture'}: {problem['message']}"))


def current() -> Capture:
    """Return the capture under way, for readers, which only run within one."""
    capture = _current.get()
    assert capture is not None
    return capture


def shared(source: Callable[..., T], *arguments: Hashable) -> T:
    """Call a source that feeds several fields once per capture. Its failure costs each of them."""
    results = current().results
    key = (source, arguments)
    if key not in results:
        # This stays if the source stalls, so that the next field does not wait for it again.
        results[key] = (None, TimeLimitError(time_limit.NO_ANSWER))
        try:
            results[key] = (source(*arguments), None)
        except Exception as error:
            results[key] = (None, error)
    value: T
    value, failure = results[key]
    if failure:
        raise failure
    return value


def already_read(source: Callable[[], T]) -> T | None:
    """Return what a shared source gave; None if it failed, or if the fields that call it were skipped."""
    value: T | None = current().results.get((source, ()), (None, None))[0]
    return value


def not_looked_at() -> None:
    """Say that the field being read cannot be looked at here, which is not the same as absent."""
    current().not_recorded.append(dotted(current().path_of("")))
