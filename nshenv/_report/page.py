"""Gathering what the report shows of some runs, and filling its template."""

import math
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from .._compare import columns, report
from .._compare.alignment import marks_of
from .._compare.causes import COMMIT
from .._compare.compare import compare
from .._compare.divergence import distances_by_step
from .._compare.listing import Opened, Row, open_all, order_of, table_of
from .._compare.rule import Rule
from .._lineage.why import why
from .._model.document import value_at
from .._model.markers import Kind
from .._model.types import parse_moment
from .._storage.finding import RunFiles
from .._storage.run import Run
from .._storage.writers import open_run
from .._system.errors import NshenvError, Progress
from .._system.text import as_text, listing, printable
from . import graph, plot

MARKER = b'<!doctype html>\n<html lang="en" data-nshenv="report">'
"""How a report begins."""

_MOST_COLUMNS = 40
_LEADING_METRICS = 2
_MOST_CHANGES = 100
_MAX_COMMAND = 1000
_MAX_VALUE = 80
_WHAT_COUNTS = Rule(ignore=(Kind.CONTEXT.value,))
"""Context names hosts, users and jobs, which a page that is sent around is better without."""


class Cell(NamedTuple):
    text: str
    whole: str
    """The value in full, if the text is not."""
    rank: int | None
    """Its place when the column is sorted; None if it has no value."""


class Column(NamedTuple):
    path: str
    header: str
    is_number: bool
    cells: list[Cell]


class Item(NamedTuple):
    """One run, beside the baseline."""

    row: Row
    run: Run | None
    """None if its record is damaged."""
    diff: report.Diff | None
    """None for that one, and for the baseline."""

    @property
    def summary(self) -> str:
        if self.diff is None:
            return "baseline" if self.run else "not compared"
        count = len(report.significant_causes(self.diff))
        verdicts = {
            "same": "same",
            "unknown": "cannot tell",
            "different": f"{count} difference{'s' * (count != 1)}",
        }
        return verdicts[self.diff.verdict]

    @property
    def facts(self) -> dict[str, str]:
        """What the run was, by name."""
        if self.run is None:
            return {"Error": self.row["error"]}
        value = self.run.facts.value
        subject = (value("git", "commit_message") or "").partition("\n")[0]
        commit = f"{(value(*COMMIT) or '')[:12]} {subject}"
        gpus = Counter(gpu.get("name") for gpu in value_at(self.run.document, "hardware", "gpus") or ())
        texts = {
            "Command": shlex.join(value("run", "command") or value("argv") or ())[:_MAX_COMMAND],
            "Commit": commit.strip() + ", with uncommitted edits" * bool(value("git", "changes_sha256")),
            "GPUs": ", ".join(f"{count} x {name}" for name, count in gpus.items()),
            "Error": value("run", "error"),
        }
        return {name: text for name, text in texts.items() if text}


def _opened(paths: Sequence[Path], on_progress: Progress) -> list[Opened]:
    """Return the runs beneath some paths. A file that a run wrote stands for the runs that led to it."""
    opened: dict[str, Opened] = {}
    for files, run in open_all(paths, on_progress):
        steps = _steps_to(files.name) if isinstance(run, NshenvError) and Path(files.name) in paths else []
        for item in steps or [(files, run)]:
            opened.setdefault(os.path.abspath(item[0].attempts[-1]), item)
    return list(opened.values())


def _steps_to(file: str) -> list[Opened]:
    try:
        steps = why(file).steps
    except NshenvError:
        return []  # So it is a damaged record.
    return [(RunFiles(step.run.name, (str(step.run.file),)), step.run) for step in steps]


def _is_same_file(run: Run, other: Run) -> bool:
    return bool(run.file and other.file and run.file.resolve() == other.file.resolve())


def _start_of(run: Run) -> float:
    moment = run.facts.value("run", "started_at") or run.facts.value("captured_at")
    return parse_moment(moment).timestamp() if moment else math.inf


