"""The operating system, the user and the container."""

import glob
import os
import pwd
import re
import sys
import time
from datetime import timedelta

from .._secrets.redaction import redact
from .._system import environ
from .._system.files import read_text
from . import once

NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"


def user_name() -> str | None:
    """Return the login name; None for a user id that has none, as is usual in a container."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return None


def user_id() -> int:
    return os.getuid()


def _quoted_setting(path: str, name: str) -> str | None:
    match = re.search(rf"""(?m)^{name}=["']?([^"'\n]+)""", read_text(path) or "")
    return match[1] if match else None


def distribution() -> str | None:
    return _quoted_setting("/etc/os-release", "PRETTY_NAME")


def libc() -> str | None:
    """Return the C library's name and, for glibc, its version; None on other systems than Linux."""
    if sys.platform != "linux":
        return None
    try:
        return os.confstr("CS_GNU_LIBC_VERSION")
    except (ValueError, OSError):
        return "musl" if glob.glob("/lib/ld-musl-*") else None


@once
def boot_time() -> float:
    import psutil

    return psutil.boot_time()


def uptime() -> timedelta:
    return timedelta(seconds=round(time.time() - boot_time()))


def load_average() -> tuple[float, float, float]:
    return os.getloadavg()


def loaded_modules() -> list[str] | None:
    names = environ.text("LOADEDMODULES")
    return names.split(":") if names else None


def is_in_pod() -> bool:
    return environ.text("KUBERNETES_SERVICE_HOST") is not None


def pod_name() -> str | None:
    """Return the pod's name, which is also its host's unless the pod's spec says otherwise."""
    return (environ.text("POD_NAME") or environ.hostname()) if is_in_pod() else None


def pod_namespace() -> str | None:
    """Return the pod's namespace, from a variable or the service account's folder. The API server is not asked."""
    return (environ.text("POD_NAMESPACE") or read_text(NAMESPACE_FILE)) if is_in_pod() else None


def container_runtime() -> str | None:
    signs = {
        "apptainer": environ.text("APPTAINER_CONTAINER"),
        "singularity": environ.text("SINGULARITY_CONTAINER"),
        "enroot": environ.text("ENROOT_PID"),
        "podman": os.path.exists("/run/.containerenv"),
        "kubernetes": is_in_pod(),
        "docker": os.path.exists("/.dockerenv"),
    }
    return next((runtime for runtime, sign in signs.items() if sign), None)


def container_image() -> str | None:
    image = environ.text("APPTAINER_CONTAINER", "SINGULARITY_CONTAINER")
    image = image or _quoted_setting("/run/.containerenv", "image")
    return redact(image) if image else None
