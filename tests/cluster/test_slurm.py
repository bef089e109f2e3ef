"""On a real SLURM."""

import json
import os
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nshenv
from nshenv._probes.slurm import expand_hosts
from slurm_cluster import NODES
from support import BIN, changed, cli, commit, dist_info, pyproject, run, wait_for, write

PYTHON = sys.executable
CAPTURE = f"{BIN}/nshenv capture --skip python_packages -o"


def records(pattern):
    found = [nshenv.load(path) for path in sorted(Path().glob(pattern))]
    assert all(record.problems == [] for record in found)
    return found


def places(pattern):
    fields = ("name", "rank", "world_size", "local_rank", "local_world_size", "master_addr")
    return [(r.slurm.hostname, *(getattr(r.launcher, name) for name in fields)) for r in records(pattern)]


@pytest.mark.torch
def test_records_in_a_batch_script_its_steps_and_torchrun(slurm):
    write(".", {"layout": "\n".join([NODES[0], NODES[1], NODES[1]])})
    write(".", {"worker.sh": f"{CAPTURE} torchrun$RANK.json"})
    script = f"""
        {CAPTURE} batch.json
        srun bash -c '{CAPTURE} even$SLURM_PROCID.json'
        srun -N1 -n1 -w {NODES[1]} {CAPTURE} subset.json
        unset SLURM_NTASKS_PER_NODE
        SLURM_HOSTFILE=layout srun -n3 -m arbitrary bash -c '{CAPTURE} uneven$SLURM_PROCID.json'
        srun -N2 -n2 bash -c '{BIN}/torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr 127.0.0.1 \
            --master-port 19611 --nproc-per-node 2 --no-python bash worker.sh'
        srun {CAPTURE} 'nodes/{{node}}.json'
    """
    job = slurm.submit(script, "-N2", "--ntasks=4", "--ntasks-per-node=2", "-J", "bash")
    slurm.finish(job)
    (batch,), (one, two) = records("batch.json"), NODES[:2]
    assert (batch.launcher, batch.slurm.job_id, batch.slurm.job_name, batch.slurm.step_id) == (
        None,
        job,
        "bash",
        None,
    )
    assert (batch.slurm.hostnames, batch.slurm.num_tasks, batch.slurm.partition) == ([one, two], 4, "main")
    assert places("even*.json") == [(NODES[r // 2], "srun", r, 4, r % 2, 2, one) for r in range(4)]
    assert places("subset.json") == [(two, "srun", 0, 1, 0, 1, two)]
    assert records("subset.json")[0].slurm.num_nodes == 2
    assert places("uneven*.json") == [
        (one, "srun", 0, 3, 0, 1, one), (two, "srun", 1, 3, 0, 2, one), (two, "srun", 2, 3, 1, 2, one),
    ]  # fmt: skip
    assert places("torchrun*.json") == [(NODES[r // 2], "torchrun", r, 4, r % 2, 2, one) for r in range(4)]
    assert sorted(os.listdir("nodes")) == [f"{one}.json", f"{two}.json"]
    cli("diff", "nodes")


def test_records_under_salloc_and_in_an_array(slurm):
    run("salloc", "-N2", *CAPTURE.split(), "salloc.json")
    (shell,) = records("salloc.json")
    assert (shell.launcher, shell.slurm.num_nodes, shell.slurm.global_rank) == (None, 2, None)
    slurm.finish(job := slurm.submit(f"{CAPTURE} array$SLURM_ARRAY_TASK_ID.json", "--array=0,7"))
    assert [record.slurm.job_id for record in records("array*.json")] == [f"{job}_0", f"{job}_7"]


RANGES = st.builds(
    lambda low, more, width: f"{low:0{width}}" + (f"-{low + more:0{width}}" if more else ""),
    st.integers(0, 120), st.integers(0, 2), st.integers(1, 4),
)  # fmt: skip
NAMES = st.sampled_from(["n", "gpu-", "r1c", "a.b_"])
BRACKETS = st.builds("{}[{}]".format, NAMES, st.lists(RANGES, min_size=1, max_size=2).map(",".join))
ENTRIES = st.lists(BRACKETS, min_size=1, max_size=4).map("".join) | st.builds(
    "{}{}".format, NAMES, st.integers(0, 20)
)


@given(st.lists(ENTRIES, min_size=1, max_size=3), st.sampled_from([",", " "]))
def test_the_host_list_parser_agrees_with_scontrol(slurm, entries, separator):
    text = separator.join(entries)
    assert expand_hosts(text) == run("scontrol", "show", "hostnames", text).stdout.split()


ALL_REDUCE = """
    import os, pathlib, sys, time, torch, torch.distributed as dist
    from nshenv.cluster import TorchDistributedEnvironment
    world = TorchDistributedEnvironment().export()
    dist.init_process_group("gloo")
    pathlib.Path(sys.argv[1] + ".up").touch()
    while not all(os.path.exists(other + ".up") for other in sys.argv[2:]):
        time.sleep(0.1)
    total = torch.tensor([world.rank + 1])
    dist.all_reduce(total)
    pathlib.Path(f"{sys.argv[1]}{world.rank}.sum").write_text(str(total.item()))
    dist.destroy_process_group()
"""


def test_all_reduce_from_export_alone_even_uneven_and_in_two_steps_at_once(slurm):
    write(".", {"sum.py": ALL_REDUCE, "layout": "\n".join([NODES[0], NODES[1], NODES[1]])})
    script = f"""
        SLURM_HOSTFILE=layout srun -n3 -m arbitrary {PYTHON} sum.py uneven
        srun -N2 -n2 --overlap {PYTHON} sum.py left right &
        srun -N2 -n2 --overlap {PYTHON} sum.py right left
        wait $!
    """
    slurm.batch(script, "-N2", "--exclusive")
    sums = {
        name: [path.read_text() for path in Path().glob(f"{name}*.sum")]
        for name in ("uneven", "left", "right")
    }
    assert sums == {"uneven": ["6"] * 3, "left": ["3"] * 2, "right": ["3"] * 2}


@pytest.mark.torch
def test_gather_names_the_odd_node_and_a_failing_one_hangs_nobody(slurm):
    for node, version in zip(NODES, ("1.0", "2.0", "1.0"), strict=True):
        dist_info(node, "thing", version)
    code = """
        import os, sys, torch.distributed as dist, nshenv
        from nshenv.cluster import TorchDistributedEnvironment, gather
        sys.path.append(os.environ["SLURMD_NODENAME"])
        world = TorchDistributedEnvironment().export()
        dist.init_process_group("gloo")
        records = gather()
        os.environ["PL_GLOBAL_SEED"] = "abc" if world.rank == 3 else "1"
        failed = [bool(record.problems) for record in gather(strict=True)]
        if world.rank == 1:
            print([record.launcher.rank for record in records], failed, nshenv.diff(*records))
        dist.destroy_process_group()
    """
    write(".", {"gather.py": code, "layout": "\n".join([NODES[0], *NODES])})
    output = slurm.batch(
        f"SLURM_HOSTFILE=layout srun -n4 -m arbitrary {PYTHON} gather.py", "-N3", "--exclusive"
    )
    assert "[0, 2, 3] [False, False, True] 1 significant difference among 3 nodes" in output
    assert "python_packages.thing.version: 127.0.0.1, 127.0.0.3: 1.0; 127.0.0.2: 2.0" in output


@pytest.mark.torch
def test_a_job_requeued_in_the_middle_of_a_save_resumes_from_the_last_complete_one(slurm):
    code = """
        import pathlib, time, torch, torch.distributed.checkpoint as dcp
        from nshenv.cluster import is_requeued, resolve_resume_path
        class Stalling(dcp.FileSystemWriter):
            def finish(self, *args, **kwargs):
                pathlib.Path("saving").touch()
                time.sleep(600)
        state = {"step": torch.tensor(1)}
        if not is_requeued():
            assert resolve_resume_path("checkpoints") is None
            dcp.save({"step": torch.tensor(10)}, checkpoint_id="checkpoints/step_10")
            dcp.save({"step": torch.tensor(20)}, storage_writer=Stalling("checkpoints/step_20"))
        dcp.load(state, checkpoint_id=resolve_resume_path("checkpoints"))
        print("resumed at", state["step"].item())
    """
    job = slurm.submit(f"{PYTHON} {write('.', {'train.py': code}) / 'train.py'}", "--requeue")
    wait_for(Path("saving").exists)
    run("scontrol", "requeue", job)
    slurm.hurry(job)
    output = slurm.finish(job)
    assert "resumed at 10" in output
    assert "Skipping checkpoint checkpoints/step_20: it has no .metadata" in output


def test_a_job_submits_a_job_that_has_none_of_its_state(slurm):
    code = f"""
        import subprocess
        from nshenv.cluster import TorchDistributedEnvironment, clean_env
        TorchDistributedEnvironment().export()
        with clean_env():
            subprocess.run(["sbatch", "--wait", "--wrap", "env > child.env; {CAPTURE} child.json"], check=True)
    """
    write(".", {"parent.py": code})
    slurm.finish(parent := slurm.submit(f"srun {PYTHON} parent.py", "--array=3"))
    (child,) = records("child.json")
    assert (child.launcher, child.slurm.array_job_id, child.slurm.job_id != parent) == (None, None, True)
    inherited = [
        line
        for line in Path("child.env").read_text().splitlines()
        if line.startswith(("SLURM_ARRAY", "SLURM_STEP", "RANK"))
    ]
    assert inherited == []


@pytest.mark.network
def test_a_job_queued_from_a_snapshot_runs_the_old_code(slurm, repo):
    script = f"#!/bin/bash\n{PYTHON} -c 'import net; print(net.VALUE)'\n{CAPTURE} {repo}/../job.json\n"
    commit(
        repo,
        {"pyproject.toml": pyproject("net"), "src/net/__init__.py": "VALUE = 'committed'", "job.sh": script},
    )
    write(repo, {"src/net/__init__.py": "VALUE = 'old'"})
    before = json.loads(cli("capture").stdout)["git"]
    options = ("--parsable", "--hold", "-o", repo.parent / "job.out")
    job = cli(
        "snapshot", "../frozen", "--", "sbatch", *options, "job.sh", env={"PYTHONPATH": repo / "src"}
    ).stdout.strip()
    commit(repo, {"src/net/__init__.py": "VALUE = 'new'"})
    run("scontrol", "release", job)
    slurm.finish(job)
    assert Path("../job.out").read_text().splitlines()[0] == "old"
    assert not changed(nshenv.diff("../job.json", nshenv.EnvironmentConfig(git=before), only="git"))
