"""The cluster helpers, on sample job environments."""

import json
import logging
import os
import socket

import pytest

from nshenv import EnvironmentContainerConfig, EnvironmentLauncherConfig, NshenvError, record_run
from nshenv._probes import host
from nshenv.cluster import (
    TorchDistributedEnvironment,
    clean_env,
    current_job,
    gather,
    is_requeued,
    log_job_info,
)
from support import DATA, python, write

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


POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
ONE_TASK = {
    "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0",
    "SLURM_STEP_NODELIST": "n1", "SLURM_STEP_TASKS_PER_NODE": "1", "SLURMD_NODENAME": "n1",
}  # fmt: skip
FIFTH = {"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "n0"}
ALONE = {"RANK": "0", "WORLD_SIZE": "1"}
DEEPSPEED = {**FIFTH, "LOCAL_RANK": "1", "LOCAL_SIZE": "4", "CROSS_RANK": "1", "CROSS_SIZE": "2"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (FIFTH | POD, ("env", 5, 8, 0, None)),
        (FIFTH | POD | {"RANK": "0", "MASTER_ADDR": "localhost"}, ("env", 0, 8, 0, None)),
        (FIFTH | POD | {"MASTER_ADDR": "localhost"}, ("env", 5, 8, 5, 8)),
        (ALONE | {"PMI_RANK": "0", "PMI_SIZE": "1"}, ("env", 0, 1, 0, 1)),
        (DEEPSPEED, ("deepspeed", 5, 8, 1, 4)),
        (DEEPSPEED | ONE_TASK, ("deepspeed", 5, 8, 1, 4)),
        (FIFTH | ONE_TASK | {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}, ("env", 5, 8, 1, 4)),
        (ONE_TASK | {"PMI_RANK": "1", "PMI_SIZE": "2"}, ("pmi", 1, 2, 1, 2)),
        (ONE_TASK | {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.7.0"}, ("srun", 0, 1, 0, 1)),
        (
            {"PMI_RANK": "3", "PMI_SIZE": "4", "FLUX_TASK_LOCAL_ID": "1", "MASTER_ADDR": "n0"},
            ("pmi", 3, 4, 1, None),
        ),
        ({"PMIX_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}, ("pmix", 1, 2, 1, 2)),
    ],
)
def test_launchers_that_tell_little(variables, expected):
    os.environ.update(variables)
    name = EnvironmentLauncherConfig.from_current_environment().name
    world = TorchDistributedEnvironment().export()
    assert (name, world.rank, world.world_size, world.local_rank, world.local_world_size) == expected
    with clean_env():
        assert EnvironmentLauncherConfig.from_current_environment() is None


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        (FIFTH, "LOCAL_RANK"),
        (FIFTH | {"LOCAL_RANK": "-1"}, "LOCAL_RANK"),
        (POD | {"PMI_RANK": "1", "PMI_SIZE": "2"}, "LOCAL_RANK"),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, "LOCAL_RANK"),
        ({"PMIX_RANK": "0"}, "WORLD_SIZE"),
        ({"ALPS_APP_PE": "0"}, "WORLD_SIZE"),
        ({"PMI_FD": "5"}, "RANK"),
    ],
)
def test_signs_of_a_launcher_are_never_a_silent_world_of_one(variables, wanted):
    os.environ.update(variables)
    with pytest.raises(NshenvError, match=f"set {wanted} "):
        TorchDistributedEnvironment()


@pytest.mark.parametrize(
    ("name", "task", "rank", "local_rank", "writes"),
    [
        ("a", None, None, None, True),
        ("b", None, None, None, False),
        ("c", None, 3, None, False),
        ("b", "3", 2, 1, False),
    ],
)
def test_lsfs_rank_file(tmp_path, monkeypatch, name, task, rank, local_rank, writes):
    monkeypatch.setattr(socket, "gethostname", lambda: f"{name}.example.org")
    os.environ.update(
        LSB_JOBID="9", LSB_DJOB_RANKFILE=str(write(tmp_path, {"ranks": "a\nb\nb\nc\n"}) / "ranks")
    )
    os.environ.update({"LSF_PM_TASKID": task} if task else {})
    job = current_job()
    assert (job.hostnames, job.global_rank, job.local_rank) == (["a", "b", "c"], rank, local_rank)
    record_run("run", skip="python_packages")
    assert os.path.exists("run/environment.json") is writes


def test_on_rocm_each_rank_gets_its_own_gpu(enter):
    enter("srun_two_by_two", HIP_VISIBLE_DEVICES="4,5,6,7")
    TorchDistributedEnvironment().export(set_cuda_visible_devices=True)
    assert (os.environ["HIP_VISIBLE_DEVICES"], os.environ["CUDA_VISIBLE_DEVICES"]) == ("5", "5")


def test_a_pod_is_named_from_local_facts(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "NAMESPACE_FILE", write(tmp_path, {"namespace": "lab"}) / "namespace")
    os.environ.update(POD)
    container = EnvironmentContainerConfig.from_current_environment()
    assert (container.pod, container.namespace) == (socket.gethostname(), "lab")
    os.environ.update(POD_NAME="job-worker-0", POD_NAMESPACE="vision")
    container = EnvironmentContainerConfig.from_current_environment()
    assert (container.pod, container.namespace) == ("job-worker-0", "vision")


@pytest.mark.parametrize("prefix", ["PMI", "HOROVOD", "MV2_COMM_WORLD"])
@pytest.mark.parametrize("rank", ["0", "3"])
def test_a_preset_world_of_one_does_not_hide_a_launcher(prefix, rank):
    os.environ.update(ALONE | {f"{prefix}_RANK": rank, f"{prefix}_SIZE": "4"})
    for more in ({}, {"MASTER_ADDR": "localhost"}):
        os.environ.update(more)
        with pytest.raises(NshenvError, match=r"already set: .*WORLD_SIZE=1 where \w+ has 4"):
            TorchDistributedEnvironment().export()
    TorchDistributedEnvironment().export(overwrite=True)
    assert [os.environ[name] for name in SIX[2:]] == [rank, "4", rank, "4"]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"LOCAL_RANK": "5"}, "local rank 5 lies outside a world of 2"),
        ({"LOCAL_RANK": "-2"}, "local rank -2 lies outside"),
        ({"LOCAL_WORLD_SIZE": "3"}, "local world size of 3 does not fit"),
        ({"LOCAL_WORLD_SIZE": "1"}, "local world size of 1 does not fit local rank 1"),
        ({"MASTER_PORT": "99999"}, "MASTER_PORT=99999 is not a port"),
        ({"MASTER_PORT": "-1"}, "MASTER_PORT=-1 is not a port"),
        ({"WORLD_SIZE": "1", "RANK": "0", "PMIX_RANK": "3"}, "rank 3 lies outside a world of 1"),
    ],
)
def test_impossible_values_are_errors(variables, message):
    os.environ.update({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"} | variables)
    with pytest.raises(NshenvError, match=message):
        TorchDistributedEnvironment()


@pytest.mark.parametrize(
    ("variables", "local_rank"), [({}, "0"), (ALONE, "0"), (FIFTH | {"MASTER_ADDR": "localhost"}, "5")]
)
def test_a_local_rank_of_minus_one_is_unset(variables, local_rank):
    os.environ.update(variables, LOCAL_RANK="-1")
    TorchDistributedEnvironment().export()
    assert os.environ["LOCAL_RANK"] == local_rank


@pytest.mark.slow
def test_resuming_imports_no_pydantic_and_its_command_no_model():
    code = """
        import sys, nshenv.cluster
        print(nshenv.cluster.resolve_resume_path("."), "pydantic" in sys.modules)
        from nshenv._cli.app import run_program
        print(run_program(["resume", "."]), "pydantic" in sys.modules)
    """
    assert python(code).splitlines() == ["None False", "1 False"]
