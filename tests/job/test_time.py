"""Inside a job, nshenv comes back: whatever stalls, forks or has grown large.

No test here measures time. One that would hang fails at the limit of its child process.
"""

import json
import logging
import os
import pickle
import random
import sys
import threading
import zipfile
from pathlib import Path
from typing import Annotated

import pytest

import nshenv
from nshenv._code import code_rule, worktree
from nshenv._storage import documents
from nshenv._system import torch_archive
from nshenv.cluster import resolve_resume_path
from support import DATA, capture, cli, commit, dist_info, fake_git, problems, python, run, write


def restored(record="../run/environment.json"):
    return nshenv.restore(record, "../again", code_only=True)


def git_commands_of_record_run(tmp_path, name):
    log = tmp_path / f"{name}.log"
    os.environ["GIT_TRACE"] = str(log)
    nshenv.record_run(f"../{name}", skip="python_packages")
    del os.environ["GIT_TRACE"]
    return log.read_text().count("built-in: git")


@pytest.mark.slow
def test_the_number_of_git_commands_does_not_grow_with_the_files(repo, tmp_path, caplog):
    write(repo, {"train.py": "edited"})
    few = git_commands_of_record_run(tmp_path, "few")
    write(repo, {f"results/{number}.json": "1" * 3000 for number in range(4000)} | {"z/new.py": "2" * 9000})
    write(repo, {"z/new.yaml": "3" * 9000})
    assert git_commands_of_record_run(tmp_path, "run") == few <= 16
    assert "Too large for the patch (see --max-file-size and --max-patch-size): results/ (" in caplog.text
    assert not restored().matches
    assert [
        Path("../again/code", name).stat().st_size for name in ("train.py", "z/new.py", "z/new.yaml")
    ] == [
        6,
        9000,
        9000,
    ]


@pytest.mark.slow
def test_13000_json_files_are_data_and_are_named(repo, caplog):
    write(repo, {"train.py": "edited", "data/info.json": "{}", "configs/new.json": "{}"})
    before = capture().git.changes_sha256
    write(repo, {f"data/{number % 7}/{number}.json": b"1" * 700 for number in range(13_000)})
    assert nshenv.record_run("../run", timeout=60).git.changes_sha256 == before
    assert "are data and not code (have git ignore them): data/#/#.json (13,000 files)" in caplog.text
    assert restored().matches and Path("../again/code/data/info.json").exists()


@pytest.mark.parametrize(
    ("files", "data_sets"),
    [
        ([f"{n}.json" for n in range(4)], {"#.json": 4}),
        ([f"a/wiki/{name}.json" for name in "wxyz"], {"a/wiki/": 4}),
        ([f"a/wiki/{name}/page.json" for name in "wxyz"], {"a/wiki/": 4}),
        ([f"a/outputs/{name}.json" for name in "wx"] + [f"a/wandb/{name}.json" for name in "yz"], {}),
        ([f"{name}.json" for name in "wxyz"], {}),
        ([f"sweep/{n}.yaml" for n in range(9)], {}),
    ],
)
def test_which_json_files_are_a_data_set(tmp_path, monkeypatch, files, data_sets):
    monkeypatch.setattr(code_rule, "MOST_JSON_FILES", 3)
    found, configs = {}, ["a/config.json", "top.json"]
    rest = code_rule.set_aside_bulk_data([*configs, *files], code_rule.CodeRule(tmp_path), found)
    assert found == data_sets
    assert set(rest) == {*configs, *([] if data_sets else files)}


@pytest.mark.parametrize("cause", ["too many files", "a huge file", "git status stalls"])
@pytest.mark.slow
def test_when_not_all_can_be_read_the_digest_is_unknown_and_the_edit_is_still_saved(
    repo, tmp_path, monkeypatch, caplog, cause
):
    commit(repo, {"weights.bin": b"\0"})
    write(repo, {"train.py": "edited", "a.yaml": "1", "b.yaml": "2"})
    if cause == "too many files":
        monkeypatch.setattr(worktree, "_MOST_UNTRACKED_FILES", 1)
    elif cause == "a huge file":
        os.truncate("weights.bin", (2 << 40) + 99)
    else:
        fake_git(tmp_path / "bin", f'case "$*" in *{repo}*=no) ;; *{repo}*" status "*) sleep 600;; esac')
    record = nshenv.record_run("../run", timeout=6 if "stalls" in cause else 30, skip="python_packages")
    assert (
        record.git.changes_sha256 is None
        and "not all the changed code" in problems(record)["git.changes_sha256"]
    )
    assert "The patch lacks some of the uncommitted changes" in caplog.text
    result = restored()
    assert not result.matches and Path("../again/code/train.py").read_text() == "edited"


