"""What a user may ask of an attempt."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from .._code.worktree import Limits
from .._compare.check import Expectation, table_of_class
from .._compare.rule import Rule, Terms, require_lockable
from .._probes.inputs import as_paths
from .._probes.request import require_known_options
from .._storage import documents
from .._storage.numbering import DEFAULT_FILENAME
from .._storage.run import RecordClass, Source, require_record_class
from .._system.errors import NshenvError
from .._system.time_limit import DEFAULT_TIMEOUT, deadline_in
from .._watch.launch import Paths

OnDrift = Literal["warn", "error", "ignore"]


@dataclass(frozen=True)
class Options:
    """The options of an attempt, checked. `record_run` describes them."""

    lock: Expectation | None
    on_drift: OnDrift
    rule: Rule
    """What counts as drift."""
    filename: str
    limits: Limits | None
    """Those of the patch; None if no code is to be saved."""
    outputs: Sequence[str]
    cls: RecordClass
    """The class that captures the record. With none, pydantic is not needed."""
    capture: Mapping[str, Any]
    """The options of the capture."""
    is_command_line: bool
    """Whether they were given as flags, which is then how messages spell them."""
    explains: bool = False
    """Whether to print, at the end, what each path was taken for."""

    @classmethod
    def parse(
        cls,
        capture: Mapping[str, Any],
        lock: "Source | None" = None,
        on_drift: OnDrift = "warn",
        ignore: Terms = (),
        include: Terms = (),
        filename: str = DEFAULT_FILENAME,
        limits: Limits | None = Limits(),
        record_class: RecordClass = None,
        *,
        outputs: Paths = (),
        is_command_line: bool = False,
    ) -> "Options":
        """Return the options, or raise if one is wrong, so that no job is queued and started in vain."""
        if on_drift not in get_args(OnDrift):
            raise NshenvError(f'on_drift is {on_drift!r}; it must be "warn", "error" or "ignore"')
        if os.path.basename(filename) != filename or not filename.endswith(".json"):
            raise NshenvError(f"filename is {filename!r}; it must be a plain name that ends with .json")
        require_record_class(record_class)
        require_known_options(record_class, capture)
        table = table_of_class(record_class)
        rule = Rule.parse(table, ignore=ignore, include=include)
        require_lockable(table, rule.include)
        with documents.reading_by(deadline_in(capture.get("timeout", DEFAULT_TIMEOUT))):
            expectation = None if lock is None else Expectation.open(lock, model=record_class)
        paths = as_paths(outputs)
        return cls(
            expectation, on_drift, rule, filename, limits, paths, record_class, capture, is_command_line
        )

    @classmethod
    def of_keywords(
        cls, given: Mapping[str, Any], filename: str, record_class: RecordClass, outputs: Paths = ()
    ) -> "Options":
        """As `parse`, for the keywords of `record_run`."""
        capture = dict(given)
        own = {name: capture.pop(name) for name in ("lock", "on_drift", "ignore", "include") if name in given}
        file_size = capture.pop("max_file_size", Limits().untracked_file)
        limits = Limits(file_size, capture.pop("max_patch_size", Limits().patch))
        own["limits"] = limits if capture.pop("patch", True) else None
        return cls.parse(capture, filename=filename, record_class=record_class, outputs=outputs, **own)

    @property
    def can_refuse(self) -> bool:
        """Whether anything can stop an attempt."""
        return self.lock is not None or self.on_drift == "error"

    @property
    def timeout(self) -> float:
        return float(self.capture.get("timeout", DEFAULT_TIMEOUT))

    def spell(self, name: str, value: str) -> str:
        """Return an option as this user would write it."""
        if self.is_command_line:
            return f"--{name.replace('_', '-')} {value}"
        return f'{name}="{value}"'

    def unchecked_lock(self) -> NshenvError | None:
        """Return the error for an attempt that could not be judged. A lock that was not checked has not passed."""
        if self.lock is None:
            return None
        return NshenvError(f"{self.lock.name} could not be checked; see the warning above")
