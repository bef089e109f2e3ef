"""The operating system, the user and the container."""

import os
from typing import Annotated

from typing_extensions import Self

from .._model.markers import Kind, Personal, ReadBy, Since
from .._probes import hardware, host
from .._system import environ
from .base import Count, Duration, Section, Triple


class EnvironmentContainerConfig(Section):
    """The container that the process runs in."""

    kind: Annotated[str | None, Kind.CONTEXT, ReadBy(host.container_runtime)] = None
    """The runtime: `apptainer`, `singularity`, `enroot`, `podman`, `kubernetes` or `docker`."""

    image: Annotated[str | None, Kind.CONTEXT, ReadBy(host.container_image)] = None
    """Name or path of the image, where the runtime tells it."""

    pod: Annotated[str | None, Kind.CONTEXT, Since(2), ReadBy(host.pod_name)] = None
    """Name of the Kubernetes pod: `POD_NAME`, else the host's name."""

    namespace: Annotated[str | None, Kind.CONTEXT, Since(2), ReadBy(host.pod_namespace)] = None
    """The pod's namespace: `POD_NAMESPACE`, else its service account's."""

    @classmethod
    def from_current_environment(cls) -> Self | None:  # type: ignore[override]
        """None outside a container."""
        return cls._read(host.container_runtime)


class EnvironmentLinuxEnvironmentConfig(Section):
    """The operating system and the user. On macOS, the fields that apply there."""

    user: Annotated[str | None, Kind.CONTEXT, Personal(), ReadBy(host.user_name)] = None
    """Login name of the user; null for a user id that has none."""

    uid: Annotated[int | None, Kind.CONTEXT, Personal(), ReadBy(host.user_id)] = None
    """Numeric id of the user."""

    hostname: Annotated[str | None, Kind.CONTEXT, Personal(), ReadBy(environ.hostname)] = None
    """Name of the host."""

    system: Annotated[str | None, Kind.PLATFORM, ReadBy(lambda: os.uname().sysname)] = None
    """Operating system, such as `Linux` or `Darwin`."""

    release: Annotated[str | None, Kind.CONTEXT, ReadBy(lambda: os.uname().release)] = None
    """Kernel release."""

    version: Annotated[str | None, Kind.CONTEXT, Personal(), ReadBy(lambda: os.uname().version)] = None
    """Kernel build string."""

    machine: Annotated[str | None, Kind.PLATFORM, ReadBy(lambda: os.uname().machine)] = None
    """Processor architecture, such as `x86_64`."""

    processor: Annotated[str | None, Kind.CONTEXT, ReadBy(hardware.cpu_model)] = None
    """Name of the processor."""

    distribution: Annotated[str | None, Kind.CONTEXT, ReadBy(host.distribution)] = None
    """Name and version of the Linux distribution."""

    libc: Annotated[str | None, Kind.PLATFORM, ReadBy(host.libc)] = None
    """The C library, such as `glibc 2.36`."""

    cpu_count: Annotated[Count | None, Kind.CONTEXT, ReadBy(hardware.logical_processors)] = None
    """Number of logical processors of the host."""

    memory: Annotated[Count | None, Kind.CONTEXT, ReadBy(hardware.total_memory)] = None
    """Memory of the host, in bytes."""

    uptime: Annotated[Duration | None, Kind.VOLATILE, ReadBy(host.uptime)] = None
    """Time since boot."""

    boot_time: Annotated[float | None, Kind.VOLATILE, ReadBy(host.boot_time)] = None
    """When the host booted, in seconds since the Unix epoch."""

    load_avg: Annotated[Triple | None, Kind.VOLATILE, ReadBy(host.load_average)] = None
    """Average number of runnable processes over 1, 5 and 15 minutes."""

    container: Annotated[
        EnvironmentContainerConfig | None, Kind.CONTEXT, Personal(), ReadBy(host.container_runtime)
    ] = None
    """The container; null outside one."""

    loaded_modules: Annotated[list[str] | None, Kind.CONTEXT, ReadBy(host.loaded_modules)] = None
    """Lmod or Environment Modules that are loaded, in order."""