@pytest.mark.slow
def test_a_neighbour_that_keeps_rewriting_its_results_costs_neither_patch_nor_snapshot(repo):
    write(repo, {"train.py": "edited", "results/metrics.json": "0"})
    done, fleeting = threading.Event(), repo / "results/gone.json"

    def rewrite():
        while not done.wait(0.002):
            Path(repo, "results/metrics.json").write_text(json.dumps(random.random()))
            if fleeting.exists():
                fleeting.unlink()
            else:
                fleeting.write_text("1")

    neighbour = threading.Thread(target=rewrite)
    neighbour.start()
    try:
        for number in range(10):
            nshenv.record_run(f"../run{number}", skip="python_packages")
        snapshot = nshenv.CodeSnapshot("../frozen").path
    finally:
        done.set()
        neighbour.join()
    assert all("+edited" in Path(f"../run{number}/environment.patch").read_text() for number in range(10))
    assert restored("../run9/environment.json").matches
    nshenv.save(capture(git_root=snapshot).model_copy(update={"snapshot": None}), "../frozen.json")
    again = nshenv.restore(
        "../frozen.json", "../thawed", code_only=True, patch=snapshot / ".nshenv/changes.patch"
    )
    assert (again.code / "results/metrics.json").read_text() == (
        snapshot / "results/metrics.json"
    ).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("change", ["rewritten", "deleted"])
def test_a_large_tracked_binary_is_left_out_by_its_size(repo, change):
    commit(repo, {"weights.bin": b"\0" * (120 << 20)})
    if change == "rewritten":
        os.truncate("weights.bin", 121 << 20)
    else:
        os.remove("weights.bin")
    write(repo, {"train.py": "edited"})
    code = """
        import nshenv, tracemalloc
        nshenv.EnvironmentConfig.from_current_environment(skip="git")
        tracemalloc.start()
        nshenv.record_run("../run")
        print(tracemalloc.get_traced_memory()[1] >> 20)
    """
    finished = run(sys.executable, "-c", code.replace("\n        ", "\n"))
    assert int(finished.stdout) < 20 and "Too large for the patch" in finished.stderr
    header, _, body = Path("../run/environment.patch").read_text().partition("\n")
    assert "weights.bin" in header and "weights.bin" not in body and "+edited" in body


@pytest.mark.slow
def test_forks_in_another_thread_hold_no_capture_up(repo):
    """As a data loader's persistent workers do, the forks inherit whatever pipes are open, and stay."""
    write(repo, {"train.py": "edited"})
    code = """
        import os, sys, threading, time, warnings, nshenv
        warnings.simplefilter("ignore")
        sys.setswitchinterval(0.0002)
        held, release = os.pipe()
        records = [nshenv.record_run("../warm")]
        thread = threading.Thread(target=lambda: records.extend(nshenv.record_run(f"../run{n}") for n in range(3)))
        thread.start()
        workers = []
        while thread.is_alive():
            if len(workers) < 300:
                workers.append(os.fork())
                if not workers[-1]:
                    os.close(release)
                    os.read(held, 1)
                    os._exit(0)
            time.sleep(0.003)
        os.close(release)
        for worker in workers:
            os.waitpid(worker, 0)
        print(len(workers) > 20, [record.problems for record in records])
    """
    assert python(code, timeout=120) == "True [[], [], [], []]"
    assert all("+edited" in Path(f"../run{number}/environment.patch").read_text() for number in range(3))


def test_a_stalled_metadata_file_costs_its_package_alone(repo, tmp_path, monkeypatch, dead_mount):
    for name in ("stalled", "piped", "sound"):
        dist_info(tmp_path / "site", name, "1.0")
    for name, make in (("stalled", lambda path: path.symlink_to(dead_mount / "x")), ("piped", os.mkfifo)):
        metadata = tmp_path / "site" / f"{name}-1.0.dist-info" / "METADATA"
        metadata.unlink()
        make(metadata)
    monkeypatch.syspath_prepend(tmp_path / "site")
    record = capture(strict=False, timeout=3)
    assert set(problems(record)) == {"python_packages.stalled", "python_packages.piped"}
    assert "time limit" in problems(record)["python_packages.stalled"]
    assert record.python_packages["sound"].version == "1.0" and record.git.commit_hash


@pytest.mark.slow
def test_a_run_directory_on_a_dead_mount_is_a_warning(repo, dead_mount, caplog):
    record = nshenv.record_run(dead_mount / "run", timeout=1)
    assert record.python_version and "hardware.disk_free" in problems(record)
    assert "The run goes on without its environment record: there was no answer" in caplog.text


