"""The cluster helpers, on sample job environments."""

import json
import logging
import os
import socket

import pytest

from nshenv import NshenvError
from nshenv.cluster import (
    TorchDistributedEnvironment,
    clean_env,
    current_job,
    gather,
    is_requeued,
    log_job_info,
)
from support import DATA, write

CASES = {case["name"]: case for case in json.loads((DATA / "schedulers.json").read_text())}
SIX = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def enter(name, **more):
        case = CASES[name]
        monkeypatch.setattr(socket, "gethostname", lambda: case["hostname"])
        files = {variable: str(write(tmp_path, case["files"]) / variable) for variable in case["files"]}
        os.environ.update(case["env"] | files | more)

    return enter


def test_outside_a_job():
    assert (current_job(), is_requeued()) == (None, False)
    TorchDistributedEnvironment().export()
    assert [os.environ[name] for name in SIX if name != "MASTER_PORT"] == ["127.0.0.1", "0", "1", "0", "1"]
    with pytest.raises(NshenvError, match="process group"):
        gather()
    with pytest.raises(NshenvError, match="unknown option skipp"):
        gather(skipp="git")


def test_one_log_line_about_the_job(enter, caplog):
    enter("requeued")
    with caplog.at_level(logging.INFO, "nshenv"):
        log_job_info()
    assert caplog.messages == ["SLURM job 12: name=wrap nodes=1 (n01) tasks=1 partition=main restarts=1"]
    assert is_requeued()


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("batch_script_is_one_process", ("127.0.0.1", 0, 1, 0, 1)),
        ("salloc_shell", ("127.0.0.1", 0, 1, 0, 1)),
        ("uneven_tasks", ("n01", 5, 7, 3, 4)),
        ("real_torchrun_under_srun", ("127.0.0.1", 3, 4, 1, 2)),
        ("lsf_summit_jsrun", ("a01n07", 7, 12, 1, 6)),
        ("lsf_openmpi_fqdn_hostname", ("node15", 9, 16, 1, 4)),
        ("lsf_hydra_pmi", ("node01", 3, 4, 1, 2)),
        ("pbs_pals_polaris", ("x1c0s1b0n0.hsn.example.org", 5, 8, 1, None)),
    ],
)
def test_each_launchers_world_and_exporting_twice(enter, case, expected):
    enter(case)
    first, second = (TorchDistributedEnvironment().export() for _ in range(2))
    assert (
        first.master_addr,
        first.rank,
        first.world_size,
        first.local_rank,
        first.local_world_size,
    ) == expected
    assert repr(first) == repr(second)


def test_the_port_is_shared_by_ranks_and_differs_by_job_element_and_step(enter):
    def port(**changes):
        enter("srun_two_by_two", **{"SLURM_ARRAY_TASK_ID": "0"} | changes)
        return TorchDistributedEnvironment().master_port

    assert port() == port(SLURM_PROCID="0", SLURM_LOCALID="0", SLURMD_NODENAME="n01")
    for name in ("SLURM_JOB_ID", "SLURM_ARRAY_TASK_ID", "SLURM_STEP_ID"):
        ports = {port(**{name: str(number)}) for number in range(200)}
        assert (len(ports), max(ports) < 32768) == (200, True)


def test_presets_are_kept_and_a_conflict_sets_nothing(enter):
    enter("srun_two_by_two", MASTER_ADDR="ib0", MASTER_PORT="1234", RANK="0")
    before = dict(os.environ)
    with pytest.raises(NshenvError, match="RANK=0 where srun has 3"):
        TorchDistributedEnvironment().export(set_cuda_visible_devices=True)
    assert os.environ == before
    TorchDistributedEnvironment().export(overwrite=True)
    assert [os.environ[name] for name in SIX] == ["ib0", "1234", "3", "4", "1", "2"]


def test_without_a_world_size_the_error_says_what_to_set_and_that_works(enter):
    enter("pbs_pals_aurora_no_world_size")
    with pytest.raises(NshenvError, match="set WORLD_SIZE"):
        TorchDistributedEnvironment()
    os.environ["WORLD_SIZE"] = "8"
    assert TorchDistributedEnvironment().export().world_size == 8


@pytest.mark.parametrize(
    ("visible", "index", "narrowed"), [(None, 1, "1"), ("4,6", 1, "6"), ("5", 0, "5"), ("", 1, "")]
)
def test_the_device(enter, visible, index, narrowed):
    enter("srun_two_by_two", **({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}))
    world = TorchDistributedEnvironment().export()
    assert (world.device_index, os.environ.get("CUDA_VISIBLE_DEVICES")) == (index, visible)
    world.export(set_cuda_visible_devices=True)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == narrowed
    assert world.device_index == 0 or not narrowed


@pytest.mark.parametrize("case", CASES)
def test_clean_env_hides_the_job_and_restores_it_after_an_exception(enter, case):
    enter(case, SLURM_CONF="/etc/slurm.conf", SBATCH_ACCOUNT="lab", SUBMITIT_FOLDER="x", MINE="1")
    before = dict(os.environ)
    with pytest.raises(KeyError), clean_env(extra_names=["MINE"]):
        inside = dict(os.environ)
        assert (current_job(), TorchDistributedEnvironment().export().world_size) == (None, 1)
        raise KeyError
    assert os.environ == before
    assert {"SLURM_CONF", "SBATCH_ACCOUNT"} == inside.keys() & {
        "SLURM_CONF",
        "SBATCH_ACCOUNT",
        "SUBMITIT_FOLDER",
        "MINE",
    }