def _column(path: str, header: str, rows: list[Row]) -> Column:
    orders = [order_of(path, row[path]) for row in rows]
    known = sorted((order, index) for index, order in enumerate(orders) if order)
    ranks = {index: rank for rank, (_, index) in enumerate(known)}
    cells = []
    for index, row in enumerate(rows):
        text = columns.shown(path, row[path])
        whole = as_text(row[path]) if index in ranks else text
        cells.append(Cell(text, "" if whole == text else whole, ranks.get(index)))
    is_number = bool(known) and path not in ("run", "commit") and all(order[0] == 0 for order, _ in known)
    return Column(path, header, is_number, cells)


def _in_order(names: list[str]) -> list[str]:
    """Return the columns with the first metrics straight after the run and its status, as a phone shows few."""
    first = [name for name in names if name.startswith("run.metrics.")][:_LEADING_METRICS]
    return list(dict.fromkeys([*names[:2], *first, *names]))


def _without_common_folder(rows: list[Row]) -> list[Row]:
    first = rows[0]["run"]
    for above in Path(first).parents if rows[1:] else ():
        if all(row["run"].startswith(f"{above}/") for row in rows):
            return [row | {"run": row["run"].removeprefix(f"{above}/")} for row in rows]
    return rows


def _curves(items: Sequence[Item], baseline: Run) -> list[plot.Curve]:
    curves = []
    for index, item in enumerate(items):
        if item.run and item.diff:
            distances = distances_by_step(marks_of(baseline.facts), marks_of(item.run.facts))
            is_rounding = bool(item.diff.divergence and item.diff.divergence.is_rounding)
            if distances:
                curves.append(plot.Curve(index, item.row["run"], is_rounding, distances))
    return curves


def _rendered(**values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Control and direction codes are spelled out, as on a terminal.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("page.html").render(values)


def report_of(paths: Sequence[Path], baseline_path: Path | None, on_progress: Progress) -> bytes:
    """Return the report of the runs beneath some paths. The baseline is by default the oldest."""
    opened = _opened(paths, on_progress)
    if not opened:
        raise NshenvError(f"no run was found in {', '.join(map(str, paths))}")
    baseline = open_run(baseline_path) if baseline_path else None
    if baseline:
        among = [run for _, run in opened if isinstance(run, Run) and _is_same_file(run, baseline)]
        if among:
            baseline = among[0]
        else:
            opened.insert(0, (RunFiles(str(baseline_path), (str(baseline.file),)), baseline))
    rows = _without_common_folder(table_of(opened))
    runs = [run if isinstance(run, Run) else None for _, run in opened]
    sound = {row["run"]: run for row, run in zip(rows, runs, strict=True) if run}
    for name in sound:
        sound[name].folder = name
    baseline = baseline or min(sound.values(), key=_start_of, default=None)

    items: list[Item] = []
    for row, run in zip(rows, runs, strict=True):
        on_progress(f"Comparing run {len(items) + 1}")
        diff = None
        if run and baseline and run is not baseline:
            diff = compare([baseline.facts, run.facts], _WHAT_COUNTS, [str(baseline.folder), row["run"]])
        items.append(Item(row, run, diff))
    headers = columns.headers_of(rows)
    chosen = _in_order(columns.by_interest(rows, ()))
    curves = _curves(items, baseline) if baseline else []
    page = _rendered(
        title=listing(map(str, paths), 3) if list(paths) != [Path()] else Path.cwd().name,
        made=datetime.now(timezone.utc),
        items=items,
        statuses=Counter(row["status"] for row in rows),
        baseline=baseline,
        columns=[_column(path, headers[path], rows) for path in chosen[:_MOST_COLUMNS]],
        more_columns=len(chosen[_MOST_COLUMNS:]),
        plot=plot.plot_of(curves) if curves else None,
        is_named=len(curves) <= plot.MOST_NAMED_CURVES,
        graph=graph.graph_of(list(sound.values())),
        node_size=(graph.NODE_WIDTH, graph.NODE_HEIGHT),
        headline=report.headline,
        footnotes=report.footnotes,
        changes=lambda diff: report.rows(diff, _MAX_VALUE),
        most_changes=_MOST_CHANGES,
    )
    return page.encode(errors="backslashreplace")
