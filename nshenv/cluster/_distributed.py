"""torch.distributed's `env://` variables, from whichever launcher started the process."""

import os
import re

from typing_extensions import Self

from .._probes import host, launcher, slurm
from .._system.environ import integer, text
from .._system.errors import NshenvError

_LOOPBACK = "127.0.0.1"
_TORCH_DEFAULT_PORT = 29500
_HIGHEST_PORT = 65535
# Below Linux's ephemeral ports. The count is prime, so a change of any one number changes the port.
_FIRST_PORT, _PORTS = 20000, 12007
_DEVICE_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class TorchDistributedEnvironment:
    """This process's place among those of a job. A lone process or a bare batch script is a world of one.

    Example:
        world = nshenv.cluster.TorchDistributedEnvironment().export()
        torch.cuda.set_device(world.device_index)
        torch.distributed.init_process_group("nccl")
    """

    master_addr: str
    master_port: int
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int | None
    """None if the launcher does not say, and LOCAL_WORLD_SIZE is not set. torch works without it."""

    def __init__(self) -> None:
        found = launcher.detect()
        self._launcher = found.name if found else "a lone process"
        self.rank = self._required("RANK", found.rank()) if found else 0
        self.world_size = self._required("WORLD_SIZE", found.world_size()) if found else 1
        if not 0 <= self.rank < self.world_size:
            raise NshenvError(f"rank {self.rank} lies outside a world of {self.world_size}; check WORLD_SIZE")
        try:
            self.local_rank, self.local_world_size = self._place_on_node(found)
            self.master_addr = self._address(found)
        except NshenvError as error:
            # There will be no export() to report a stale preset, which is the first thing to mend.
            conflicts = self._conflicts({"RANK": self.rank, "WORLD_SIZE": self.world_size})
            if conflicts:
                raise NshenvError(f"{conflicts}. Also, {error}") from None
            raise
        given_port = integer("MASTER_PORT")
        port = self.master_port = _job_port(self.world_size) if given_port is None else given_port
        if not 0 <= port <= _HIGHEST_PORT:
            raise NshenvError(f"MASTER_PORT={port} is not a port; choose one from 1 to {_HIGHEST_PORT}")

    def _place_on_node(self, found: launcher.Launcher | None) -> tuple[int, int | None]:
        """Return the local rank and the local world size."""
        if not found:
            return 0, 1
        rank = _first(found.local_rank(), launcher.number_in("LOCAL_RANK"))
        size = _first(found.local_world_size(), integer("LOCAL_WORLD_SIZE", "PMI_LOCAL_SIZE"))
        hosts = launcher.hosts() or []
        # Kubeflow starts one process in each pod, and gives the first `localhost` though the rest are elsewhere.
        may_be_kubeflow = found.name == "env" and host.is_in_pod()
        may_be_master_pod = may_be_kubeflow and self.rank == 0
        is_local = not hosts and text("MASTER_ADDR") in (_LOOPBACK, "localhost") and not may_be_master_pod
        if self.world_size == 1 or len(hosts) == 1 or is_local or found.is_on_one_node():
            rank, size = _first(rank, self.rank), _first(size, self.world_size)
        elif may_be_kubeflow:
            rank = _first(rank, 0)
        rank = self._required("LOCAL_RANK", rank)
        world = f"a world of {self.world_size}"
        if not 0 <= rank < self.world_size:
            raise NshenvError(f"local rank {rank} lies outside {world}; check LOCAL_RANK")
        if size is not None and not rank < size <= self.world_size:
            raise NshenvError(
                f"a local world size of {size} does not fit local rank {rank} in {world}; "
                "check LOCAL_WORLD_SIZE and LOCAL_RANK"
            )
        return rank, size

    def _address(self, found: launcher.Launcher | None) -> str:
        """Return the address of rank 0's host."""
        address = text("MASTER_ADDR") if not found or self.world_size == 1 else launcher.master_addr()
        if address:
            return address
        if self.local_world_size == self.world_size:
            return _LOOPBACK
        raise NshenvError(f"{self._launcher} does not say where rank 0 runs; set MASTER_ADDR on every rank")

    def _conflicts(self, numbers: dict[str, int]) -> str | None:
        """Describe the variables that are set to other values than these, if there are any."""
        names = [name for name in numbers if launcher.is_set(name) and text(name) != str(numbers[name])]
        found = ", ".join(f"{name}={text(name)} where {self._launcher} has {numbers[name]}" for name in names)
        return f"already set: {found}. If they are stale, unset them" if found else None

    def _required(self, variable: str, value: int | None) -> int:
        value = _first(value, launcher.number_in(variable))
        if value is None:
            lack = f"the launcher ({self._launcher}) gives no {variable.lower().replace('_', ' ')}"
            raise NshenvError(f"{lack}; set {variable} for every process")
        return value

    @property
    def device_index(self) -> int:
        """The GPU for this process, as torch counts them: 0 if the scheduler gave it just one."""
        devices = next(filter(None, map(_listed, _DEVICE_LISTS)), None)
        return self.local_rank % len(devices) if devices else self.local_rank

    def _narrowed_lists(self) -> dict[str, str]:
        """Return each list of visible devices with this process's entry alone. ROCm reads HIP's before CUDA's."""
        lists = {name: _listed(name) for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")}
        own = {name: listed[self.local_rank % len(listed)] for name, listed in lists.items() if listed}
        return {"CUDA_VISIBLE_DEVICES": own.get("HIP_VISIBLE_DEVICES", str(self.device_index)), **own}

    def export(self, *, set_cuda_visible_devices: bool = False, overwrite: bool = False) -> Self:
        """Set torch's `env://` variables, all or none.

        A rank or size that is already set to another value is an error, unless `overwrite` is true.
        `set_cuda_visible_devices` narrows CUDA_VISIBLE_DEVICES, and HIP's if it is set, to this process's GPU.
        """
        numbers = {"RANK": self.rank, "WORLD_SIZE": self.world_size, "LOCAL_RANK": self.local_rank}
        if self.local_world_size is not None:
            numbers["LOCAL_WORLD_SIZE"] = self.local_world_size
        conflicts = self._conflicts(numbers)
        if conflicts and not overwrite:
            advice = "if you set them for workers of your own, do not call export()"
            raise NshenvError(f"{conflicts} or pass overwrite=True; {advice}")
        values = {name: str(number) for name, number in numbers.items()}
        values |= {"MASTER_ADDR": self.master_addr, "MASTER_PORT": str(self.master_port)}
        # An empty list hides every GPU on purpose.
        if set_cuda_visible_devices and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            values |= self._narrowed_lists()
        os.environ.update(values)
        return self

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({fields})"


def _first(*values: int | None) -> int | None:
    return next((value for value in values if value is not None), None)


def _listed(variable: str) -> list[str]:
    return [entry.strip() for entry in (text(variable) or "").split(",") if entry.strip()]


def _job_port(world_size: int) -> int:
    """The same on every rank without their talking, and different for jobs that may share a node."""
    job = re.search(r"[0-9]{1,18}", slurm.raw_job_id() or text("LSB_JOBID", "PBS_JOBID") or "")
    if not job:
        return _FIRST_PORT + os.getpid() % _PORTS if world_size == 1 else _TORCH_DEFAULT_PORT
    index = integer("SLURM_ARRAY_TASK_ID", "LSB_JOBINDEX", "PBS_ARRAY_INDEX", "PBS_ARRAYID") or 0
    step = slurm.step_id()
    return _FIRST_PORT + (int(job[0]) * 101 + index * 7919 + (-1 if step is None else step)) % _PORTS
