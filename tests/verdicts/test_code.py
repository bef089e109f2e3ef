"""An edit to the code is a difference wherever it hides, and an error of nshenv's own is told from bad input."""

import os
from pathlib import Path

import pytest

import nshenv
from support import capture, changed, cli, commit, dist_info, fake_git, git, write

MARKS = ["--assume-unchanged", "--skip-worktree"]


def code():
    return capture(skip=["python_packages", "hardware"], git_root=".")


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("index", ["--index-version=2", "--index-version=4", "--split-index"])
def test_an_edit_that_git_is_told_to_hide_is_a_difference_and_is_in_the_patch(repo, mark, index):
    git(repo, "update-index", mark, "train.py")
    git(repo, "update-index", index)
    before = code()
    assert before.git.is_dirty is False

    write(repo, {"train.py": "print('two')\n"})
    index_before = (repo / ".git/index").read_bytes()
    nshenv.record_run("../run", skip=["python_packages", "hardware"], git_root=".")
    after = code()
    assert "git.changes_sha256" in changed(nshenv.diff(before, after))
    assert after.git.changed_files == ["train.py"]
    assert "+print('two')" in Path("../run/environment.patch").read_text()
    assert (repo / ".git/index").read_bytes() == index_before

    git(repo, "update-index", mark.replace("--", "--no-"), "train.py")
    assert code().git.changes_sha256 == after.git.changes_sha256


@pytest.mark.parametrize("mark", MARKS)
def test_a_hidden_removal_and_a_hidden_edit_in_a_submodule_are_seen(repo, tmp_path, mark):
    commit(tmp_path / "library", {"net.py": "width = 1\n"})
    git(repo, "submodule", "add", tmp_path / "library", "library")
    commit(repo)
    git(repo, "update-index", mark, "train.py")
    git(repo / "library", "update-index", mark, "net.py")
    assert code().git.is_dirty is False
    os.remove("train.py")
    write(repo, {"library/net.py": "width = 2\n"})
    assert git(repo, "status", "--short") == ""
    assert sorted(code().git.changed_files) == ["library", "library/net.py", "train.py"]


@pytest.mark.parametrize("index", ["--sparse-index", "--no-sparse-index"])
def test_what_a_sparse_checkout_leaves_out_is_no_difference(repo, index):
    commit(repo, {"kept/a.py": "", "left_out/b.py": ""})
    whole = code()
    git(repo, "sparse-checkout", "set", "--cone", index, "kept")
    assert not Path("left_out").exists()
    assert code().git == whole.git
    git(repo, "update-index", "--assume-unchanged", "kept/a.py")
    write(repo, {"kept/a.py": "edited"})
    assert code().git.changed_files == ["kept/a.py"]


def test_more_hidden_edits_take_no_more_git_commands(repo, tmp_path):
    names = [f"module_{number}.py" for number in range(30)]
    commit(repo, dict.fromkeys(names, "old"))
    log = tmp_path / "commands"
    fake_git(tmp_path / "bin", f"echo >> {log}")
    counts = []
    for marked in (names[:1], names):
        git(repo, "update-index", "--skip-worktree", *marked)
        write(repo, dict.fromkeys(marked, "new"))
        log.unlink()
        assert sorted(code().git.changed_files) == sorted(marked)
        counts.append(len(log.read_text()))
    assert counts[0] == counts[1]


def test_an_error_of_nshenvs_own_prints_a_traceback_without_credentials(monkeypatch):
    password = "s3cr" + "3t-w0rd"

    def broken(*arguments, **options):
        raise ZeroDivisionError(f"at https://me:{password}@example.invalid/x")

    monkeypatch.setattr("nshenv.cluster.resolve_resume_path", broken)
    printed = cli("resume", ".", status=2).stderr
    assert printed.startswith("Traceback") and "in broken" in printed and "ZeroDivisionError" in printed
    assert "Please report it" in printed and password not in printed


@pytest.mark.parametrize("content", [None, "{not json"])
def test_bad_input_gets_one_line(content):
    if content:
        Path("record.json").write_text(content)
    (line,) = cli("show", "record.json", status=2).stderr.splitlines()
    assert "record.json" in line


def test_an_edit_to_an_editable_install_outside_git_is_a_difference(tmp_path, monkeypatch):
    library = write(tmp_path / "library", {"net/__init__.py": "width = 1", "net/defaults.yaml": "depth: 1"})
    dist_info(
        tmp_path / "site", "net", "1.0", direct_url={"url": library.as_uri(), "dir_info": {"editable": True}}
    )
    monkeypatch.syspath_prepend(tmp_path / "site")

    def packages():
        return capture(skip=["git", "hardware"])

    before = packages()
    outputs = ["results.json", "out/config.yaml", "model.pt", "wandb/run-1/train.py", ".venv/bin/activate.py"]
    write(library, dict.fromkeys(outputs, "{}"))
    assert changed(nshenv.diff(before, packages())) == {}
    for name in ("net/__init__.py", "net/defaults.yaml"):
        write(library, {name: "edited"})
        after = packages()
        assert set(changed(nshenv.diff(before, after))) == {"python_packages.net.source_sha256"}
        before = after


def test_only_an_input_too_large_to_hash_has_its_time_recorded(repo):
    write(repo, {"data/huge.bin": b"", "data/labels.txt": "cat"})
    os.truncate("data/huge.bin", 50_000_000_000)

    def times():
        inputs = capture(
            skip=["python_packages", "hardware"], inputs=["data", "data/huge.bin", "data/labels.txt"]
        ).inputs
        return {name: item.modified for name, item in inputs.items()}

    os.utime("data/huge.bin", ns=(1, 1))
    before = times()
    assert (before["data/huge.bin"], before["data/labels.txt"]) == ("1", None)
    assert times() == before
    os.utime("data/labels.txt", ns=(2, 2))
    assert times()["data"] not in (None, before["data"])
