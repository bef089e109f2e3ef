"""Capturing a whole record."""

import math
import os
from collections.abc import Callable
from typing import TypeVar

from typing_extensions import Unpack

from .._model import capture
from .._model.capture import Capture, Results
from .._model.document import Document, edited
from .._model.fields import FieldTable
from .._model.reading import read_section
from .._probes.request import CaptureOptions, Request
from .._probes.torch import noting_callers_threads
from .._system.text import as_list
from .._system.time_limit import DEFAULT_TIMEOUT, deadline_in, within
from .table import FIELDS

_Result = TypeVar("_Result")


def with_bookkeeping(document: Document) -> Document:
    """Return a record with what the capture under way could not read, and what cannot be true in it."""
    state = capture.current()
    document = {**document, "problems": list(state.problems), "not_recorded": state.not_recorded}
    return edited(document, {}, problems=FIELDS.implausible(document))


def capture_with(
    options: CaptureOptions,
    table: FieldTable,
    finish: Callable[[Document], _Result],
    read_ahead: Results | None = None,
) -> _Result:
    """Read our own fields, and return what `finish` makes of them while the capture is still under way."""
    request = Request(options)
    python = options.get("python")
    state = Capture(
        deadline_in(options.get("timeout", DEFAULT_TIMEOUT)),
        options.get("strict", False),
        set(as_list(options.get("skip"))),
        os.fspath(python) if python else None,
        results=dict(read_ahead or {}),
    )

    def read() -> _Result:
        request.prepare(table)
        # Git is already running, so it is read after the other fields, which it works beside.
        in_order = dict(sorted(FIELDS.top.items(), key=lambda item: item[0] == "git"))
        values = read_section(in_order, request) | {"schema_version": FIELDS.format}
        return finish({name: values[name] for name in FIELDS.top})

    with capture.begin(state), noting_callers_threads():
        # Each reader has its own time limit. This thread keeps the job's signals out of the validators too.
        return within(math.inf, read)


def capture_document(read_ahead: Results | None = None, /, **options: Unpack[CaptureOptions]) -> Document:
    """Return what `EnvironmentConfig.from_current_environment` would, as plain data.

    `read_ahead` is what was read of the same capture before a command started.
    """
    return capture_with(options, FIELDS, with_bookkeeping, read_ahead)
