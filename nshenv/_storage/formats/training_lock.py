"""The training environment lock: Python, package versions, and torch's view of the GPUs."""

from packaging.utils import canonicalize_name

from ..._system.errors import NshenvError
from .conversion import Fields, parse_platform, with_gaps_named

NAME = "training lock"


def recognises(document: Fields) -> bool:
    """Return whether a document says that it is such a lock."""
    return document.get("kind") == "training_environment_lock"


def convert(document: Fields) -> Fields:
    """Return the fields of a record."""
    if document.get("schema_version") != 1:
        raise NshenvError("schema_version: only version 1 of a training lock is known")
    python, torch = document["python"], document.get("torch")
    fields = {
        "python_version": python["version"],
        "python_implementation": python.get("implementation"),
        "python_executable": python.get("executable"),
        "linux": parse_platform(document.get("platform") or ""),
        "python_packages": {
            canonicalize_name(name): {"version": v} for name, v in document["distributions"].items()
        },
    }
    if not torch:
        return with_gaps_named(fields, absent=("torch.version", "hardware.cuda.version"))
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
    return with_gaps_named(fields, absent=("hardware.cuda.version",))
