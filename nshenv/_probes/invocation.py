"""How this process was started: its command line, its variables, its seed, and the Hydra job that it is running."""

import itertools
import os
import re
import sys
import traceback
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from .._model.markers import KeyKinds, Kind
from .._observer.variables import unwatched
from .._regex import regex
from .._secrets.redaction import own_secrets, redact_arguments, redact_value
from .._system import environ
from .._system.arguments import grouped, values_of

_RECORDED_PREFIXES = (
    "CUDA_", "CUDNN_", "CUBLAS_", "CUBLASLT_", "NVIDIA_", "NCCL_", "GLOO_", "ROCM_", "ROCR_", "HIP_", "HSA_",
    "RCCL_", "MIOPEN_", "OMP_", "MKL_", "OPENBLAS_", "TORCH_", "PYTORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_",
)  # fmt: skip
_RECORDED_NAMES = (
    "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "MASTER_ADDR", "MASTER_PORT", "RANK",
    "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK", "TOKENIZERS_PARALLELISM",
)  # fmt: skip
_NAMES_THAT_CHANGE_RESULTS = (
    "CUBLAS_WORKSPACE_CONFIG",
    "MKL_CBWR",
    "NCCL_ALGO",
    "NVIDIA_TF32_OVERRIDE",
    "PYTHONHASHSEED",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)
# Caps on the instruction set, and thread counts. The first release recorded these by their prefixes.
_NAMES_THAT_CHANGE_ROUNDING = (
    "MKL_ENABLE_INSTRUCTIONS", "MKL_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_CORETYPE", "OPENBLAS_NUM_THREADS",
)  # fmt: skip
_NAMES_SINCE_FORMAT_2 = (
    "ATEN_CPU_CAPABILITY", "DNNL_DEFAULT_FPMATH_MODE", "DNNL_MAX_CPU_ISA", "NPY_DISABLE_CPU_FEATURES",
    "NPY_ENABLE_CPU_FEATURES", "ONEDNN_DEFAULT_FPMATH_MODE", "ONEDNN_MAX_CPU_ISA",
)  # fmt: skip
# The time zone and the locale. Python sets `LC_CTYPE` itself, so that one would tell of Python and not of the job.
_NAMES_SINCE_FORMAT_3 = ("LANG", "LC_ALL", "LC_COLLATE", "LC_NUMERIC", "TZ")
_SINCE = dict.fromkeys(_NAMES_SINCE_FORMAT_2, 2) | dict.fromkeys(_NAMES_SINCE_FORMAT_3, 3)
_ROUNDING = dict.fromkeys((*_NAMES_THAT_CHANGE_ROUNDING, *_SINCE), Kind.ROUNDING)
VARIABLE_KINDS = KeyKinds(dict.fromkeys(_NAMES_THAT_CHANGE_RESULTS, Kind.NUMERICS) | _ROUNDING, _SINCE)

_RUN_DIR = "hydra.run.dir="
_OF_THE_SWEEP = regex(r"[+~]*hydra[./](mode|sweep|sweeper|launcher|run\.dir)\b")
_NEEDS_NO_QUOTES = regex(r"[\w/.+@-]+")
_FLAGS = {"--multirun": "-m", "--config-name": "-cn", "--config-path": "-cp", "--config-dir": "-cd"}
_FLAG_BY_PROVIDER = {"main": "--config-path", "command-line": "--config-dir"}


class _HydraJob(NamedTuple):
    """How to run one job alone."""

    script: str | None
    """The file with its function, if a launcher runs it in a process of the launcher's own."""
    arguments: list[str] | None
    """Those that stand for the sweep's; None if this is no sweep."""
    cwd: str
    """The folder in which the app was started."""
    output_dir: str

    def to_same_folder(self, arguments: list[str]) -> list[str]:
        """Return arguments under which the job writes where it did, and not into a folder named by the time."""
        if any(argument.lstrip("+").startswith(_RUN_DIR) for argument in arguments):
            return arguments
        is_within = self.output_dir.startswith(os.path.join(self.cwd, ""))
        folder = os.path.relpath(self.output_dir, self.cwd) if is_within else self.output_dir
        override = _RUN_DIR + (folder if _NEEDS_NO_QUOTES.fullmatch(folder) else repr(folder))
        # argparse takes a command's overrides only as one unbroken run.
        end = len(arguments)
        for index, (before, item) in enumerate(itertools.pairwise(["", *arguments])):
            is_value_of_flag = before.startswith("-") and "=" not in before
            if not item.startswith("-") and not is_value_of_flag:
                end = index + 1
        return [*arguments[:end], override, *arguments[end:]]


