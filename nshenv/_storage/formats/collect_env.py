"""The report of `python -m torch.utils.collect_env`, as it is pasted into a bug report."""

import re

from ..._system.errors import NshenvError
from ..documents import Text
from .conversion import Fields, PackageList, host_gpus, parse_platform, with_gaps_named

NAME = "collect_env report"

_START = r"(?m)^[>*`\s]{0,40}?"
_NOT_COLLECTED = ("Could not collect", "N/A", "None", "No CUDA", "")


def _value(text: str, label: str) -> str | None:
    """Return what follows a label, or raise if the text holds two reports that disagree on it."""
    values = {value.strip(" \t`") for value in re.findall(rf"{_START}{label} *:(.*)", text)}
    if len(values) > 1:
        raise NshenvError(
            f"it holds several reports, which differ in {label!r}; put each in a file of its own"
        )
    return next((value for value in values if value not in _NOT_COLLECTED), None)


def _cpu_model(text: str) -> str | None:
    """Return the first model that a report names. lscpu names one for each sort of core."""
    reports = re.split("Is debug build", text)[1:]
    firsts = (re.search(rf"{_START}Model name *:.*", report) for report in reports)
    return _value("\n".join(match[0] for match in firsts if match), "Model name")


def _version(text: str, label: str) -> str | None:
    """Return the version after a label, without a remark that someone has put beside it."""
    match = re.match(r"[0-9][\w.+-]*", _value(text, label) or "")
    return match and match[0]


def recognises(document: Text) -> bool:
    """Return whether text has the first two lines of a report."""
    return "PyTorch version" in document.whole and "Is debug build" in document.whole


def convert(document: Text) -> Fields:
    """Return the fields of a record. The CUDA runtime and cuDNN that it names are the system's, and not torch's."""
    text = document.whole
    # The text before a report often has lines such as `Python version: 3.10` of its own.
    text = text[text.rfind("PyTorch version", 0, text.index("Is debug build")) :]
    text = re.sub(r"(?s)(?<=\n)[>\s]*\[conda\](?!.*Is debug build).*", "", text)
    found = PackageList(is_partial=True)
    for name, version in re.findall(rf"{_START}\[pip3?\] +([\w.-]+)==([\w.+!-]+)", text):
        found.add(name, version)
    torch, python = _version(text, "PyTorch version"), _value(text, "Python version") or ""
    names = re.findall(r"GPU [0-9]+: *(.*\S)", text)
    # Newer reports give HIP's version under its own name, beside that of the ROCm SDK, which may differ.
    hip_label = "HIP used to build" if "HIP used to build" in text else "ROCM used to build"
    hip = _version(text, f"{hip_label} PyTorch")
    if hip and not names:
        # With ROCm, it names only the first GPU, as in `AMD Instinct MI300X (gfx942:sramecc+:xnack-)`.
        names = re.findall(r"^(.+?) \(gfx", _value(text, "GPU models and configuration") or "")
    hardware, unusable = host_gpus([{"name": name} for name in names])
    hardware["cpu_model"] = _cpu_model(text)
    hardware["cuda"] = {
        "version": _version(text, "CUDA used to build PyTorch"),
        "hip_version": hip,
        "is_available": {"True": True, "Yes": True, "False": False, "No": False}.get(
            _value(text, "Is CUDA available") or ""
        ),
        "driver_version": _version(text, "Nvidia driver version"),
    }
    fields = {
        # Old reports give only X.Y.
        "python_version": re.sub(r" \(\d+-bit runtime\)", "", python)
        if re.match(r"3\.\d+\.\d", python)
        else None,
        "linux": parse_platform(_value(text, "Python platform") or "") | {"distribution": _value(text, "OS")},
        "torch": {"version": torch} if torch else None,
        "hardware": hardware,
        "python_packages": found.packages,
    }
    builds = {
        "CUDA used to build": "hardware.cuda.version",
        hip_label: "hardware.cuda.hip_version",
    }
    absent = [path for label, path in builds.items() if torch and label in text]
    return with_gaps_named(fields, absent=absent, unusable=[*unusable, *found.unusable()])
