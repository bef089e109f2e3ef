"""A run in MLflow's file store, which has a file for each tag and each parameter."""

import ast
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..._model.document import VERSION_SUFFIXES
from ..._system.files import read_start, read_text
from .. import documents
from .conversion import Fields, checkout, outcome, parameters, with_gaps_named
from .requirements import packages_in

NAME = "mlflow run"
FILES = ("meta.yaml",)

_FAILURES: dict[object, str] = {4: "FAILED", 5: "KILLED"}
"""The file store has a status by its number, and a database by its name."""


def is_run(folder: Path) -> bool:
    """Return whether a folder is a run's. Experiments and models have a `meta.yaml` too."""
    meta = folder / "meta.yaml"
    if not meta.is_file():
        return False
    start = read_start(meta)
    if not start:  # The job was killed, or the disk was full, while mlflow wrote it anew.
        return (folder / "tags" / "mlflow.runName").is_file()
    return bool(re.search(rb"(?m)^run_(id|uuid): ", start))


def _as_logged(text: str) -> Any:
    """Return a parameter's value. mlflow keeps `str(value)`, which for no number is `1.10`."""
    try:
        value = ast.literal_eval(text)
        return value if str(value) == text else text
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


def _moment(milliseconds: int | None) -> datetime | None:
    return datetime.fromtimestamp(milliseconds / 1000, timezone.utc) if milliseconds else None


def models_within(artifacts: Path) -> list[Path]:
    """Return the folders of the models among a run's artifacts, where they lay before mlflow 3."""
    return [file.parent for file in artifacts.glob("*/MLmodel")]


def _texts_in(folder: Path, pattern: str) -> dict[str, str]:
    files = filter(Path.is_file, sorted(folder.glob(pattern)))
    return {file.relative_to(folder).as_posix(): read_text(file) or "" for file in files}


def _metrics(folder: Path) -> Fields:
    """Return the value of each metric at its last step. Each line of a metric's file has a time, a value and a step."""
    metrics = {}
    for file in filter(Path.is_file, sorted(folder.rglob("*"))):
        rows = [line.split() for line in (read_text(file, documents.MAX_SIZE) or "").splitlines()]
        by_step = {int(row[2]) if row[2:] else 0: float(row[1]) for row in rows if row[1:]}
        if by_step:
            metrics[file.relative_to(folder).as_posix()] = by_step[max(by_step)]
    return metrics


def fields_of(
    meta: Fields, tags: dict[str, str], params: dict[str, str], metrics: Fields, models: list[Path]
) -> Fields:
    """Return the fields of a record, from what either store has of a run, and the folders of its models."""
    models = sorted(model for model in models if (model / "requirements.txt").is_file())

    def tag(name: str) -> str | None:
        return tags.get(f"mlflow.{name}") or None

    found = packages_in("\n".join(read_text(model / "requirements.txt") or "" for model in models))
    found.is_partial = True  # A few, which mlflow inferred from loading the model.
    found.leave_open(["mlflow"])  # It is listed also where mlflow-skinny was installed.
    settings = [documents.read(file) for model in models for file in model.glob("python_env.yaml")]
    started = _moment(meta.get("start_time"))
    status = _FAILURES.get(meta.get("status"), meta.get("status"))
    failure = f"mlflow's status is {status}" if status in _FAILURES.values() else None
    fields = {
        "captured_at": started,
        "python_version": str(settings[0]["python"]) if settings else None,
        "git": checkout(tag("source.git.commit"), tag("source.git.repoURL"), branch=tag("source.git.branch")),
        "linux": {"user": tag("user")},
        "python_packages": found.packages or None,
        "params": parameters({name: _as_logged(text) for name, text in params.items()}),
        "run": outcome("mlflow", started, _moment(meta.get("end_time")), failure, metrics),
    }
    # mlflow drops a version's local part, such as `+cu121`.
    return with_gaps_named(fields, unusable=[*found.unusable(), VERSION_SUFFIXES] if found.packages else [])


def convert_run(folder: Path) -> Fields:
    """Return the fields of a record."""
    experiment = folder.absolute().parent
    beside = (experiment / "models" / output.name / "artifacts" for output in folder.glob("outputs/*"))
    return fields_of(
        documents.read(folder / "meta.yaml"),
        _texts_in(folder / "tags", "mlflow.*"),
        _texts_in(folder / "params", "**/*"),
        _metrics(folder / "metrics"),
        [*beside, *models_within(folder / "artifacts")],
    )
