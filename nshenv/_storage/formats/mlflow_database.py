"""A run in MLflow's SQLite store. The runs share one file, so each goes by a path such as `mlflow.db/RUN_ID`."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..._probes.metadata import local_path
from ..._system.errors import NshenvError
from ..._system.files import read_start
from ..._system.text import listing
from ..documents import MalformedError, NoRecordError
from . import mlflow
from .conversion import Fields

NAME = mlflow.NAME
SUFFIXES = (".db", ".sqlite", ".sqlite3")
"""Those of the files that a search of a folder looks into."""

_SIGNATURE = b"SQLite format 3\0"
_TABLES = {"runs", "params", "tags", "latest_metrics"}

_Query = Callable[..., list[Any]]


def is_database(path: Path) -> bool:
    """Return whether a path is a file of SQLite's, whatever program wrote it."""
    with contextlib.suppress(OSError):
        return os.path.isfile(path) and read_start(path, len(_SIGNATURE)) == _SIGNATURE
    return False


def _tables(query: _Query) -> set[str]:
    return {name for (name,) in query("SELECT name FROM sqlite_master WHERE type = 'table'")}


@contextlib.contextmanager
def _opened(store: Path) -> Iterator[_Query]:
    """Give a function that returns the rows of a query. The store is only read, so a job may be writing to it."""
    try:
        import sqlite3
    except ImportError:
        raise NshenvError("it is an SQLite database, and this Python was built without sqlite3") from None
    try:
        with contextlib.closing(
            sqlite3.connect(f"{store.absolute().as_uri()}?mode=ro", uri=True)
        ) as database:

            def query(statement: str, *values: str) -> list[Any]:
                return database.execute(statement, values).fetchall()

            if not _tables(query) >= _TABLES:
                raise NoRecordError("it is an SQLite database, but not mlflow's")
            yield query
    except sqlite3.Error as error:
        raise MalformedError(f"the SQLite database cannot be read: {error}") from None


def run_ids(store: Path) -> list[str]:
    """Return the ids of a store's runs, other than deleted ones. Raise `NoRecordError` if it is not mlflow's."""
    with _opened(store) as query:
        return [str(run) for (run,) in query("SELECT run_uuid FROM runs WHERE lifecycle_stage != 'deleted'")]


def _run_named(query: _Query, name: str) -> str:
    """Return the id of the run with this id, else with this name or this start of an id."""
    if query("SELECT 1 FROM runs WHERE run_uuid = ?", name):
        return name
    rows = query("SELECT run_uuid FROM runs WHERE name = ? AND lifecycle_stage != 'deleted'", name)
    rows = rows or query("SELECT run_uuid FROM runs WHERE instr(run_uuid, ?) = 1", name)
    if not rows:
        raise NoRecordError("the store has no run with this id or name; `nshenv ls` lists its runs")
    if len(rows) > 1:
        ids = listing((str(run) for (run,) in rows), 3)
        raise NshenvError(f"it fits {len(rows)} runs; name one of {ids}")
    return str(rows[0][0])


def _artifacts_at(store: Path, location: str) -> Path | None:
    """Return a folder of artifacts, if it is here. It may have been moved together with the store."""
    spelled = location.replace("\\", "/").replace("mlflow-artifacts:", "mlartifacts")
    beside = re.search(r"(?:.*/|^)((mlruns|mlartifacts)/.*)", spelled)
    places = [store.parent / beside[1]] if beside else []
    places.append(local_path(location) or store.parent / location)
    return next(filter(os.path.isdir, places), None)


def _model_folders(store: Path, query: _Query, run: str, own_artifacts: str | None) -> list[Path]:
    folders = []
    if "logged_models" in _tables(query):  # Since mlflow 3.
        rows = query("SELECT artifact_location FROM logged_models WHERE source_run_id = ?", run)
        folders = [_artifacts_at(store, location) for (location,) in rows]
    within = _artifacts_at(store, own_artifacts) if own_artifacts else None
    return [*filter(None, folders), *(mlflow.models_within(within) if within else ())]


def _as_logged(value: float, is_nan: bool) -> float:
    """Return a metric. The store has the largest float in place of infinity."""
    if is_nan:
        return math.nan
    return value * math.inf if abs(value) == sys.float_info.max else value


def convert_run(path: Path) -> Fields:
    """Return the fields of a record."""
    store = path.parent
    with _opened(store) as query:
        run = _run_named(query, path.name)
        columns = "status, start_time, end_time, artifact_uri"
        status, start, end, artifacts = query(f"SELECT {columns} FROM runs WHERE run_uuid = ?", run)[0]
        metrics = query("SELECT key, value, is_nan FROM latest_metrics WHERE run_uuid = ? ORDER BY key", run)
        return mlflow.fields_of(
            {"status": status, "start_time": start, "end_time": end},
            dict(query("SELECT key, value FROM tags WHERE run_uuid = ?", run)),
            dict(query("SELECT key, value FROM params WHERE run_uuid = ?", run)),
            {name: _as_logged(value, is_nan) for name, value, is_nan in metrics},
            _model_folders(store, query, run, artifacts),
        )
