"""The file that stable-pretraining's `EnvironmentDumpCallback` writes."""

import re

from packaging.utils import canonicalize_name

from ..._model.knowledge import UNLISTED_PACKAGES
from ..._probes.variables import masked
from ..._system.redaction import redact, redact_address
from .conversion import Fields, parse_platform, with_gaps_named

NAME = "stable-pretraining record"


def recognises(document: Fields) -> bool:
    """Return whether a document has the three sections that such a file always has."""
    return all(isinstance(document.get(key), dict) for key in ("python", "system", "packages"))


def _frozen_packages(text: str) -> dict[str, Fields]:
    """Return the packages in the output of `pip freeze`; none if it is an error's text."""
    packages: dict[str, Fields] = {}
    for line in (line.strip()[:2000] for line in text.splitlines()):
        pinned = re.fullmatch(r"(?:# Editable .*\()?([\w.-]+)===?([^\s()]+)\)?", line)
        from_url = re.fullmatch(r"([\w.-]+) @ (?:git\+(\S+)@([0-9a-f]{40,64})\S*|(\S+))", line)
        editable = re.match(r"-e .*#egg=([\w.-]+)", line)
        if pinned:
            packages[canonicalize_name(pinned[1])] = {"version": pinned[2]}
        elif from_url:
            name, repository, commit, other_url = from_url.groups()
            packages[canonicalize_name(name)] = {
                "url": redact_address(repository or other_url),
                "commit": commit,
            }
        elif editable:
            packages.setdefault(canonicalize_name(editable[1]), {})
    return packages


def _smi_gpus(text: str) -> list[Fields]:
    rows = re.findall(r"(?m)^([^,\n]+), [^,\n]+, ([0-9]{1,12}) MiB\s*$", text)
    return [{"name": name, "total_memory": int(mib) << 20} for name, mib in rows]


def convert(document: Fields) -> Fields:
    """Return the fields of a record."""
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
        "linux": parse_platform(system.get("platform") or "")
        | {name: system[name] for name in ("system", "release", "machine", "hostname") if system.get(name)},
        "hardware": hardware if gpus else None,
        "git": {
            "is_git_repo": bool(git) or None,
            "commit_hash": git.get("commit_hash"),
            "branch": None if git.get("branch") == "HEAD" else git.get("branch"),
            "is_dirty": git.get("has_uncommitted_changes"),
            "remote_url": redact_address(git.get("remote_url") or "") or None,
        },
        "slurm": {field: redact(slurm[name]) for field, name in slurm_fields.items() if slurm.get(name)}
        or None,
        "environment_variables": masked(
            {name: value for name, value in variables.items() if value is not None}
        ),
    }
    return with_gaps_named(fields, unusable=unusable)
