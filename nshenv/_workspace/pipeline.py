"""The runs that led to a file, as steps that can be packed and run again."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._code.archive import is_plain_path
from .._probes.inputs import split_files_of_suffix
from .._storage.run import Run
from .._storage.writers import Evidence, Origin, Writer, Writers, open_run
from .._system.errors import NshenvError

_MOST_STEPS = 100
_DAMAGED = "refusing the pack: its list of steps is damaged"


class Handover(NamedTuple):
    """An output of an earlier step that is a later one's input, or lies in it."""

    step: int
    output: str
    within: str
    """Its path in the input; empty if it is the whole."""


class Step(NamedTuple):
    run: Run
    provided: dict[str, list[Handover]]
    """The inputs that earlier steps make, by name."""


def member_of_step(index: int) -> str:
    """Return where a pack holds the pack of an earlier step."""
    return f"steps/{index + 1}.zip"


def _can_be_run_again(origin: Origin, writers: Writers) -> bool:
    is_known = origin.evidence in (Evidence.CONTENT, Evidence.SAMPLES)
    return is_known and writers.run_of(origin.writer).facts.value("run", "exit_code") == 0


def _traced(run: Run) -> list[Step]:
    writers = Writers()
    steps: list[Step] = []
    indexes: dict[Writer, int] = {}

    def add(writer: Writer, own: Run, depth: int) -> int:
        provided = {}
        for name, fields in (own.document.get("inputs") or {}).items():
            origins = writers.of_input(writer, name, fields) if depth < _MOST_STEPS else []
            if not origins or not all(_can_be_run_again(origin, writers) for origin in origins):
                continue  # It is taken as data.
            folder = split_files_of_suffix(writer.path_of(name))[0] + "/"
            handovers = []
            for origin in origins:
                if origin.writer not in indexes:
                    indexes[origin.writer] = add(origin.writer, writers.run_of(origin.writer), depth + 1)
                for output in origin.names:
                    path = origin.writer.path_of(output)
                    within = path.removeprefix(folder) if path.startswith(folder) else ""
                    handovers.append(Handover(indexes[origin.writer], output, within))
            provided[name] = handovers
        steps.append(Step(own, provided))
        return len(steps) - 1

    last = writers.writer_of(run)
    if last is None:
        return [Step(run, {})]
    add(last, run, 0)
    return steps


def _from_manifest(listed: Any, index: int) -> dict[str, list[Handover]]:
    try:
        provided = {str(name): [Handover(*item) for item in items] for name, items in listed.items()}
        for step, output, within in (item for items in provided.values() for item in items):
            if not (0 <= step < index and isinstance(output, str) and (not within or is_plain_path(within))):
                raise NshenvError(_DAMAGED)
    except (AttributeError, TypeError):
        raise NshenvError(_DAMAGED) from None
    return provided


def _unpacked(run: Run, listed: Sequence[Any], scratch: Path) -> list[Step]:
    assert run.pack is not None
    if not isinstance(listed, list) or len(listed) > _MOST_STEPS**2:
        raise NshenvError(_DAMAGED)
    runs = []
    for index in range(len(listed) - 1):
        file = scratch / os.path.basename(member_of_step(index))
        run.pack.extract_one(member_of_step(index), file)
        runs.append(Run.open(file))
        runs[-1].name = f"step {index + 1} of {run.name}"
    return [Step(own, _from_manifest(listed[index], index)) for index, own in enumerate([*runs, run])]


def steps_to(source: Any, scratch: Path) -> list[Step]:
    """Return the one step that a run is, or all that led to an output. `scratch` takes a pack's inner packs."""
    run = open_run(source)
    if run.pack and run.pack.facts.get("steps"):
        return _unpacked(run, run.pack.facts["steps"], scratch)
    if run.output is None and run.file and not run.pack and run.file.suffix != ".json" and run.file.is_file():
        # A checkpoint holds the record of its run's start. The run's own knows what it read.
        writers = Writers()
        origin = writers.of_file(os.path.abspath(run.file))
        if origin and origin.evidence is not Evidence.EDITED:
            return _traced(writers.run_of(origin.writer))
    return _traced(run) if run.output else [Step(run, {})]
