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

_FAILURES = {4: "mlflow's status is FAILED", 5: "mlflow's status is KILLED"}


def is_run(folder: Path) -> bool:
    """Return whether a folder is a run's. Experiments and models have a `meta.yaml` too."""
    meta = folder / "meta.yaml"
    return meta.is_file() and bool(re.search(rb"(?m)^run_(id|uuid): ", read_start(meta) or b""))


def _as_logged(text: str) -> Any:
    """Return a parameter's value. mlflow keeps `str(value)`, which for no number is `1.10`."""
    try:
        value = ast.literal_eval(text)
        return value if str(value) == text else text
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


def _moment(milliseconds: int | None) -> datetime | None:
    return datetime.fromtimestamp(milliseconds / 1000, timezone.utc) if milliseconds else None


def _model_folders(folder: Path) -> list[Path]:
    """Return the folders of the models that a run logged: beside the runs in mlflow 3, and within it before."""
    beside = (
        folder.absolute().parent / "models" / output.name / "artifacts" for output in folder.glob("outputs/*")
    )
    within = (file.parent for file in folder.glob("artifacts/*/MLmodel"))
    return sorted(path for path in (*beside, *within) if (path / "requirements.txt").is_file())


def _metrics(folder: Path) -> Fields:
    """Return the value of each metric at its last step. Each line of a metric's file has a time, a value and a step."""
    metrics = {}
    for file in filter(Path.is_file, sorted(folder.rglob("*"))):
        rows = [line.split() for line in (read_text(file, documents.MAX_SIZE) or "").splitlines()]
        by_step = {int(row[2]) if row[2:] else 0: float(row[1]) for row in rows if row[1:]}
        if by_step:
            metrics[file.relative_to(folder).as_posix()] = by_step[max(by_step)]
    return metrics


def convert_run(folder: Path) -> Fields:
    """Return the fields of a record."""
    meta, models = documents.read(folder / "meta.yaml"), _model_folders(folder)

    def tag(name: str) -> str | None:
        return read_text(folder / "tags" / f"mlflow.{name}") or None

    found = packages_in("\n".join(read_text(model / "requirements.txt") or "" for model in models))
    found.is_partial = True  # A few, which mlflow inferred from loading the model.
    found.leave_open(["mlflow"])  # It is listed also where mlflow-skinny was installed.
    settings = [documents.read(file) for model in models for file in model.glob("python_env.yaml")]
    files = (file for file in sorted(folder.glob("params/**/*")) if file.is_file())
    logged = {
        file.relative_to(folder / "params").as_posix(): _as_logged(read_text(file) or "") for file in files
    }
    started = _moment(meta.get("start_time"))
    fields = {
        "captured_at": started,
        "python_version": str(settings[0]["python"]) if settings else None,
        "git": checkout(tag("source.git.commit"), tag("source.git.repoURL"), branch=tag("source.git.branch")),
        "linux": {"user": tag("user")},
        "python_packages": found.packages or None,
        "params": parameters(logged),
        "run": outcome(
            "mlflow",
            started,
            _moment(meta.get("end_time")),
            _FAILURES.get(meta.get("status")),
            _metrics(folder / "metrics"),
        ),
    }
    # mlflow drops a version's local part, such as `+cu121`.
    return with_gaps_named(fields, unusable=[*found.unusable(), VERSION_SUFFIXES] if found.packages else [])
