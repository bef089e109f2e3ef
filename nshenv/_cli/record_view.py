"""A record on one screen."""

import math
import re
import shlex
import signal
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from itertools import chain

from .._model.document import UNLISTED_PACKAGES, value_at
from .._model.paths import dotted
from .._probes.interpreter import version_number
from .._sections.root import EnvironmentConfig
from .._sections.run import EnvironmentRunConfig
from .._storage.facts import Values
from .._storage.run import Run
from .._storage.values import is_incidental
from .._system.arguments import is_users_command
from .._system.text import listing, printable
from ..cluster._job import describe_job
from .output import GAP, as_text, print_markdown, print_row, terminal_width

Line = tuple[str, str]
"""A name and its text."""

_MAX_COMMAND = 400
_MAX_PROBLEMS = 6
_MAX_CUSTOM_FIELDS = 6
_WARNINGS = ("Problem", "May not repeat")


def _size(count: int | None) -> str:
    """Return a number of bytes in the unit that suits it."""
    if count is None:
        return ""
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:.1f} {' KMGTP'[power]}iB" if 0 < count < 1 << 70 and power else f"{count} B"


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
    git = run.record.git
    if git is None or git.is_git_repo is None:
        return ""
    if not git.is_git_repo:
        return "not in a git repository"
    place = "no commit" if run.facts.knows("git", "commit_hash") else "commit unknown"
    if git.commit_hash:
        place = git.commit_hash[:12]
    if git.branch:
        place += f" on {git.branch}"
    elif run.facts.knows("git", "branch"):
        place += ", detached"
    lists = {"changed": git.changed_files, "untracked": git.untracked_files}
    counts = ", ".join(f"{len(files)} {word}" for word, files in lists.items() if files)
    states = {True: f"dirty ({counts})" if counts else "dirty", False: "clean", None: "state unknown"}
    return _joined(place, states[git.is_dirty], git.is_pushed is False and "not pushed")


def _torch(run: Run) -> str:
    version = run.facts.value("torch", "version") or run.facts.value("python_packages", "torch", "version")
    if not version:
        return "not installed" if run.facts.knows("torch", "version") else ""
    libraries = ("CUDA {version}", "HIP {hip_version}", "cuDNN {cudnn_version}", "NCCL {nccl_version}")
    return _joined(version, _filled(run, "hardware.cuda", *libraries))


def _machine(run: Run) -> dict[str, str]:
    hardware = run.document.get("hardware") or {}
    gpus = hardware.get("gpus") or ()
    models = Counter(_joined(gpu.get("name"), _size(gpu.get("total_memory"))) for gpu in gpus)
    listed = "; ".join(f"{count} x {model}" for model, count in models.items())
    is_unusable = listed and value_at(hardware, "cuda", "is_available") is False
    cpus = _share(hardware.get("cpu_count_available"), hardware.get("cpu_count_logical"))
    limit = hardware.get("ram_limit")
    total = hardware.get("ram_total")
    memory = _share(_size(limit) if limit and limit < (total or math.inf) else "", _size(total))
    free = _size(hardware.get("ram_available"))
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
    packages = run.record.python_packages or {}
    editable = []
    for name, package in packages.items():
        if package.editable:
            is_edited = package.git is not None and package.git.changes_sha256
            editable.append(f"{name} (edited)" if is_edited else name)
    shadowed = listing((name for name, package in packages.items() if package.shadowed), 3)
    is_partial = UNLISTED_PACKAGES in (run.record.not_recorded or ())
    from_conda = value_at(run.document, "conda", "packages")
    return _joined(
        packages and f"{len(packages)} {'listed, which is not all' if is_partial else 'installed'}",
        editable and f"editable: {listing(editable, 3)}",
        shadowed and f"shadowed: {shadowed}",
        _filled(run, "conda", "conda environment {name}"),
        from_conda and f"{len(from_conda)} from conda",
    )


def _outcome(run: EnvironmentRunConfig) -> str:
    if run.exit_code is None:
        return "did not end before this was written: it was refused, ran on, or was killed with nshenv"
    names = {-number.value: number.name for number in signal.Signals}
    text = f"killed by {names[run.exit_code]}" if run.exit_code in names else f"exit {run.exit_code}"
    if run.started_at and run.ended_at:
        text += f" after {timedelta(seconds=round(run.ended_at.timestamp() - run.started_at.timestamp()))}"
    return text + (f", {_size(run.peak_memory)} at most" if run.peak_memory else "")