def _file_of_task() -> str | None:
    """Return the file of the function that Hydra's `run_job` has called."""
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            caller = frame.f_back
            if caller is None or caller.f_code.co_name != "run_job":
                continue
            if caller.f_globals.get("__name__") == "hydra.core.utils":
                return frame.f_globals.get("__file__")
    return None


def _flags_as_given() -> dict[str, object]:
    """Return those of Hydra's flags that this process has, by their full names. As argparse does, it takes a prefix."""
    flags: dict[str, object] = {}
    for flag, group in grouped(sys.argv[1:]):
        names = [name for name, short in _FLAGS.items() if flag == short or name.startswith(flag)]
        if len(names) == 1:
            flags[names[0]] = values_of(flag, group)[0]
    return {name: flags[name] for name in _FLAGS if name in flags}


def _flags_from_config(config: Any) -> dict[str, object]:
    flags = {}
    for source in getattr(config.runtime, "config_sources", ()):  # Since Hydra 1.1.
        if source.schema == "file" and source.provider in _FLAG_BY_PROVIDER:
            flags[_FLAG_BY_PROVIDER[source.provider]] = source.path
    return flags | ({"--config-name": config.job.config_name} if config.job.config_name else {})


def _current_job() -> _HydraJob | None:
    """Return the job whose function is running; None if there is none."""
    holder = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    script = _file_of_task() if holder is not None and holder.initialized() else None
    if holder is None or script is None:
        return None
    config = holder.get()
    cwd = config.runtime.cwd
    has_modes = hasattr(config, "mode")
    if has_modes:
        output_dir = os.path.normpath(os.path.join(cwd, config.runtime.output_dir))
        is_sweep = getattr(config.mode, "name", None) == "MULTIRUN"
    else:
        # Before Hydra 1.2, every job runs within its folder, and only a sweep's has a number.
        output_dir = os.getcwd()
        is_sweep = "num" in config.job
    if not is_sweep:
        return _HydraJob(None, None, cwd, output_dir)
    is_in_app = config.launcher._target_.endswith(".BasicLauncher")
    flags = _flags_as_given() if is_in_app else _flags_from_config(config)
    overrides = [*config.overrides.task, *itertools.filterfalse(_OF_THE_SWEEP.match, config.overrides.hydra)]
    # The config itself may ask for a sweep.
    has_flag = flags.pop("--multirun", False)
    if has_modes and (not has_flag or config.sweeper.get("params")):
        overrides.append("hydra.mode=RUN")
    arguments = [f"{name}={value}" for name, value in flags.items()] + overrides
    return _HydraJob(None if is_in_app else script, arguments, cwd, output_dir)


def arguments() -> list[str]:
    """Return `sys.argv` without credentials. For `python -m name`, it begins with `-m` and the name."""
    module = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "__main__")
    program = sys.argv[:1] if module == "__main__" else ["-m", re.sub(r"\.__main__$", "", module)]
    job = _current_job()
    given = sys.argv[1:]
    if job and job.arguments is not None:
        program = [job.script] if job.script else program
        given = job.arguments
    return redact_arguments(map(str, [*program, *given]))


def python_command() -> tuple[list[str], str]:
    """Return the whole command that would run this process's work again, and the folder for it."""
    job = _current_job()
    if job is None:
        return list(sys.orig_argv), os.getcwd()
    given = sys.argv[1:]
    # Hydra's arguments are taken out one by one, as a script may have taken its own out of `sys.argv`.
    backwards = sys.orig_argv[::-1]
    for argument in given:
        if argument in backwards:
            backwards.remove(argument)
    start = [sys.executable, job.script] if job.script else backwards[::-1]
    return [*start, *job.to_same_folder(given if job.arguments is None else job.arguments)], job.cwd


def seed(given: int | None) -> int | None:
    """Return the seed that the caller gave, else the one that Lightning's `seed_everything` set."""
    return environ.integer("PL_GLOBAL_SEED") if given is None else int(given)


def seeds_workers() -> bool | None:
    """Return whether Lightning seeds the data loader's workers; None if it was not told."""
    setting = environ.integer("PL_SEED_WORKERS")
    return None if setting is None else bool(setting)


def masked(variables: Mapping[str, str]) -> dict[str, str]:
    secrets = own_secrets()
    return {name: redact_value(name, value, secrets) for name, value in sorted(variables.items())}


def read_variables(more: Collection[str]) -> dict[str, str]:
    """Return the usual variables and those named in `more`, where they are set, without secrets."""
    wanted = {*_RECORDED_NAMES, *VARIABLE_KINDS.kinds, *more}
    variables = unwatched(os.environ)
    names = [name for name in variables if name in wanted or name.startswith(_RECORDED_PREFIXES)]
    return masked({name: variables[name] for name in names})
