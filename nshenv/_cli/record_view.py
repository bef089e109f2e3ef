"""A record on one screen."""

import json
import shlex
import signal
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar

from .._model.document import UNLISTED_PACKAGES
from .._model.paths import FieldPath, dotted
from .._probes.interpreter import version_number
from .._sections.base import Section
from .._sections.git import GitRepositoryConfig
from .._sections.gpu import EnvironmentCUDAConfig
from .._sections.hardware import EnvironmentHardwareConfig
from .._sections.linux import EnvironmentLinuxEnvironmentConfig
from .._sections.root import EnvironmentConfig
from .._sections.run import EnvironmentRunConfig
from .._storage.facts import Facts
from .._storage.run import Run
from .._system.arguments import is_users_command
from .._system.text import listing
from ..cluster._job import describe_job
from .output import Line, size_text

_S = TypeVar("_S", bound=Section)
_MAX_COMMAND = 400
_MAX_PROBLEMS = 6
_MAX_CUSTOM_FIELDS = 6


def _or_empty(section: _S | None, cls: type[_S]) -> _S:
    return cls.empty() if section is None else section


def _parts(*parts: tuple[str, Any]) -> str:
    """Each template filled with its value, where there is one."""
    return ", ".join(template.format(value) for template, value in parts if value not in (None, "", False))


def _code(record: EnvironmentConfig, facts: Facts) -> str:
    git = _or_empty(record.git, GitRepositoryConfig)
    if not git.is_git_repo:
        return "not in a git repository" if git.is_git_repo is False else ""
    if git.commit_hash:
        place = git.commit_hash[:12]
    else:
        place = "commit unknown" if not facts.knows("git", "commit_hash") else "no commit"
    if git.branch:
        place += f" on {git.branch}"
    elif facts.knows("git", "branch"):
        place += ", detached"
    counts = _parts(
        ("{} changed", len(git.changed_files or ())), ("{} untracked", len(git.untracked_files or ()))
    )
    state = {True: f"dirty ({counts})" if counts else "dirty", False: "clean", None: "state unknown"}[
        git.is_dirty
    ]
    return _parts(("{}", place), ("{}", state), ("not pushed", git.is_pushed is False))


def _torch(record: EnvironmentConfig, facts: Facts, cuda: EnvironmentCUDAConfig) -> str:
    package = (record.python_packages or {}).get("torch")
    version = (record.torch is not None and record.torch.version) or (package is not None and package.version)
    if not version:
        return "" if not facts.knows("torch", "version") else "not installed"
    return _parts(
        ("{}", version),
        ("CUDA {}", cuda.version),
        ("HIP {}", cuda.hip_version),
        ("cuDNN {}", cuda.cudnn_version),
        ("NCCL {}", cuda.nccl_version),
    )


def _gpus(hardware: EnvironmentHardwareConfig, cuda: EnvironmentCUDAConfig) -> str:
    models = Counter(
        _parts(("{}", gpu.name), ("{}", size_text(gpu.total_memory))) for gpu in hardware.gpus or ()
    )
    listed = "; ".join(f"{count} x {model}" for model, count in models.items())
    return _parts(
        ("{}", listed or ("none" if hardware.gpu_count == 0 else None)),
        ("driver {}", cuda.driver_version),
        ("but torch cannot use them", bool(listed) and cuda.is_available is False),
    )


def _packages(record: EnvironmentConfig) -> str:
    packages = record.python_packages or {}
    is_partial = UNLISTED_PACKAGES in (record.not_recorded or ())
    editable = [
        name + (" (edited)" if package.git is not None and package.git.changes_sha256 else "")
        for name, package in packages.items()
        if package.editable
    ]
    return _parts(
        ("{} listed, which is not all" if is_partial else "{} installed", len(packages)),
        ("editable: {}", listing(editable, 3)),
        ("shadowed: {}", listing((name for name, package in packages.items() if package.shadowed), 3)),
        ("conda environment {}", record.conda is not None and record.conda.name),
        ("{} from conda", record.conda is not None and len(record.conda.packages or ())),
    )


def _share(mine: object, total: object) -> str | None:
    return f"{mine} of {total}" if mine and total else str(mine or total or "")


def _outcome(run: EnvironmentRunConfig) -> str:
    if run.exit_code is None:
        return (
            "did not end before this was written: it was refused, ran on, or was killed together with nshenv"
        )
    names = {-number.value: number.name for number in signal.Signals}
    text = f"killed by {names[run.exit_code]}" if run.exit_code in names else f"exit {run.exit_code}"
    if run.started_at and run.ended_at:
        text += f" after {timedelta(seconds=round(run.ended_at.timestamp() - run.started_at.timestamp()))}"
    return text + (f", {size_text(run.peak_memory)} at most" if run.peak_memory else "")


def _obstacles(record: EnvironmentConfig, run: EnvironmentRunConfig | None) -> Iterator[str]:
    """Yield what would keep the run from repeating."""
    inputs = record.inputs or {}
    inexact = listing((name for name, item in inputs.items() if not item.is_exact), 3)
    if inexact:
        yield f"these inputs are inexact: {inexact}"
    if run is None:
        return
    if run.is_torch_seeded is False:
        yield "torch was never seeded"
    variables = record.environment_variables
    if variables is not None and variables.get("PYTHONHASHSEED", "random") == "random":
        yield "PYTHONHASHSEED was unset, so the order of sets varies"
    if record.git is not None and record.git.is_pushed is False:
        yield "the commit was not pushed"
    if run.edited_files:
        yield f"installed files were edited: {listing(run.edited_files, 3)}"
    if run.exit_code is not None:
        yield from (f"the watch missed some of the run: {reason}" for reason in run.unseen or ())


