"""The operating system, the user and the container."""

import glob
import os
import pwd
import re
import socket
import sys
import time
from datetime import timedelta

from .._model.capture import shared
from .._secrets.redaction import redact
from .._system import environ
from .._system.files import read_text

NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"


def hostname() -> str:
    """Return the host's own name, which a scheduler may spell otherwise."""
    return socket.gethostname()


def user_name() -> str | None:
    """Return the login name; None for a user id that has none, as is usual in a container."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return None


def user_id() -> int:
    """Return the numeric id of the user."""
    return os.getuid()


def _quoted_setting(path: str, name: str) -> str | None:
    """Return the value of a line such as `NAME="value"` in a file."""
    match = re.search(rf"""(?m)^{name}=["']?([^"'\n]+)""", read_text(path) or "")
    return match[1] if match else None


def distribution() -> str | None:
    """Return the name and version of the Linux distribution."""
    return _quoted_setting("/etc/os-release", "PRETTY_NAME")


def libc() -> str | None:
    """Return the C library's name and, for glibc, its version; None on other systems than Linux."""
    if sys.platform != "linux":
        return None
    try:
        return os.confstr("CS_GNU_LIBC_VERSION")
    except (ValueError, OSError):
        return "musl" if glob.glob("/lib/ld-musl-*") else None


def _read_boot_time() -> float:
    import psutil

    return psutil.boot_time()


def boot_time() -> float:
    """Return when the host booted, in seconds since the Unix epoch."""
    return shared(_read_boot_time)


def uptime() -> timedelta:
    """Return the time since boot, in whole seconds."""
    return timedelta(seconds=round(time.time() - boot_time()))


def load_average() -> tuple[float, float, float]:
    """Return the load over 1, 5 and 15 minutes."""
    return os.getloadavg()


def loaded_modules() -> list[str] | None:
    """Return the modules that Lmod or Environment Modules has loaded."""
    names = environ.text("LOADEDMODULES")
    return names.split(":") if names else None


def is_in_pod() -> bool:
    """Return whether this process runs under Kubernetes."""
    return environ.text("KUBERNETES_SERVICE_HOST") is not None


def pod_name() -> str | None:
    """Return the pod's name, which is also its host's unless the pod's spec says otherwise."""
    return (environ.text("POD_NAME") or hostname()) if is_in_pod() else None


def pod_namespace() -> str | None:
    """Return the pod's namespace, from a variable or the service account's folder. The API server is not asked."""
    return (environ.text("POD_NAMESPACE") or read_text(NAMESPACE_FILE)) if is_in_pod() else None


def container_runtime() -> str | None:
    """Return the name of the container's runtime, or None outside a container."""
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
    """Return the container's image, without credentials, where the runtime tells it."""
    image = environ.text("APPTAINER_CONTAINER", "SINGULARITY_CONTAINER")
    image = image or _quoted_setting("/run/.containerenv", "image")
    return redact(image) if image else None
