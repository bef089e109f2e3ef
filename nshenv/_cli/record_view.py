"""A record on one screen."""

import math
import re
import shlex
import signal
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from itertools import chain

from .._compare.columns import rounded
from .._compare.listing import outcome_of
from .._model.document import UNLISTED_PACKAGES, value_at
from .._model.paths import dotted
from .._model.types import parse_moment
from .._probes.interpreter import version_number
from .._storage.facts import Values
from .._storage.run import Run
from .._storage.values import is_incidental
from .._system.arguments import is_users_command
from .._system.text import as_text, listing, printable, size_text
from ..cluster._description import SCHEDULERS, describe_job
from .output import GAP, print_markdown, print_row, terminal_width

Line = tuple[str, str]
"""A name and its text."""

_MAX_COMMAND = 400
_MAX_PROBLEMS = 6
_MAX_CUSTOM_FIELDS = 6
_WARNINGS = ("Problem", "May not repeat")


def _joined(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _share(mine: object, total: object) -> str:
    return f"{mine} of {total}" if mine and total else str(mine or total or "")


def _filled(run: Run, section: str, *templates: str) -> str:
    """Return those of some templates for which a section has a value. Each names one field, as `CUDA {version}`."""
    values = value_at(run.document, *section.split(".")) or {}
    known = {name: value for name, value in values.items() if value not in (None, "")}
    return _joined(*(text.format_map(known) for text in templates if re.findall(r"{(\w+)", text)[0] in known))


def _code(run: Run) -> str:
    git = run.document.get("git") or {}
    if git.get("is_git_repo") is None:
        return ""
    if not git["is_git_repo"]:
        return "not in a git repository"
    place = "no commit" if run.facts.knows("git", "commit_hash") else "commit unknown"
    if git.get("commit_hash"):
        place = git["commit_hash"][:12]
    if git.get("branch"):
        place += f" on {git['branch']}"
    elif run.facts.knows("git", "branch"):
        place += ", detached"
    lists = {"changed": git.get("changed_files"), "untracked": git.get("untracked_files")}
    counts = ", ".join(f"{len(files)} {word}" for word, files in lists.items() if files)
    states = {True: f"dirty ({counts})" if counts else "dirty", False: "clean", None: "state unknown"}
    return _joined(place, states[git.get("is_dirty")], git.get("is_pushed") is False and "not pushed")


def _torch(run: Run) -> str:
    version = run.facts.value("torch", "version") or run.facts.value("python_packages", "torch", "version")
    if not version:
        return "not installed" if run.facts.knows("torch", "version") else ""
    libraries = ("CUDA {version}", "HIP {hip_version}", "cuDNN {cudnn_version}", "NCCL {nccl_version}")
    return _joined(version, _filled(run, "hardware.cuda", *libraries))


def _machine(run: Run) -> dict[str, str]:
    hardware = run.document.get("hardware") or {}
    gpus = hardware.get("gpus") or ()
    models = Counter(_joined(gpu.get("name"), size_text(gpu.get("total_memory"))) for gpu in gpus)
    listed = "; ".join(f"{count} x {model}" for model, count in models.items())
    is_unusable = listed and value_at(hardware, "cuda", "is_available") is False
    cpus = _share(hardware.get("cpu_count_available"), hardware.get("cpu_count_logical"))
    limit = hardware.get("ram_limit")
    total = hardware.get("ram_total")
    memory = _share(size_text(limit) if limit and limit < (total or math.inf) else "", size_text(total))
    free = size_text(hardware.get("ram_available"))
    return {
        "GPUs": _joined(
            listed or (hardware.get("gpu_count") == 0 and "none"),
            _filled(run, "hardware.cuda", "driver {driver_version}"),
            is_unusable and "but torch cannot use them",
        ),
        "CPUs": _joined(cpus, _filled(run, "hardware", "quota {cpu_quota:g}", "{cpu_model}")),
        "Memory": _joined(memory, free and f"{free} free on the host"),
    }


def _packages(run: Run) -> str:
    packages = run.document.get("python_packages") or {}
    editable = []
    for name, package in packages.items():
        if package.get("editable"):
            editable.append(f"{name} (edited)" if value_at(package, "git", "changes_sha256") else name)
    shadowed = listing((name for name, package in packages.items() if package.get("shadowed")), 3)
    is_partial = UNLISTED_PACKAGES in (run.document.get("not_recorded") or ())
    from_conda = value_at(run.document, "conda", "packages")
    return _joined(
        packages and f"{len(packages)} {'listed, which is not all' if is_partial else 'installed'}",
        editable and f"editable: {listing(editable, 3)}",
        shadowed and f"shadowed: {shadowed}",
        _filled(run, "conda", "conda environment {name}"),
        from_conda and f"{len(from_conda)} from conda",
    )


def _outcome(run: Run) -> str:
    outcome = outcome_of(run.document)
    code = outcome["exit_code"]
    if code is None:
        return "did not end before this was written: it was refused, ran on, or was killed with nshenv"
    names = {-number.value: number.name for number in signal.Signals}
    text = f"killed by {names[code]}" if code in names else f"exit {code}"
    if outcome["duration"] is not None:
        text += f" after {timedelta(seconds=round(outcome['duration']))}"
    peak = run.facts.value("run", "peak_memory")
    return text + (f", {size_text(peak)} at most" if peak else "")


def _obstacles(run: Run) -> Iterator[str]:
    """Yield what would keep the run from repeating."""
    inputs = run.document.get("inputs") or {}
    inexact = listing((name for name, fields in inputs.items() if not fields.get("is_exact")), 3)
    if inexact:
        yield f"these inputs are inexact: {inexact}"
    watched = run.document.get("run")
    if watched is None:
        return
    if watched.get("is_torch_seeded") is False:
        yield "torch was never seeded"
    yield from watched.get("unseeded") or ()
    variables = run.document.get("environment_variables")
    if variables is not None and variables.get("PYTHONHASHSEED", "random") == "random":
        yield "PYTHONHASHSEED was unset, so the order of sets varies"
    if run.facts.value("git", "is_pushed") is False:
        yield "the commit was not pushed"
    if watched.get("edited_files"):
        yield f"installed files were edited: {listing(watched['edited_files'], 3)}"
    if watched.get("exit_code") is not None:
        yield from (
            f"some of what the run used is unknown: {reason}" for reason in watched.get("unseen") or ()
        )


def _what_ran(run: Run) -> dict[str, str | None]:
    watched = run.document.get("run") or {}
    argv = run.document.get("argv")
    command = shlex.join(watched.get("command") or (argv if argv and is_users_command(argv) else ()))
    inputs = []
    for name, fields in (run.document.get("inputs") or {}).items():
        inputs.append(f"{name}@{fields['revision'][:12]}" if fields.get("revision") else name)
    metrics = []
    for name, value in (watched.get("metrics") or {}).items():
        if not is_incidental(name):
            metrics.append(f"{name}={rounded(value) if isinstance(value, float) else value}")
    params = run.document.get("params") or {}
    return {
        "Command": command if len(command) <= _MAX_COMMAND else f"{command[:_MAX_COMMAND]}...",
        "Outcome": _outcome(run) if watched.get("started_at") or watched.get("command") else None,
        "Error": watched.get("error"),
        "Params": listing((f"{key}={value}"[:60] for key, value in params.items()), 6),
        "Inputs": listing(inputs),
        "Sources": listing(watched.get("sources") or ()),
        "Outputs": listing(watched.get("outputs") or ()),
        "Metrics": listing(metrics, 6),
    }


def summary(run: Run) -> list[Line]:
    """Return the lines that describe a record on one screen."""
    record = run.document
    version = version_number(record.get("python_version") or "")
    python = _joined(version, record.get("python_implementation"), record.get("python_executable"))
    leading = {"Code": _code(run), "Python": python, "torch": _torch(run), **_machine(run)}
    jobs = [describe_job(name, record[name]) for name in SCHEDULERS if record.get(name) is not None]
    system = "{distribution}" if run.facts.value("linux", "distribution") else "{system}"
    host = _filled(run, "linux", "{hostname}", system, "{machine}", "{libc}")
    disk = size_text(run.facts.value("hardware", "disk_free"))
    texts = {
        **_what_ran(run),
        **{name: text or "unknown" for name, text in leading.items()},
        "Job": jobs and jobs[0],
        "Launcher": _filled(run, "launcher", "{name}", "rank {rank}", "world size {world_size}"),
        "Host": _joined(host, _filled(run, "linux.container", "in {kind}")),
        "Disk": _joined(disk and f"{disk} free", _filled(run, "hardware", "at {disk_path}")),
        "Packages": _packages(run),
        "Remote": _filled(run, "git", "{remote_url}"),
        "Snapshot": _filled(run, "snapshot", "{snapshot_dir}"),
        "Model": _filled(run, "model", "{full_name}"),
        "Seed": record.get("seed") is not None and str(record["seed"]),
        "Captured": record.get("captured_at")
        and f"{parse_moment(record['captured_at']):%Y-%m-%d %H:%M:%S %Z}",
    }
    lines = [(name, str(text)) for name, text in texts.items() if text]
    own = run.facts.table.custom.values()
    custom = {path: value for path, field, value in run.facts.known() if field in own}
    lines += _at_most(_MAX_CUSTOM_FIELDS, _as_lines(custom), "...")
    lines += (("May not repeat", text) for text in _obstacles(run))
    fields: dict[str | None, list[str]] = {}
    for problem in record.get("problems") or ():
        fields.setdefault(problem.get("message"), []).append(str(problem.get("field")))
    problems = [("Problem", f"{listing(names, 2)}: {message}") for message, names in fields.items()]
    return lines + _at_most(_MAX_PROBLEMS, problems, "Problem")


def _at_most(count: int, lines: list[Line], name: str) -> list[Line]:
    more = len(lines) - count
    return lines if more <= 0 else [*lines[:count], (name, f"and {more} more; see --all")]


def _as_lines(values: Values) -> list[Line]:
    return [(dotted(path), as_text(value)) for path, value in values.items()]


def print_record(run: Run, format: str, all_fields: bool) -> None:
    """Print a record's summary, or every field that has a value, as `table` or `markdown`."""
    lines = (
        list(chain(*map(_as_lines, map(run.facts.values_under, run.facts.sections))))
        if all_fields
        else summary(run)
    )
    if format == "markdown":
        print_markdown(["Field", "Value"], lines)
        return
    room = terminal_width() - GAP
    left = min(max((len(printable(name)) for name, _ in lines), default=0), room // 2)
    for name, text in lines:
        look = "yellow" if name in _WARNINGS else ""
        print_row([printable(name), printable(text)], [left, room - left], [look, look])