def _run_lines(record: EnvironmentConfig) -> tuple[list[Line], list[Line]]:
    """Return the lines that go before those on the environment, and those that go after."""
    run = record.run
    argv = record.argv if is_users_command(record.argv) else None
    command = shlex.join((run.command if run is not None else argv) or ())
    params, inputs = record.params or {}, record.inputs or {}
    before = {
        "Command": command if len(command) <= _MAX_COMMAND else f"{command[:_MAX_COMMAND]}...",
        "Outcome": _outcome(run) if run is not None else "",
        "Error": run.error if run is not None else "",
        "Params": listing((f"{key}={value}"[:60] for key, value in params.items()), 6),
        "Inputs": listing(
            name + (f"@{item.revision[:12]}" if item.revision else "") for name, item in inputs.items()
        ),
        "Sources": listing(run.sources or ()) if run is not None else "",
        "Outputs": listing(run.outputs or ()) if run is not None else "",
    }
    after = [Line(["May not repeat", text], "yellow") for text in _obstacles(record, run)]
    return [Line([name, text]) for name, text in before.items() if text], after


def summary(run: Run) -> list[Line]:
    """Return the lines that describe a record on one screen."""
    record = run.record
    hardware = _or_empty(record.hardware, EnvironmentHardwareConfig)
    linux = _or_empty(record.linux, EnvironmentLinuxEnvironmentConfig)
    cuda = _or_empty(hardware.cuda, EnvironmentCUDAConfig)
    job = next((job for job in (record.slurm, record.lsf, record.pbs) if job is not None), None)
    launcher, container = record.launcher, linux.container
    is_limited = (hardware.ram_limit or 0) < (hardware.ram_total or 1 << 70)
    leading = {
        "Code": _code(record, run.facts),
        "Python": _parts(
            ("{}", version_number(record.python_version or "")),
            ("{}", record.python_implementation),
            ("{}", record.python_executable),
        ),
        "torch": _torch(record, run.facts, cuda),
        "GPUs": _gpus(hardware, cuda),
        "CPUs": _parts(
            ("{}", _share(hardware.cpu_count_available, hardware.cpu_count_logical)),
            ("quota {:g}", hardware.cpu_quota),
            ("{}", hardware.cpu_model),
        ),
        "Memory": _parts(
            ("{}", _share(is_limited and size_text(hardware.ram_limit), size_text(hardware.ram_total))),
            ("{} free on the host", size_text(hardware.ram_available)),
        ),
    }
    further = {
        "Job": job is not None and describe_job(job),
        "Launcher": launcher is not None
        and _parts(
            ("{}", launcher.name), ("rank {}", str(launcher.rank)), ("world size {}", launcher.world_size)
        ),
        "Host": _parts(
            ("{}", linux.hostname),
            ("{}", linux.distribution or linux.system),
            ("{}", linux.machine),
            ("{}", linux.libc),
            ("in {}", container is not None and container.kind),
        ),
        "Disk": _parts(("{} free", size_text(hardware.disk_free)), ("at {}", hardware.disk_path)),
        "Packages": _packages(record),
        "Remote": record.git is not None and record.git.remote_url,
        "Snapshot": record.snapshot is not None and record.snapshot.snapshot_dir,
        "Model": record.model is not None and record.model.full_name,
        "Seed": record.seed is not None and str(record.seed),
        "Captured": record.captured_at and f"{record.captured_at:%Y-%m-%d %H:%M:%S %Z}",
    }
    lines = [Line([name, text or "unknown"]) for name, text in leading.items()]
    lines += [Line([name, str(text)]) for name, text in further.items() if text]
    before, after = _run_lines(record)
    return [*before, *lines, *_custom_fields(run.facts), *after, *_problems(record)]


def _problems(record: EnvironmentConfig) -> Iterator[Line]:
    fields: dict[str | None, list[str]] = {}
    for problem in record.problems or ():
        fields.setdefault(problem.message, []).append(str(problem.field))
    for message, names in list(fields.items())[:_MAX_PROBLEMS]:
        yield Line(["Problem", f"{listing(names, 2)}: {message}"], "yellow")
    if len(fields) > _MAX_PROBLEMS:
        yield Line(["Problem", f"and {len(fields) - _MAX_PROBLEMS} more; see --all"], "yellow")


def _line(path: FieldPath, value: Any) -> Line:
    return Line([dotted(path), value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)])


def _custom_fields(facts: Facts) -> list[Line]:
    lines = [
        _line(path, value) for path, field, value in facts.known() if field in facts.table.custom.values()
    ]
    more = len(lines) - _MAX_CUSTOM_FIELDS
    return lines if more <= 0 else [*lines[:_MAX_CUSTOM_FIELDS], Line(["...", f"and {more} more; see --all"])]


def everything(run: Run) -> list[Line]:
    """Return a line for every field that has a value."""
    return [_line(path, value) for section in run.facts.sections.values() for path, value in section.items()]