@pytest.mark.slow
def test_earlier_records_that_are_pipes_or_stalled_are_passed_over(repo, dead_mount, caplog):
    nshenv.record_run("../run", seed=1)
    os.mkfifo("../run/environment_v1.json")
    os.symlink(dead_mount / "x", "../run/environment_v2.json")
    with pytest.raises(nshenv.MismatchError, match="seed: 1 -> 2"):
        nshenv.record_run("../run", seed=2, on_drift="error", timeout=4)
    assert (
        "environment_v1.json, is passed over" in caplog.text
        and "environment_v2.json, is passed" in caplog.text
    )
    assert nshenv.load("../run/environment_v3.json").seed == 2


@pytest.mark.slow
def test_a_stalled_lock_record_or_checkpoint_is_refused(dead_mount, monkeypatch):
    with pytest.raises(nshenv.NshenvError, match=r"env\.lock: it gave no answer"):
        nshenv.record_run("run", lock=dead_mount / "env.lock", timeout=0.5)
    monkeypatch.setattr(documents, "PATIENCE", 0.1)
    monkeypatch.setattr("nshenv.cluster._resume.PATIENCE", 0.1)
    with pytest.raises(nshenv.NshenvError, match="gave no answer"):
        nshenv.load(dead_mount / "environment.json")
    os.symlink(dead_mount / "x", "last.ckpt")
    with pytest.raises(nshenv.NshenvError, match="cannot look for checkpoints"):
        resolve_resume_path(".")


@pytest.mark.slow
def test_a_named_pipe_is_refused_or_passed_over_unless_a_record_comes_through_it(caplog):
    record = DATA / "formats/record-1.json"
    write(
        ".",
        {
            "nodes/a.json": record.read_bytes(),
            "nodes/b.json": record.read_bytes(),
            "c/step_1/.metadata": "N.",
        },
    )
    for pipe in (
        "pipe.json",
        "nodes/c.json",
        "c/step_2.ckpt",
        "c/step_3/.metadata",
        "c/checkpoint-4/trainer_state.json",
    ):
        os.makedirs(os.path.dirname(pipe) or ".", exist_ok=True)
        os.mkfifo(pipe)
    assert "nothing is being written to it" in cli("show", "pipe.json", status=2).stderr
    assert not nshenv.diff("nodes")
    assert resolve_resume_path("c") == Path("c/step_1") and caplog.text.count("Skipping checkpoint") == 3
    script = f'cat {record} > pipe.json & "$0" -m nshenv diff pipe.json <(sleep 3; cat {record})'
    assert "No significant" in run("bash", "-c", script, sys.executable).stdout


def test_a_users_reader_that_never_returns_costs_its_own_field():
    never = threading.Event()

    class Lab(nshenv.EnvironmentConfig):
        stuck: Annotated[str | None, nshenv.Kind.INPUTS, nshenv.ReadBy(never.wait)] = None
        after: Annotated[str | None, nshenv.Kind.INPUTS, nshenv.ReadBy(lambda: "read")] = None

    record = Lab.from_current_environment(timeout=2, skip="python_packages")
    never.set()
    assert (list(problems(record)), record.after) == (["stuck"], "read")


def test_a_process_that_may_start_no_thread_is_still_recorded(repo, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    write(repo, {"train.py": "edited"})
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert nshenv.record_run("../run").problems == [] and os.path.exists("../run/environment.patch")


@pytest.mark.slow
@pytest.mark.parametrize("ballast", ["many values", "a large buffer"])
def test_a_large_checkpoint_is_read_without_following_each_opcode(monkeypatch, caplog, ballast):
    caplog.set_level(logging.WARNING)
    record = nshenv.load(DATA / "formats/record-1.json")
    big = list(range(100_000, 1_100_000)) if ballast == "many values" else "x" * (300 << 20)
    content = {
        "global_step": 7,
        "pytorch-lightning_version": "2",
        "loops": {},
        "state": big,
        "optimizer_states": [],
    }
    kept = {"nshenv_record": f"nshenv-record:{record.model_dump_json()}"}
    if ballast == "a large buffer":
        kept = {"environment": record.model_dump(mode="json")}
    with zipfile.ZipFile("last.ckpt", "w") as archive:
        archive.writestr("last/data.pkl", pickle.dumps(content | kept, protocol=2))
    followed, opcodes = [], torch_archive.opcodes
    monkeypatch.setattr(
        torch_archive, "opcodes", lambda path: (followed.append(1) or item for item in opcodes(path))
    )
    assert resolve_resume_path(".") == Path("last.ckpt")
    assert nshenv.load("last.ckpt") == record
    assert len(followed) < 50_000


def test_a_pipe_in_place_of_a_tracked_file_counts_as_its_deletion(repo):
    os.remove("train.py")
    deleted = capture().git.changes_sha256
    os.mkfifo("train.py")
    assert capture().git.changes_sha256 == deleted
