import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

import nshenv
from support import changed, cli, dist_info, run, write


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "site")
    return lambda name: dist_info(tmp_path / "site", name, "1.0")


@pytest.mark.slow
def test_each_attempt_has_its_own_files_and_drift_is_a_warning(repo, caplog):
    write(repo, {"train.py": "edited"})
    first = nshenv.record_run("runs/1", seed=1)
    write(
        repo,
        {
            "runs/1/metrics.json": "{}",
            "runs/2/requirements_frozen.txt": "# Written by nshenv",
            "runs/2/config.yaml": "a: 1",
        },
    )
    nshenv.record_run("runs/1", seed=1)
    assert caplog.messages == []
    nshenv.record_run("runs/1", seed=2)
    assert "[numerics] seed: 1 -> 2" in caplog.text
    nshenv.record_run("runs/1", seed=3, on_drift="ignore", patch=False)
    assert len(caplog.messages) == 1
    assert nshenv.load("runs/1/environment.json") == first
    assert {"environment.patch", "environment_v2.patch", "requirements_frozen_v3.txt"} < set(
        os.listdir("runs/1")
    )
    assert f"pytest=={pytest.__version__}\n" in Path("runs/1/requirements_frozen.txt").read_text()
    assert changed(nshenv.diff("runs/1")) == {"seed": [1, 1, 2, 3]}


@pytest.mark.slow
def test_a_refused_attempt_is_recorded_and_is_no_baseline(install):
    nshenv.record_run("run")
    info = install("late")
    for _ in range(2):
        with pytest.raises(nshenv.NshenvError, match=r"python_packages\.late\.version: \(none\) -> 1\.0"):
            nshenv.record_run("run", on_drift="error")
    run("rm", "-r", info)
    nshenv.record_run("run", on_drift="error")
    assert "environment_v1 (refused), environment_v2 (refused): 1.0" in cli("diff", "run", status=1).stdout


@pytest.mark.slow
def test_a_broken_lock_always_stops_every_rank_and_only_rank_0_writes(install):
    nshenv.write_lock("env.lock")
    os.environ.update(RANK="1", WORLD_SIZE="2")
    assert nshenv.record_run("run", lock="env.lock") is None
    install("late")
    for rank in (1, 0):
        assert not os.path.exists("run")
        with pytest.raises(nshenv.NshenvError, match="late"):
            nshenv.record_run("run", lock="env.lock", on_drift="ignore", rank=rank)
    with pytest.raises(nshenv.NshenvError, match="No such file"):
        nshenv.record_run("run", lock="missing.lock")


@pytest.mark.slow
def test_other_ranks_stop_for_drift_but_not_for_their_own_seed(install):
    record = nshenv.record_run("run", seed=0)
    record.captured_at -= timedelta(days=1)
    nshenv.save(record, "run/environment.json", overwrite=True)
    nshenv.record_run("run", seed=1, rank=1, on_drift="error")
    install("late")
    with pytest.raises(nshenv.NshenvError, match="late"):
        nshenv.record_run("run", seed=1, rank=1, on_drift="error")


@pytest.mark.slow
@pytest.mark.parametrize("started_late", [False, True])
def test_a_late_rank_does_not_take_rank_0s_record_for_the_attempt_before(repo, install, started_late):
    if started_late:
        os.environ.update(SLURM_JOB_ID="1", SLURM_STEP_ID="0", SLURM_STEP_NUM_TASKS="2")
    record = nshenv.record_run("../run", rank=0)
    if started_late:
        record.captured_at -= timedelta(days=1)
        nshenv.save(record, "../run/environment.json", overwrite=True)
    write(repo, {"arguments.json": "{}"})
    install("odd")
    assert nshenv.record_run("../run", rank=1, on_drift="error") is None
    nshenv.record_run("../run", rank=0)
    with pytest.raises(nshenv.NshenvError, match=r"1 significant difference.*\n.*odd"):
        nshenv.record_run("../run", rank=1, on_drift="error")


