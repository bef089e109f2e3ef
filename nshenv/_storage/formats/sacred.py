"""A run that sacred's file observer wrote: `run.json`, with `config.json` beside it."""

from pathlib import Path

from ..._secrets.redaction import redact
from ..._system.files import read_start
from .. import documents
from .conversion import (
    Fields,
    checkout,
    host_gpus,
    in_utc,
    outcome,
    parameters,
    parse_platform,
    with_gaps_named,
)
from .requirements import packages_in

NAME = "sacred run"
FILES = ("run.json",)

_NOT_FAILED = ("COMPLETED", "RUNNING", "QUEUED")


def is_run(folder: Path) -> bool:
    """Return whether a folder is a run's."""
    if not (folder / "run.json").is_file():
        return False
    start = read_start(folder / "run.json") or b""
    if not start:  # The job was killed, or the disk was full, while sacred wrote it anew.
        return (folder / "cout.txt").is_file()
    return b'"experiment"' in start and b'"mainfile"' in start


def recognises(document: Fields) -> bool:
    """Return whether a document is a `run.json`."""
    return isinstance(document.get("host"), dict) and "mainfile" in (document.get("experiment") or ())


def _failure(document: Fields) -> str | None:
    status, trace = document.get("status"), "".join(document.get("fail_trace") or ()).strip()
    return (
        None if status in _NOT_FAILED else redact(trace.rpartition("\n")[2] or f"sacred's status is {status}")
    )


def convert(document: Fields, config: Fields | None = None, logged: Fields | None = None) -> Fields:
    """Return the fields of a record, from `run.json`, the run's config and its `metrics.json`."""
    experiment, host = document["experiment"], document["host"]
    # A package without a version is listed as `name==<unknown>`.
    found = packages_in("\n".join(item.removesuffix("==<unknown>") for item in experiment["dependencies"]))
    found.is_partial = True  # Only those that the experiment's own files import.
    # Such a one may be a module of the project, and no package at all.
    found.leave_open(name for name, item in found.packages.items() if not item.get("version"))
    smi = host.get("gpus") or {}
    hardware, unusable = host_gpus(
        [{"name": gpu["model"], "total_memory": gpu["total_memory"] << 20} for gpu in smi.get("gpus") or ()]
    )
    # There is one entry for each source file, and nothing tells which is the main file's.
    repositories = {item["commit"]: item for item in experiment.get("repositories") or ()}
    repository = next(iter(repositories.values())) if len(repositories) == 1 else {}
    started = in_utc(document.get("start_time"))
    result = document.get("result")
    metrics = dict(result) if isinstance(result, dict) else {"result": result}
    metrics |= {name: series["values"] for name, series in (logged or {}).items()}
    fields = {
        "captured_at": started,
        "python_version": host["python_version"],
        "git": checkout(repository.get("commit"), repository.get("url"), is_dirty=repository.get("dirty")),
        "linux": parse_platform(host["os"][1]) | {"hostname": host.get("hostname")},
        "hardware": hardware
        | {"cpu_model": host.get("cpu"), "cuda": {"driver_version": smi.get("driver_version")}},
        "python_packages": found.packages,
        "params": parameters(config),
        "run": outcome("sacred", started, in_utc(document.get("stop_time")), _failure(document), metrics),
    }
    return with_gaps_named(fields, unusable=[*unusable, *found.unusable()])


def convert_run(folder: Path) -> Fields:
    """Return the fields of a record, with the run's config as its parameters."""
    others = (folder / "config.json", folder / "metrics.json")
    config, logged = (documents.read(file) if file.is_file() else None for file in others)
    return convert(documents.read(folder / "run.json"), config, logged)
