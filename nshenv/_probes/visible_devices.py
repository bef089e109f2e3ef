"""CUDA's reading of CUDA_VISIBLE_DEVICES, for when only NVML can list the GPUs."""

import re
from typing import Any

Device = dict[str, Any]


def _device_named_by(entry: str, gpus: list[Device]) -> Device | None:
    """Return the device that an entry of CUDA_VISIBLE_DEVICES names; None unless it names exactly one.

    An entry is an index, the start of a UUID, or the older name of a MIG instance.
    """
    number = re.match(r"\+?[0-9]{1,9}", entry)
    if number:
        index = int(number[0])
        return gpus[index] if index < len(gpus) else None
    if entry.startswith("GPU-"):
        matches = [gpu for gpu in gpus if gpu["uuid"].startswith(entry)]
    elif entry.startswith("MIG-"):
        instances = (item for gpu in gpus for item in gpu["instances"].items())
        matches = [device for name, device in instances if name == entry or device["uuid"].startswith(entry)]
    else:
        return None
    return matches[0] if len(matches) == 1 else None


def visible(gpus: list[Device], setting: str | None) -> list[Device]:
    """Return the devices that `setting`, the value of CUDA_VISIBLE_DEVICES, leaves visible.

    As in CUDA, the list stops at an invalid entry, and a repeated device hides everything.
    """
    chosen = gpus if setting is None else []
    for entry in (setting or "").split(","):
        device = _device_named_by(entry.strip(), gpus)
        if not device:
            break
        if any(device is earlier for earlier in chosen):
            return []
        chosen.append(device)
    return [{key: value for key, value in device.items() if key != "instances"} for device in chosen]
