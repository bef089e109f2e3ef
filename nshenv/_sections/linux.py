"""The operating system, the user and the container."""

import getpass
import glob
import os
import platform
import re
import socket
import sys
import time
from datetime import timedelta
from typing import Annotated

from typing_extensions import Self

from .._model.capture import shared
from .._model.markers import Kind
from .._model.section import Duration, Section, Triple
from .._probes import machine
from .._system import environ
from .._system.files import read_text
from .._system.redaction import redact


class EnvironmentContainerConfig(Section):
    """The container that the process runs in."""

    kind: Annotated[str | None, Kind.CONTEXT] = None
    """The runtime: `apptainer`, `singularity`, `enroot`, `podman`, `kubernetes` or `docker`."""

    image: Annotated[str | None, Kind.CONTEXT] = None
    """Name or path of the image, where the runtime tells it."""

    @classmethod
    def from_current_environment(cls) -> Self | None:
        """None outside a container."""
        signs = {
            "apptainer": environ.text("APPTAINER_CONTAINER"),
            "singularity": environ.text("SINGULARITY_CONTAINER"),
            "enroot": environ.text("ENROOT_PID"),
            "podman": os.path.exists("/run/.containerenv"),
            "kubernetes": environ.text("KUBERNETES_SERVICE_HOST"),
            "docker": os.path.exists("/.dockerenv"),
        }
        kind = next((kind for kind, sign in signs.items() if sign), None)
        return cls._collect(kind=lambda: kind, image=_image) if kind else None


class EnvironmentLinuxEnvironmentConfig(Section):
    """The operating system and the user. On macOS and Windows, the fields that apply there."""

    user: Annotated[str | None, Kind.CONTEXT] = None
    """Login name of the user; null for a user id that has none."""

    uid: Annotated[int | None, Kind.CONTEXT] = None
    """Numeric id of the user."""

    hostname: Annotated[str | None, Kind.CONTEXT] = None
    """Name of the host."""

    system: Annotated[str | None, Kind.PLATFORM] = None
    """Operating system, such as `Linux` or `Darwin`."""

    release: Annotated[str | None, Kind.CONTEXT] = None
    """Kernel release."""

    version: Annotated[str | None, Kind.CONTEXT] = None
    """Kernel build string."""

    machine: Annotated[str | None, Kind.PLATFORM] = None
    """Processor architecture, such as `x86_64`."""

    processor: Annotated[str | None, Kind.CONTEXT] = None
    """Name of the processor."""

    distribution: Annotated[str | None, Kind.CONTEXT] = None
    """Name and version of the Linux distribution."""

    libc: Annotated[str | None, Kind.PLATFORM] = None
    """The C library, such as `glibc 2.36`."""

    cpu_count: Annotated[int | None, Kind.CONTEXT] = None
    """Number of logical processors of the host."""

    memory: Annotated[int | None, Kind.CONTEXT] = None
    """Memory of the host, in bytes."""

    uptime: Annotated[Duration | None, Kind.VOLATILE] = None
    """Time since boot."""

    boot_time: Annotated[float | None, Kind.VOLATILE] = None
    """When the host booted, in seconds since the Unix epoch."""

    load_avg: Annotated[Triple | None, Kind.VOLATILE] = None
    """Average number of runnable processes over 1, 5 and 15 minutes."""

    container: Annotated[EnvironmentContainerConfig | None, Kind.CONTEXT] = None
    """The container; null outside one."""

    loaded_modules: Annotated[list[str] | None, Kind.CONTEXT] = None
    """Lmod or Environment Modules that are loaded, in order."""

    @classmethod
    def from_current_environment(cls) -> Self:
        return cls._collect(
            user=_user,
            uid=lambda: None if sys.platform == "win32" else os.getuid(),
            hostname=socket.gethostname,
            system=platform.system,
            release=platform.release,
            version=platform.version,
            machine=platform.machine,
            processor=lambda: shared(machine.cpu_model),
            distribution=_distribution,
            libc=_libc,
            cpu_count=os.cpu_count,
            memory=lambda: shared(machine.memory).total,
            uptime=lambda: timedelta(seconds=round(time.time() - shared(_boot_time))),
            boot_time=lambda: shared(_boot_time),
            load_avg=lambda: None if sys.platform == "win32" else os.getloadavg(),
            container=EnvironmentContainerConfig.from_current_environment,
            loaded_modules=lambda: names.split(":") if (names := environ.text("LOADEDMODULES")) else None,
        )


def _user() -> str | None:
    if sys.platform == "win32":
        return getpass.getuser()
    import pwd

    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return None


def _quoted_setting(path: str, name: str) -> str | None:
    match = re.search(rf"""(?m)^{name}=["']?([^"'\n]+)""", read_text(path) or "")
    return match[1] if match else None


def _distribution() -> str | None:
    return _quoted_setting("/etc/os-release", "PRETTY_NAME")


def _image() -> str | None:
    image = environ.text("APPTAINER_CONTAINER", "SINGULARITY_CONTAINER")
    image = image or _quoted_setting("/run/.containerenv", "image")
    return image and redact(image)


def _libc() -> str | None:
    if sys.platform != "linux":
        return None
    try:
        return os.confstr("CS_GNU_LIBC_VERSION")
    except (ValueError, OSError):
        return "musl" if glob.glob("/lib/ld-musl-*") else None


def _boot_time() -> float:
    import psutil

    return psutil.boot_time()