def _obstacles(record: EnvironmentConfig) -> Iterator[str]:
    """Yield what would keep the run from repeating."""
    run = record.run
    inexact = listing((name for name, item in (record.inputs or {}).items() if not item.is_exact), 3)
    if inexact:
        yield f"these inputs are inexact: {inexact}"
    if run is None:
        return
    if run.is_torch_seeded is False:
        yield "torch was never seeded"
    yield from run.unseeded or ()
    variables = record.environment_variables
    if variables is not None and variables.get("PYTHONHASHSEED", "random") == "random":
        yield "PYTHONHASHSEED was unset, so the order of sets varies"
    if record.git is not None and record.git.is_pushed is False:
        yield "the commit was not pushed"
    if run.edited_files:
        yield f"installed files were edited: {listing(run.edited_files, 3)}"
    if run.exit_code is not None:
        yield from (f"the watch missed some of the run: {reason}" for reason in run.unseen or ())


def _what_ran(record: EnvironmentConfig) -> dict[str, str | None]:
    run = EnvironmentRunConfig() if record.run is None else record.run
    argv = record.argv if not run.command and is_users_command(record.argv) else run.command
    command = shlex.join(argv or ())
    inputs = (record.inputs or {}).items()
    metrics = {name: value for name, value in (run.metrics or {}).items() if not is_incidental(name)}
    return {
        "Command": command if len(command) <= _MAX_COMMAND else f"{command[:_MAX_COMMAND]}...",
        "Outcome": _outcome(run) if run.started_at or run.command else None,
        "Error": run.error,
        "Params": listing((f"{key}={value}"[:60] for key, value in (record.params or {}).items()), 6),
        "Inputs": listing(f"{name}@{item.revision[:12]}" if item.revision else name for name, item in inputs),
        "Sources": listing(run.sources or ()),
        "Outputs": listing(run.outputs or ()),
        "Metrics": listing(
            (
                f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
                for name, value in metrics.items()
            ),
            6,
        ),
    }


def summary(run: Run) -> list[Line]:
    """Return the lines that describe a record on one screen."""
    record = run.record
    version = version_number(record.python_version or "")
    python = _joined(version, record.python_implementation, record.python_executable)
    leading = {"Code": _code(run), "Python": python, "torch": _torch(run), **_machine(run)}
    job = next((job for job in (record.slurm, record.lsf, record.pbs) if job is not None), None)
    system = "{distribution}" if run.facts.value("linux", "distribution") else "{system}"
    host = _filled(run, "linux", "{hostname}", system, "{machine}", "{libc}")
    disk = _size(run.facts.value("hardware", "disk_free"))
    texts = {
        **_what_ran(record),
        **{name: text or "unknown" for name, text in leading.items()},
        "Job": job is not None and describe_job(job),
        "Launcher": _filled(run, "launcher", "{name}", "rank {rank}", "world size {world_size}"),
        "Host": _joined(host, _filled(run, "linux.container", "in {kind}")),
        "Disk": _joined(disk and f"{disk} free", _filled(run, "hardware", "at {disk_path}")),
        "Packages": _packages(run),
        "Remote": _filled(run, "git", "{remote_url}"),
        "Snapshot": _filled(run, "snapshot", "{snapshot_dir}"),
        "Model": _filled(run, "model", "{full_name}"),
        "Seed": record.seed is not None and str(record.seed),
        "Captured": record.captured_at and f"{record.captured_at:%Y-%m-%d %H:%M:%S %Z}",
    }
    lines = [(name, str(text)) for name, text in texts.items() if text]
    own = run.facts.table.custom.values()
    custom = {path: value for path, field, value in run.facts.known() if field in own}
    lines += _at_most(_MAX_CUSTOM_FIELDS, _as_lines(custom), "...")
    lines += (("May not repeat", text) for text in _obstacles(record))
    fields: dict[str | None, list[str]] = {}
    for problem in record.problems or ():
        fields.setdefault(problem.message, []).append(str(problem.field))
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
