"""The graph of runs and files, laid out in rows from the first inputs down to the last outputs."""

import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._storage.run import Run
from .._storage.writers import Writer, Writers
from .._system.text import listing

NODE_WIDTH = 150
NODE_HEIGHT = 42
_COLUMN = NODE_WIDTH + 12
_ROW = NODE_HEIGHT + 28
_LONGEST_LABEL = 19
_MOST_RUN_NODES = 30
_MOST_FILES = 3
"""Of a run's inputs that no run wrote, and of its outputs that none read, more than these share a node."""


@dataclass(eq=False)
class Node:
    """A file, several files, a run, or the runs of one program that read the same."""

    name: str
    detail: str
    is_run: bool = False
    sources: list["Node"] = field(default_factory=list)
    row: int = 0
    x: float = 0

    @property
    def y(self) -> int:
        return self.row * _ROW + 1

    @property
    def label(self) -> str:
        return self.name if len(self.name) <= _LONGEST_LABEL else f"…{self.name[1 - _LONGEST_LABEL :]}"

    @property
    def short_detail(self) -> str:
        most = _LONGEST_LABEL + 3
        return self.detail if len(self.detail) <= most else f"{self.detail[: most - 1]}…"


class Graph(NamedTuple):
    nodes: list[Node]
    width: int
    height: int
    left_out: int
    """The number of runs for which there was no room."""


def _program_of(run: Run) -> str:
    return str(
        run.facts.value("run", "arguments", "program") or (run.facts.value("run", "command") or ["?"])[0]
    )


def _digest_text(fields: dict[str, Any]) -> str:
    return str(fields.get("revision") or fields.get("sha256") or fields.get("sample_sha256") or "")[:12]


class _Builder:
    """Links each run to those that wrote what it read, as `why` does."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._writers = Writers()
        self._runs: dict[Writer, Run] = {}
        for run in runs:
            if writer := self._writers.writer_of(run):
                self._runs[writer] = run
        self._inputs: dict[Writer, dict[tuple[str, str], list[Writer]]] = {}
        """Each input by its name and digest, with the runs that wrote it."""
        self._read_later: defaultdict[Writer, set[str]] = defaultdict(set)
        waiting = list(self._runs)
        while waiting:
            waiting += self._add_inputs(waiting.pop())
        self.nodes: list[Node] = []
        self._files: dict[object, Node] = {}
        self._node_of: dict[Writer, Node] = {}

    def _add_inputs(self, reader: Writer) -> list[Writer]:
        """Note what a run read, and return the runs behind that which were not known yet."""
        new = []
        self._inputs[reader] = {}
        for name, fields in (self._runs[reader].document.get("inputs") or {}).items():
            origins = self._writers.of_input(reader, name, fields)
            self._inputs[reader][name, _digest_text(fields)] = [origin.writer for origin in origins]
            for origin in origins:
                self._read_later[origin.writer].update(origin.names)
                if origin.writer not in self._runs:
                    self._runs[origin.writer] = self._writers.run_of(origin.writer)
                    new.append(origin.writer)
        return new

    def groups(self) -> list[list[Writer]]:
        """Return the runs in order of time. Those of a sweep are together, unless a later run read their outputs."""
        groups: dict[object, list[Writer]] = {}
        for writer in sorted(self._runs, key=lambda writer: writer.started):
            alike = (_program_of(self._runs[writer]), *self._inputs[writer])
            groups.setdefault(writer if writer in self._read_later else alike, []).append(writer)
        return list(groups.values())

    def _file(self, name: str, detail: str, sources: Iterable[Node] = ()) -> Node:
        sources = list(sources)
        key = (name, detail, *sources)
        if key not in self._files:
            self._files[key] = Node(name, detail, sources=sources)
            self.nodes.append(self._files[key])
        return self._files[key]

    def _some_files(self, details: dict[str, str], sources: Sequence[Node] = ()) -> list[Node]:
        names = list(details)
        shown = names if len(names) <= _MOST_FILES else names[: _MOST_FILES - 1]
        nodes = [self._file(name, details[name], sources) for name in shown]
        if rest := names[len(shown) :]:
            nodes.append(self._file(f"{len(rest)} more files", listing(rest), sources))
        return nodes

    def add(self, group: list[Writer]) -> None:
        first = self._runs[group[0]]
        inputs = self._inputs[group[0]]
        sources = self._some_files({name: digest for (name, digest), by in inputs.items() if not by})
        for (name, digest), writers in inputs.items():
            if writers:
                known = dict.fromkeys(self._node_of[writer] for writer in writers if writer in self._node_of)
                sources.append(self._file(name, digest, known))
        name = first.folder or first.name
        node = Node(name if len(group) == 1 else f"{len(group):,} runs", _program_of(first), True, sources)
        self.nodes.append(node)
        self._node_of |= dict.fromkeys(group, node)

        outputs = [self._runs[writer].facts.values_under("run", "outputs") for writer in group]
        if len(group) == 1:
            read_later = self._read_later.get(group[0], ())
            details = {
                path[2]: digest[:12] for path, digest in outputs[0].items() if path[2] not in read_later
            }
        else:
            counts = Counter(os.path.basename(path[2]) for table in outputs for path in table)
            details = {name: f"{count:,} file{'s' * (count > 1)}" for name, count in counts.most_common()}
        self._some_files(details, [node])


def _lay_out(nodes: list[Node]) -> tuple[int, int]:
    """Give each node its place, and return the width and the height. A node's sources come before it."""
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        node.row = max((source.row + 1 for source in node.sources), default=0)
        for source in node.sources:
            readers[source].append(node)
    for node in nodes:
        if not node.sources and node in readers:
            node.row = min(reader.row for reader in readers[node]) - 1
    rows: defaultdict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        rows[node.row].append(node)
    width = max(map(len, rows.values())) * _COLUMN
    for _, row in sorted(rows.items()):
        # Each lies about below its sources, so that few lines cross.
        row.sort(key=lambda node: statistics.fmean([source.x for source in node.sources] or [width]))
        for index, node in enumerate(row):
            node.x = width / 2 + (index - (len(row) - 1) / 2) * _COLUMN
    return width, max(rows) * _ROW + NODE_HEIGHT + 2


def graph_of(runs: Sequence[Run]) -> Graph | None:
    """Return the graph of some runs, and of the earlier ones that wrote what they read; None if none was watched."""
    builder = _Builder(runs)
    groups = builder.groups()
    for group in groups[:_MOST_RUN_NODES]:
        builder.add(group)
    if not builder.nodes:
        return None
    return Graph(builder.nodes, *_lay_out(builder.nodes), sum(map(len, groups[_MOST_RUN_NODES:])))
