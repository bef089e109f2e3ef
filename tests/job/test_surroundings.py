"""The odd surroundings of a job: a full disk, no working directory, closed streams, hooks and look-alikes."""

import json
import os
import sys
from pathlib import Path

import pytest

import nshenv
from support import BIN, capture, cli, commit, git, problems, python, run, tree, write


def fill(disk, leaving):
    with open(disk / "filler", "wb", buffering=0) as file:
        os.posix_fallocate(file.fileno(), 0, os.statvfs(disk).f_bavail * os.statvfs(disk).f_frsize - leaving)


def test_on_a_full_disk_the_old_record_and_patch_stay_a_pair(repo, small_disk):
    write(repo, {"train.py": "first"})
    cli("capture", "-o", small_disk / "run.json")
    fill(small_disk, leaving=200_000)
    before = tree(small_disk)
    write(repo, {"train.py": "second\n" * 50_000})
    assert "No space left" in cli("capture", "-o", small_disk / "run.json", "--force", status=2).stderr
    assert tree(small_disk) == before


def test_a_patch_that_the_disk_cannot_hold_does_not_cost_the_record(repo, small_disk, caplog):
    fill(small_disk, leaving=200_000)
    write(repo, {"train.py": "second\n" * 50_000})
    nshenv.record_run(small_disk / "run")
    assert sorted(os.listdir(small_disk / "run")) == [
        "environment.code.zip",
        "environment.json",
        "requirements_frozen.txt",
    ]
    assert "not saved as a patch: cannot write" in caplog.text


@pytest.mark.slow
def test_a_deleted_working_directory(repo, tmp_path):
    script = """
        import os, sys, nshenv
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        sys.path.append("relative")
        print(nshenv.record_run("lost").cwd, nshenv.record_run(sys.argv[1]).git.is_dirty)
    """
    write(repo, {"job.py": script})
    finished = run(sys.executable, "job.py", tmp_path / "run")
    assert finished.stdout == "None True\n" and "goes on without its environment record" in finished.stderr
    record = nshenv.load(tmp_path / "run/environment.json")
    assert list(problems(record)) == ["cwd"] and (tmp_path / "run/environment.patch").exists()


@pytest.mark.slow
def test_closed_standard_streams(repo):
    write(repo, {"train.py": "edited"})
    run("sh", "-c", '"$0" capture -o ../a.json <&- >&- 2>&-', BIN / "nshenv")
    python("import os, nshenv; os.closerange(0, 3); nshenv.record_run('..', filename='b.json')")
    for name in "ab":
        assert (
            nshenv.load(f"../{name}.json").problems == []
            and "+edited" in Path(f"../{name}.patch").read_text()
        )


@pytest.mark.slow
def test_neither_the_users_git_module_nor_a_hook_runs(repo, tmp_path):
    commit(repo, {"git.py": "open('../ran', 'w')", "job.py": "import nshenv; nshenv.record_run('../run')"})
    for hook in ("post-index-change", "post-checkout", "reference-transaction"):
        (write(tmp_path / "hooks", {hook: f"#!/bin/sh\ntouch {tmp_path}/ran"}) / hook).chmod(0o755)
    git(repo, "config", "--global", "core.hooksPath", tmp_path / "hooks")
    write(repo, {"train.py": "edited"})
    run(sys.executable, "job.py")
    assert nshenv.restore("../run/environment.json", "../again", code_only=True).matches
    assert not (tmp_path / "ran").exists()
    git(repo, "add", "train.py")
    assert (tmp_path / "ran").exists()


def test_empty_configs_and_json_that_starts_like_ours_are_code(repo):
    files = {"configs/logger/none.yaml": "", "empty.json": "", "requirements.txt": ""}
    files |= {"schema.json": json.dumps({"$defs": {}}), "log.json": json.dumps({"changes": ["lr"]})}
    write(repo, files)
    nshenv.record_run("../run")
    code = nshenv.restore("../run/environment.json", "../again", code_only=True).code
    assert tree(code) == tree(nshenv.CodeSnapshot("../frozen")) == tree(repo)


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["> env.json", "| tee env.json > /dev/null"])
def test_the_file_that_a_capture_is_printed_into_is_not_code(repo, redirection):
    write(repo, {"data.lock": ""})
    run("sh", "-c", f'"$0" capture {redirection}', BIN / "nshenv")
    assert nshenv.load("env.json").git.changes_sha256 is None


def test_two_runs_of_one_script_name_one_disk(repo):
    paths = {capture(base_dir=folder).hardware.disk_path for folder in ("runs/a", "runs", ".")}
    assert paths | {nshenv.record_run("runs/a").hardware.disk_path for _ in range(2)} == paths
    assert len(paths) == 1 and os.path.ismount(*paths)


@pytest.mark.slow
def test_torchs_threads_are_those_of_the_thread_that_calls():
    code = """
        import ctypes, nshenv, torch
        torch.get_num_threads()
        library = next(line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line)
        ctypes.CDLL(library).omp_set_num_threads(7)
        print(torch.get_num_threads(), nshenv.record_run("run").torch.num_threads)
    """
    assert python(code) == "7 7"
