"""The file that stable-pretraining's `EnvironmentDumpCallback` writes."""

import re

from packaging.utils import canonicalize_name

from ..._probes.invocation import masked
from ..._secrets.redaction import redact, redact_address
from ..._system.errors import NshenvError
from .conversion import Fields, PackageList, parse_platform, with_gaps_named
from .requirements import packages_in

NAME = "stable-pretraining record"


def recognises(document: Fields) -> bool:
    """Return whether a document has the three sections that such a file always has."""
    return all(isinstance(document.get(key), dict) for key in ("python", "system", "packages"))


def _packages(section: Fields) -> PackageList:
    """Return the packages that `pip freeze` gave, which may be an error's text, and the few that are always there."""
    try:
        found = packages_in(section.get("pip_freeze") or "")
    except NshenvError:
        found = PackageList()
    found.is_partial = not found.packages
    for name, version in (section.get("key_packages") or {}).items():
        package = found.packages.setdefault(canonicalize_name(name), {})
        package["version"] = package.get("version") or version
    found.may_omit_installers()
    return found


def _smi_gpus(text: str) -> list[Fields]:
    rows = re.findall(r"(?m)^([^,\n]+), [^,\n]+, ([0-9]{1,12}) MiB\s*$", text)
    return [{"name": name, "total_memory": int(mib) << 20} for name, mib in rows]


def convert(document: Fields) -> Fields:
    """Return the fields of a record."""
    system, git, cuda, slurm = (document.get(name) or {} for name in ("system", "git", "cuda", "slurm"))
    variables = document.get("environment_variables") or {}
    found = _packages(document["packages"])
    # Its list of variables is not ours, so that one is missing says nothing.
    unusable = ["environment_variables", *found.unusable()]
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
        "python_packages": found.packages,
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
