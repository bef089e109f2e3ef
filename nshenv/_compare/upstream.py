"""Following an input that differs between two runs back to the runs that wrote it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .._model.markers import Kind
from .._probes.inputs import suffix_of
from .._storage.run import Run
from .._storage.writers import Evidence, Writers
from .change import Change
from .compare import compare
from .report import Diff, Upstream, significant_causes
from .rule import Rule

_MOST_STEPS = 50


def _differing_inputs(runs: Sequence[Run]) -> Iterator[tuple[str, str]]:
    """Yield the two names of each input that differs. One that only one run has pairs with its like in the other."""
    first, second = (run.document.get("inputs") or {} for run in runs)
    pairs = [(name, name) for name in first if name in second]
    alone = [[name for name in own if name not in other] for own, other in ((first, second), (second, first))]
    for role_of in (os.path.basename, suffix_of):
        for name in list(alone[0]):
            alike = [[other for other in names if role_of(other) == role_of(name)] for names in alone]
            if len(alike[0]) == len(alike[1]) == 1:
                pairs.append((name, alike[1][0]))
                alone[0].remove(name)
                alone[1].remove(alike[1][0])
    for one, other in pairs:
        if any(first[one].get(key) != second[other].get(key) for key in ("sha256", "sample_sha256")):
            yield one, other


def _is_about(change: Change, names: tuple[str, str]) -> bool:
    """Return whether a change is that of an input, or of an argument that names it or its folder."""
    if change.path.startswith(tuple(f"inputs.{name}." for name in names)):
        return True
    values = [os.path.normpath(value) if isinstance(value, str) else "?" for value in change.values]
    return all(f"/{value}/" in f"/{name}/" for value, name in zip(values, names, strict=True))


def with_upstream(diff: Diff, runs: Sequence[Run], rule: Rule) -> Diff:
    """Return the diff of two runs with the causes that lie in the runs before them, the first cause first."""
    if not any(change.kind is Kind.INPUTS for change in diff.significant):
        return diff
    writers = Writers()
    found: list[Upstream] = []
    seen: set[tuple[str, ...]] = set()
    waiting = [(diff, runs, 0, "")]
    while waiting and len(seen) < _MOST_STEPS:
        own, pair, steps_up, output = waiting.pop(0)
        left = [change for change in significant_causes(own) if change.kind is not Kind.RESULTS]
        readers = list(map(writers.writer_of, pair))
        for names in _differing_inputs(pair) if all(readers) else ():
            origins = []
            for reader, run, name in zip(filter(None, readers), pair, names, strict=True):
                origins += writers.of_input(reader, name, run.document["inputs"][name])[:1]
            files = tuple(origin.writer.file for origin in origins if origin.evidence is not Evidence.EDITED)
            if len(set(files)) < 2:
                continue
            left = [change for change in left if not _is_about(change, names)]
            if files not in seen:
                seen.add(files)
                earlier = [writers.run_of(origin.writer) for origin in origins]
                compared = compare([run.facts for run in earlier], rule, [run.name for run in earlier])
                waiting.append((compared, earlier, steps_up + 1, names[0]))
        # If nothing that was recorded differs, the trail ends here all the same.
        if steps_up and (left or own.suspects):
            found.append(Upstream(steps_up, output, replace(own, changes=left)))
    return replace(diff, upstream=sorted(found, key=lambda item: -item.steps_up))
