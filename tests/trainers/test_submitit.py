"""Each test submits from a script of its own, as a user does."""

import os
import sys
from pathlib import Path

import pytest
import submitit

import nshenv
from nshenv.submitit import submit
from support import commit, dist_info, run, wait_for, write

WORK = """
    import os, pathlib, time, submitit
    CODE = "frozen"

    def add(a, b):
        return a + b, CODE, os.getcwd()

    def step(name, waits):
        with open("steps.log", "a") as log:
            print(name, file=log)
        if waits and not os.environ.get("SLURM_RESTART_COUNT"):
            pathlib.Path("waiting").touch()
            time.sleep(600)
        return name, CODE

    class Counter(submitit.helpers.Checkpointable):
        count = 0
        def __call__(self, end):
            results = []
            while self.count < end:
                self.count += 1
                results.append(step(self.count, waits=self.count == 2))
            return results
"""


@pytest.fixture
def project(repo):
    commit(repo, {"work.py": WORK, ".gitignore": "__pycache__"})
    os.environ["PYTHONPATH"] = str(repo.parent / "site")
    return repo


def submitted(statement, cluster="slurm"):
    """Jobs on SLURM are held, so that the test can change things while they are queued."""
    code = f"""
        import submitit, work
        from nshenv.submitit import map_array, submit
        executor = submitit.AutoExecutor("logs/%j", cluster={cluster!r})
        executor.update_parameters(timeout_min=60, slurm_additional_parameters={{"hold": True}})
        jobs = {statement}
        assert all(type(job).__module__.startswith("submitit.") for job in jobs)
        print(*(job.job_id for job in jobs))
    """
    ids = run(sys.executable, write("..", {"project/submit.py": code}) / "project/submit.py").stdout.split()
    return [submitit.SlurmJob(Path("logs/%j").absolute(), job_id) for job_id in ids]


def release(job):
    write(".", {"work.py": "raise SystemExit('the live code ran')"})
    run("scontrol", "release", job.job_id.partition("_")[0])


def result(job):
    wait_for(job.paths.result_pickle.exists)
    return job.result()


SEQUENCE = "s := submitit.helpers.FunctionSequence()) is None or s.add(work.step, 1, False) or s.add(work.step, 2, True"


@pytest.mark.parametrize(
    ("statement", "expected", "steps"),
    [
        ("[submit(executor, work.Counter(), 3)]", [(3, "frozen")], "1 2 3"),
        (f"({SEQUENCE}) or [submit(executor, s)]", [(1, "frozen"), (2, "frozen")], "1 2 2"),
    ],
    ids=["Checkpointable", "FunctionSequence"],
)
def test_a_preempted_job_goes_on_in_the_frozen_code(slurm, project, statement, expected, steps):
    (job,) = submitted(statement)
    release(job)
    wait_for(Path("waiting").exists)
    run("scancel", "--signal=USR2", job.job_id)
    slurm.hurry(job.job_id)
    assert (result(job), Path("steps.log").read_text().split()) == (expected, steps.split())
    attempts = sorted(Path("logs/nshenv", job.job_id).glob("*.json"))
    assert [nshenv.load(path).slurm.restart_count for path in attempts] == [0, 1]
    assert not nshenv.diff(*attempts)


def test_an_array_shares_one_snapshot_and_works_with_submitits_helpers(slurm, project, capsys):
    jobs = submitted("map_array(executor, work.add, [1, 2], [10, 20])")
    release(jobs[0])
    results = [job.result() for job in submitit.helpers.as_completed(jobs, timeout=120, poll_frequency=0.2)]
    assert sorted(results) == [(11, "frozen", str(project)), (22, "frozen", str(project))]
    submitit.helpers.monitor_jobs(jobs, poll_frequency=0.2, test_mode=True)
    assert "All jobs finished" in capsys.readouterr().out
    assert len(os.listdir("logs/nshenv/snapshots")) == 1
    assert [nshenv.load(f"logs/nshenv/{job.job_id}/environment.json").slurm.job_id for job in jobs] == [
        job.job_id for job in jobs
    ]


@pytest.mark.parametrize("path", ["python_packages.late.version", "git.changes_sha256"])
def test_a_job_whose_environment_changed_in_the_queue_fails_at_once_with_the_diff(slurm, project, path):
    (job,) = submitted("[submit(executor, work.step, 1, False)]")
    if path.startswith("git"):
        write(next(Path("logs/nshenv/snapshots").iterdir()), {"work.py": "tampered"})
    else:
        dist_info(project.parent / "site", "late", "1.0")
    release(job)
    with pytest.raises(submitit.core.utils.FailedJobError, match=path):
        result(job)
    assert not os.path.exists("steps.log")


@pytest.mark.slow
def test_the_local_executor_with_a_lock(project):
    nshenv.write_lock("env.lock")
    (job,) = submitted("[submit(executor, work.add, 1, 2, lock='env.lock')]", cluster="local")
    assert result(job) == (3, "frozen", str(project))
    assert nshenv.load(f"logs/nshenv/{job.job_id}/environment.json").snapshot.modules == [
        "submit",
        "train",
        "work",
    ]


@pytest.mark.slow
def test_a_batch_which_submits_only_when_its_block_ends(project):
    code = """
        import pathlib, submitit, work
        from nshenv.submitit import submit
        executor = submitit.LocalExecutor("logs")
        with executor.batch():
            job = submit(executor, work.add, 1, 2)
            pathlib.Path("work.py").write_text("raise SystemExit('the live code ran')")
        print(job.result()[1])
    """
    assert run(sys.executable, write(".", {"submit.py": code}) / "submit.py").stdout == "frozen\n"


def test_wrong_arguments_are_refused_before_anything_is_submitted(project):
    executor = submitit.LocalExecutor("logs")
    with pytest.raises(nshenv.NshenvError, match=r"functools\.partial"):
        submit(executor, print, end="")
    with pytest.raises(nshenv.NshenvError, match="an executor, then a function"):
        submit(print, executor)
    assert not os.path.exists("logs/nshenv")


@pytest.mark.slow
def test_a_module_may_extend_the_path_and_a_job_can_find_its_frozen_files(project, tmp_path):
    dist_info(tmp_path / "vendored", "extra", "1.0")
    module = f"""
        import sys, nshenv
        sys.path.append({str(tmp_path / "vendored")!r})
        def read():
            return (nshenv.EnvironmentSnapshotConfig.from_current_environment().snapshot_dir / "c.yaml").read_text()
    """
    script = """
        import pathlib, sys, submitit, reader
        from nshenv.submitit import submit
        executor = submitit.LocalExecutor("logs")
        executor.update_parameters(timeout_min=10, setup=["while [ ! -e go ]; do sleep 0.1; done"])
        command = submitit.helpers.CommandFunction([sys.executable, "-m", "train"], verbose=False)
        jobs = submit(executor, reader.read), submit(executor, command)
        for name in ("c.yaml", "train.py", "go"):
            pathlib.Path(name).write_text("print('live')")
        print(*(job.result() for job in jobs))
    """
    write(project, {"reader.py": module, "go.py": script, "c.yaml": "frozen"})
    assert run(sys.executable, "go.py").stdout == "frozen one\n"
