import json
import os
import socket

import pytest

from support import DATA, at, capture, problems, write

CASES = json.loads((DATA / "schedulers.json").read_text())


def job(**variables):
    os.environ.update(variables)
    return capture(skip=["python_packages", "hardware"], strict=False)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_sample_job_environments(case, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: case["hostname"])
    write(tmp_path, case["files"])
    record = job(**case["env"] | {name: str(tmp_path / name) for name in case["files"]})
    assert record.problems == []
    assert {path: at(record, path) for path in case["expect"]} == case["expect"]


@pytest.mark.parametrize("step", ["-5", "4294967290"])
def test_a_special_step_is_no_launcher(step):
    record = job(SLURM_JOB_ID="1", SLURM_STEP_ID=step, SLURM_STEP_NUM_TASKS="4", SLURM_PROCID="0")
    assert (record.launcher, record.slurm.step_id) == (None, None)


def test_slurms_resources():
    slurm = job(
        SLURM_JOB_ID="1", SLURM_MEM_PER_CPU="100", SLURM_CPUS_ON_NODE="4", SLURM_GPUS_PER_NODE="a100:2,1"
    ).slurm
    assert (slurm.memory_per_node, slurm.gpus_per_node, slurm.is_requeued) == (400 << 20, 3, False)


@pytest.mark.parametrize("hosts", ["n[3-1]", "n[1-", "n[1-999999999]", "a[1-999]b[1-999]"])
def test_a_bad_host_list_costs_only_the_hosts(hosts):
    record = job(SLURM_JOB_ID="1", SLURM_JOB_NODELIST=hosts, SLURM_JOB_NUM_NODES="2")
    assert (list(problems(record)), record.slurm.job_id) == (["slurm.hostnames"], "1")


def test_lsf_matches_long_names_with_short_and_knows_a_restart_only_when_told(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "b.example.invalid")
    lsf = job(LSB_JOBID="1", LSB_HOSTS="c c.example.invalid b a").lsf
    assert (lsf.hostnames, lsf.node, lsf.is_requeued) == (["c", "b", "a"], "1", None)
    assert job(LSB_RESTART="Y").lsf.is_requeued is True


@pytest.mark.parametrize(
    ("variables", "hosts", "tasks"),
    [
        ({"SLURM_JOB_NODELIST": ""}, ["here"], None),
        ({"SLURM_NTASKS_PER_NODE": "4"}, ["here"], [4]),
        ({"SLURM_NTASKS_PER_NODE": "4", "SLURM_JOB_NODELIST": "n[1-2]"}, ["n1", "n2"], [4, 4]),
        ({"SLURM_NTASKS_PER_NODE": "4", "SLURM_JOB_NUM_NODES": "2"}, None, [4, 4]),
        ({"SLURM_NTASKS_PER_NODE": "4", "SLURM_JOB_NUM_NODES": "2", "SLURM_NTASKS": "6"}, None, None),
    ],
)
def test_a_slurm_job_that_tells_little(monkeypatch, variables, hosts, tasks):
    monkeypatch.setattr(socket, "gethostname", lambda: "here")
    record = job(SLURM_JOB_ID="1", **variables)
    assert (record.slurm.hostnames, record.slurm.tasks_per_node, record.problems) == (hosts, tasks, [])