@pytest.mark.slow
def test_a_rank_behind_a_wrapper_script_knows_this_attempt_too(repo):
    record = f"""{sys.executable} -c 'import nshenv; nshenv.record_run("../run", on_drift="error")'"""
    run(
        "bash",
        "-ec",
        f"RANK=0 {record}; echo a: 1 > new.yaml; sleep 2; {record}; true",
        env={"RANK": 1, "WORLD_SIZE": 2},
    )
    assert [path.name for path in Path("../run").glob("environment*.json")] == ["environment.json"]


def test_an_attempt_without_git_does_not_hide_a_change_of_code(repo, caplog, monkeypatch):
    nshenv.record_run("../run")
    write(repo, {"train.py": "edited"})
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "/nonexistent")
        nshenv.record_run("../run", on_drift="error")
    assert "git, which this attempt could not read" in caplog.text
    with pytest.raises(nshenv.NshenvError, match=r"an earlier attempt(.|\n)*\(in train\.py\)"):
        nshenv.record_run("../run", on_drift="error")


def test_a_tilde_is_the_home_folder_and_submitits_local_ranks_are_known(tmp_path):
    os.environ.update(HOME=str(tmp_path / "home"), SUBMITIT_LOCAL_GLOBALRANK="1")
    assert nshenv.record_run("~/run") is None
    assert nshenv.record_run("~/run", rank=0).base_dir == tmp_path / "home/run"
    assert os.listdir() == ["home"]


@pytest.mark.slow
def test_an_unwritable_folder_and_a_damaged_earlier_record_are_warnings(caplog):
    write(".", {"file": "", "run/environment.json": "{"})
    assert nshenv.record_run("file/run").python_version == sys.version
    nshenv.record_run("run", on_drift="error")
    assert ["without its environment record" in caplog.messages[0], "truncated" in caplog.messages[1]] == [
        True,
        True,
    ]
    assert Path("run/environment.json").read_text() == "{"


def test_a_wrong_policy_is_refused():
    with pytest.raises(nshenv.NshenvError, match="on_drift"):
        nshenv.record_run("run", on_drift="raise")


@pytest.mark.slow
def test_sixteen_racing_processes_lose_and_garble_nothing(repo):
    write(repo, {"train.py": "edited"})
    code = """if True:
        import sys, nshenv
        record = nshenv.record_run, nshenv.EnvironmentConfig.from_current_environment()
        print(flush=True)
        sys.stdin.read()
        try:
            nshenv.save(record[1], "../contested.json")
            print("won")
        except nshenv.NshenvError:
            pass
        nshenv.record_run("../run", seed=int(sys.argv[1]), on_drift="ignore")
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen([sys.executable, "-c", code, str(seed)], **pipes) for seed in range(16)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    assert sorted((racer.stdout.read(), racer.wait()) for racer in racers) == [(b"", 0)] * 15 + [
        (b"won\n", 0)
    ]
    assert sorted(nshenv.load(path).seed for path in Path("../run").glob("*.json")) == list(range(16))
    assert len(os.listdir("../run")) == 16 * 4


def test_code_drift_names_the_files(repo):
    nshenv.record_run("run")
    write(repo, {"results.json": "{}", "plot.png": "", "wandb/config.yaml": "a: 1", "secrets.yaml": "a: 1"})
    with pytest.raises(nshenv.NshenvError, match=r"\(in results\.json\)\nThe job was not started"):
        nshenv.record_run("run", on_drift="error", rank="0")


def test_a_url_is_not_taken_for_a_folder(caplog):
    nshenv.record_run("s3://bucket/run")
    assert ("local folders only" in caplog.text, os.listdir()) == (True, [])


def test_hugging_faces_local_rank_of_minus_one_is_a_lone_process(repo):
    os.environ["LOCAL_RANK"] = "-1"
    assert nshenv.record_run("../run", skip="python_packages") == nshenv.load("../run/environment.json")
