"""Records that other tools wrote. What one never held goes into `not_recorded`."""

import re
from collections.abc import Iterable
from typing import Any, TypeVar

from packaging.utils import canonicalize_name

from .._model import paths
from .._model.knowledge import UNLISTED_PACKAGES, VERSION_SUFFIXES
from .._probes.variables import masked
from .._sections.root import SCHEMA_VERSION, EnvironmentConfig
from .._system.errors import NshenvError, describe
from .._system.redaction import redact

_Record = TypeVar("_Record", bound=EnvironmentConfig)
Fields = dict[str, Any]


def _filled(value: Any, path: str) -> Iterable[str]:
    """The paths that hold a value, with `*` for a package's name or an index."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _filled(item, f"{path}.{'*' if path == '.python_packages' else key}")
    elif path == ".hardware.gpus" and value:
        yield from (inner for item in value for inner in _filled(item, f"{path}.*"))
    elif value is not None:
        yield path[1:]


def _finish(fields: Fields, *, absent: Iterable[str] = (), unusable: Iterable[str] = ()) -> Fields:
    """`absent` names the nulls that mean it; `unusable`, values that cannot be compared with ours."""
    held = {*_filled(fields, ""), *absent}
    holds_something = {".".join(path.split(".")[:end]) for path in held for end in range(1, 6)}
    missing = set(unusable)
    for template in paths.templates(EnvironmentConfig):
        prefixes = (".".join(template.split(".")[:end]) for end in range(1, 6))
        missing.add(next((prefix for prefix in prefixes if prefix not in holds_something), ""))
    missing -= {"", "schema_version", "problems", "not_recorded"}
    return {**fields, "schema_version": SCHEMA_VERSION, "problems": [], "not_recorded": sorted(missing)}


def upgraded(record: _Record) -> _Record:
    """A record of nshtrainer's, which validates as it is, with its quirks mended. Others are unchanged."""
    has_our_fields = record.schema_version or record.captured_at or record.not_recorded is not None
    if has_our_fields or not (record.python_executable and record.python_path):
        return record
    fields = record.model_dump(mode="json")
    # The last three are read in another way here.
    unusable = [
        VERSION_SUFFIXES,
        *(f"python_packages.*.{name}" for name in ("author", "license", "requires")),
    ]
    packages = {}
    for name, package in (fields["python_packages"] or {}).items():
        if (package["path"] or "").endswith("_vendor"):
            # setuptools' private copy, which took the place of the installed one if there was one.
            unusable.append(f"python_packages.{canonicalize_name(name)}")
        else:
            packages[canonicalize_name(name)] = package
    fields["python_packages"] = packages or None
    if linux := fields["linux"]:
        linux |= {"uptime": None, "processor": None}
    if hardware := fields["hardware"]:
        hardware |= {name: None for name, value in hardware.items() if "frequency" in name and not value}
    if (git := fields["git"]) and git["remote_url"]:
        git["remote_url"] = redact(git["remote_url"])
    return type(record).model_validate(_finish(fields, absent=("seed", "seed_workers"), unusable=unusable))


def _platform(text: str) -> Fields:
    """From `platform.platform()`, such as `Linux-6.1.0-x86_64-with-glibc2.36`."""
    if match := re.fullmatch(r"Linux-(.+)-(\w+)-with(?:-glibc([0-9.]+)|-.*)?", text[:500]):
        libc = match[3] and f"glibc {match[3]}"
        return {"system": "Linux", "release": match[1], "machine": match[2], "libc": libc}
    return {"system": {"macOS": "Darwin", "Windows": "Windows", "Linux": "Linux"}.get(text.partition("-")[0])}


def _training_lock(document: Fields) -> Fields:
    python, torch = document["python"], document.get("torch")
    fields = {
        "python_version": python["version"],
        "python_implementation": python.get("implementation"),
        "python_executable": python.get("executable"),
        "linux": _platform(document.get("platform") or ""),
        "python_packages": {
            canonicalize_name(name): {"version": v} for name, v in document["distributions"].items()
        },
    }
    if not torch:
        return _finish(fields, absent=("torch.version", "hardware.cuda.version"))
    gpus = [
        {
            **{name: device.get(name) for name in ("index", "name", "total_memory")},
            **dict(zip(("major", "minor"), device.get("capability") or (), strict=False)),
        }
        for device in torch.get("devices") or ()
    ]
    cuda = {
        "is_available": torch.get("cuda_available"),
        "version": None if torch.get("compiled_cuda") == "None" else torch.get("compiled_cuda"),
        "cudnn_version": torch.get("cudnn_version"),
    }
    fields["torch"] = {"version": torch["version"]}
    fields["hardware"] = {"gpu_count": len(gpus), "gpus": gpus, "cuda": cuda}
    return _finish(fields, absent=("hardware.cuda.version",))


