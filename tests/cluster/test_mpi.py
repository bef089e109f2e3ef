"""Two ranks under real Open MPI and MPICH. NSHENV_OPENMPI and NSHENV_MPICH name the folders they are installed in."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest

import nshenv
from support import run, skip_for_want_of, write

pytestmark = pytest.mark.cluster

SCRIPT = """
    import json, torch, torch.distributed as dist, nshenv

    nshenv.record_run("run", skip="python_packages")
    world = nshenv.cluster.TorchDistributedEnvironment().export()
    dist.init_process_group("gloo")
    total = torch.tensor(world.rank + 1)
    dist.all_reduce(total)
    nodes = nshenv.cluster.gather(skip="python_packages")
    with open(f"rank{world.rank}", "w") as file:
        json.dump([world.world_size, world.local_rank, total.item(), len(nodes)], file)
    dist.destroy_process_group()
"""
# Once a launcher's ranks are read rightly, torch does the same under all. It takes seconds to import.
WITHOUT_TORCH = """
    import json, nshenv

    nshenv.record_run("run", skip="python_packages")
    world = nshenv.cluster.TorchDistributedEnvironment().export()
    with open(f"rank{world.rank}", "w") as file:
        json.dump([world.world_size, world.local_rank], file)
"""
OPEN_MPI = ["--allow-run-as-root", "--map-by", ":OVERSUBSCRIBE", "--bind-to", "none"]
# These launchers tell a process its rank alone. The error without WORLD_SIZE is tested with the other launchers.
SIZE = {"WORLD_SIZE": 2}


@pytest.mark.parametrize(
    ("variable", "command", "env", "name"),
    [
        ("NSHENV_OPENMPI", ["mpirun", *OPEN_MPI], {}, "openmpi"),
        ("NSHENV_OPENMPI", ["prterun", *OPEN_MPI], SIZE | {"MASTER_ADDR": "127.0.0.1"}, "pmix"),
        ("NSHENV_MPICH", ["mpiexec.hydra"], {}, "hydra"),
        ("NSHENV_MPICH", ["mpiexec.hydra", "-pmi-port"], SIZE, "hydra"),
        ("NSHENV_MPICH", ["mpiexec.gforker"], {}, "pmi"),
        ("NSHENV_MPICH", ["mpiexec.gforker"], SIZE | {"MPIEXEC_USE_PORT": 1}, "pmi"),
    ],
)
def test_two_ranks_reduce_gather_and_write_one_record(variable, command, env, name):
    program = Path(os.environ.get(variable, "/usr"), "bin", command[0])
    if variable not in os.environ or not program.exists():
        skip_for_want_of(f"{command[0]} under ${variable}")
    uses_torch = command in (["mpirun", *OPEN_MPI], ["mpiexec.hydra"])
    write(".", {"job.py": SCRIPT if uses_torch else WITHOUT_TORCH})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    run(program, *command[1:], "-n", 2, sys.executable, "job.py", env=env | {"MASTER_PORT": port})
    for rank in (0, 1):
        expected = [2, rank, 3, 1] if uses_torch else [2, rank]
        assert json.loads(Path(f"rank{rank}").read_text()) == expected
    (file,) = Path("run").glob("environment*.json")
    assert (nshenv.load(file).launcher.name, nshenv.load(file).launcher.rank) == (name, 0)