def _frozen_packages(text: str) -> dict[str, Fields]:
    """From the output of `pip freeze`; empty if it is an error's text."""
    packages: dict[str, Fields] = {}
    for line in (line.strip()[:2000] for line in text.splitlines()):
        if match := re.fullmatch(r"(?:# Editable .*\()?([\w.-]+)===?([^\s()]+)\)?", line):
            packages[canonicalize_name(match[1])] = {"version": match[2]}
        elif match := re.fullmatch(r"([\w.-]+) @ (?:git\+(\S+)@([0-9a-f]{40,64})\S*|(\S+))", line):
            packages[canonicalize_name(match[1])] = {"url": redact(match[2] or match[4]), "commit": match[3]}
        elif match := re.match(r"-e .*#egg=([\w.-]+)", line):
            packages.setdefault(canonicalize_name(match[1]), {})
    return packages


def _smi_gpus(text: str) -> list[Fields]:
    rows = re.findall(r"(?m)^([^,\n]+), [^,\n]+, ([0-9]{1,12}) MiB\s*$", text)
    return [{"name": name, "total_memory": int(mib) << 20} for name, mib in rows]


def _stable_pretraining(document: Fields) -> Fields:
    system, git, cuda, slurm = (document.get(name) or {} for name in ("system", "git", "cuda", "slurm"))
    variables = document.get("environment_variables") or {}
    packages = _frozen_packages(document["packages"].get("pip_freeze") or "")
    # Its list of variables is not ours, so that one is missing says nothing.
    unusable = ["environment_variables", "python_packages.*.url", *([] if packages else [UNLISTED_PACKAGES])]
    for name, version in (document["packages"].get("key_packages") or {}).items():
        packages.setdefault(canonicalize_name(name), {}).setdefault("version", version)
    unusable += (f"python_packages.{name}" for name in {"pip", "setuptools", "wheel"} - packages.keys())
    unusable += (
        f"python_packages.{name}.version" for name, item in packages.items() if "version" not in item
    )
    if "CUDA_VISIBLE_DEVICES" in variables:
        unusable += ["hardware.gpus", "hardware.gpu_count"]  # nvidia-smi ignores that variable.
    gpus = _smi_gpus(cuda.get("nvidia_smi_output") or "")
    hardware = {"gpu_count": len(gpus), "gpus": gpus, "cuda": {"driver_version": cuda.get("driver_version")}}
    slurm_fields = {
        "job_id": "SLURM_JOB_ID",
        "job_name": "SLURM_JOB_NAME",
        "partition": "SLURM_JOB_PARTITION",
    }
    fields = {
        "python_version": document["python"]["version"],
        "python_executable": document["python"].get("executable"),
        "python_packages": packages,
        "linux": _platform(system.get("platform") or "")
        | {name: system[name] for name in ("system", "release", "machine", "hostname") if system.get(name)},
        "hardware": hardware if gpus else None,
        "git": {
            "is_git_repo": bool(git) or None,
            "commit_hash": git.get("commit_hash"),
            "branch": None if git.get("branch") == "HEAD" else git.get("branch"),
            "is_dirty": git.get("has_uncommitted_changes"),
            "remote_url": redact(git.get("remote_url") or "") or None,
        },
        "slurm": {field: redact(slurm[name]) for field, name in slurm_fields.items() if slurm.get(name)}
        or None,
        "environment_variables": masked(
            {name: value for name, value in variables.items() if value is not None}
        ),
    }
    return _finish(fields, unusable=unusable)


def convert(document: Any) -> Fields | None:
    """The fields of a record, if the document is a training lock or stable-pretraining's dump."""
    if not isinstance(document, dict):
        return None
    if document.get("kind") == "training_environment_lock":
        name, converter = "training lock", _training_lock
        if document.get("schema_version") != 1:
            raise NshenvError("schema_version: only version 1 of a training lock is known")
    elif all(isinstance(document.get(key), dict) for key in ("python", "system", "packages")):
        name, converter = "stable-pretraining record", _stable_pretraining
    else:
        return None
    try:
        return converter(document)
    except KeyError as error:
        raise NshenvError(f"a {name} that lacks the field {error}") from None
    except (TypeError, AttributeError) as error:
        raise NshenvError(f"a {name} with a value of the wrong type ({describe(error)})") from None
