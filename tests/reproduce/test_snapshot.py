import os
import shutil
import sys
from pathlib import Path

import pytest

import nshenv
from nshenv import CodeSnapshot
from nshenv._workspace.snapshot import _Copier
from support import DATA, Venv, capture, cli, commit, dist_info, git, pyproject, python, run, tree, write


@pytest.mark.slow
def test_a_snapshot_holds_the_code_as_it_is_now_and_nothing_else(repo, tmp_path):
    commit(tmp_path / "library", {"lib.py": "one"})
    git(repo, "submodule", "add", tmp_path / "library", "vendor")
    os.symlink("train.py", "link")
    commit(repo, {"gone.py": "", "data.bin": b"\0\1", ".gitignore": "*.so\n"})
    os.remove("gone.py")
    write(repo, {"train.py": "edited", "new.sh": "new", "vendor/lib.py": "two", "vendor/more.py": "more"})
    os.chmod("new.sh", 0o750)
    code = tree(repo)
    write(
        repo, {"ext/fast.so": "built", ".env": "A=1", "out.csv": "", "lightning_logs/0/hparams.yaml": "a: 1"}
    )
    first, second = CodeSnapshot("snapshots/1"), CodeSnapshot("snapshots/2")
    assert tree(first) == tree(second) == code
    assert (first.path / "new.sh").stat().st_mode & 0o777 == 0o750
    other = CodeSnapshot(
        "../other", repo, with_submodules=False, include=["*.so", ".e*", "*.yaml"], exclude="*.bin"
    )
    kept = {".env", ".gitignore", ".gitmodules", "ext/fast.so", "link", "new.sh", "train.py"}
    assert set(tree(other)) == kept and tree(other)[".env"] == str(repo / ".env")
    assert "look like secrets: .env" in cli("snapshot", "../third").stderr


def test_a_destination_in_use_and_a_pattern_that_finds_nothing_are_refused(repo):
    write("../used", {"mine": "mine"})
    with pytest.raises(nshenv.NshenvError, match="not an empty folder"):
        CodeSnapshot("../used")
    with pytest.raises(nshenv.NshenvError, match="matches no"):
        CodeSnapshot("../new", include="*.sp")
    assert sorted(os.listdir("..")) == ["project", "used"]


def test_a_killed_snapshot_leaves_nothing_that_looks_finished_or_counts_as_code(repo):
    code = """
        import os, sys, nshenv
        sys.addaudithook(lambda event, _: event == "os.utime" and os.kill(os.getpid(), 9))
        nshenv.CodeSnapshot("frozen")
    """
    python(code, status=-9)
    assert not os.path.exists("frozen")
    record = capture()
    assert (record.git.is_dirty, record.git.changes_sha256) == (True, None)
    assert set(tree(CodeSnapshot("frozen"))) == {"train.py"}


@pytest.mark.parametrize("edit", [write, commit])
def test_an_edit_or_a_commit_during_the_copy_starts_it_again(repo, monkeypatch, edit):
    copy = _Copier._copy

    def editing_copy(*arguments):
        if (repo / "train.py").read_text() != "meanwhile":
            edit(repo, {"train.py": "meanwhile"})
        return copy(*arguments)

    monkeypatch.setattr(_Copier, "_copy", editing_copy)
    snapshot = CodeSnapshot("../frozen")
    assert capture(git_root=snapshot).git == capture().git


def test_a_large_new_file_that_is_made_private_during_the_copy_is_private_in_it(repo, monkeypatch):
    write(repo, {"large.py": "x = 1\n" * 1_000_000})
    os.chmod("large.py", 0o644)
    copy = _Copier._copy

    def copy_then_close(*arguments):
        copied = copy(*arguments)
        os.chmod("large.py", 0o600)
        return copied

    monkeypatch.setattr(_Copier, "_copy", copy_then_close)
    assert (CodeSnapshot("../frozen").path / "large.py").stat().st_mode & 0o777 == 0o600


@pytest.mark.network
@pytest.mark.parametrize("chdir", [True, False])
@pytest.mark.parametrize("layout", ["", "src/"])
def test_children_import_the_frozen_code_over_an_editable_install(repo, tmp_path, layout, chdir):
    commit(
        repo,
        {
            "pyproject.toml": pyproject("net"),
            f"{layout}net/__init__.py": "",
            ".gitignore": "*.egg-info\n*.pyc",
        },
    )
    venv = Venv(tmp_path / "venv").install("-e", repo)
    # Not in the virtualenv, where Debian's own sitecustomize would hide it.
    os.environ["PYTHONPATH"] = str(write(tmp_path / "site", {"sitecustomize.py": "print('site', end=' ')"}))
    write(repo, {f"{layout}net/value.py": "print('frozen')", "scripts/go.py": "import net.value"})
    expected = venv.capture()
    snapshot = CodeSnapshot("snapshots/1", chdir=chdir)
    commit(repo, {f"{layout}net/value.py": "print('live')", ".gitignore": "snapshots"})
    before = dict(os.environ)
    with pytest.raises(KeyError), snapshot:
        assert Path.cwd() == (snapshot.path if chdir else repo)
        for arguments in (["-c", "import net.value"], ["-m", "net.value"], ["scripts/go.py"]):
            assert run(venv.python, *arguments).stdout == "site frozen\n"
        cli("capture", "--python", venv.python, "-o", tmp_path / "inside.json")
        raise KeyError
    assert (Path.cwd(), os.environ) == (repo, before)
    assert run(venv.python, "-m", "net.value").stdout == "site live\n"
    inside = nshenv.load(tmp_path / "inside.json")
    assert inside.git == inside.python_packages["net"].git == expected.git
    assert (inside.snapshot.snapshot_dir, "net" in inside.snapshot.modules) == (snapshot.path, True)
    assert not nshenv.diff(inside, expected)
    assert nshenv.restore(tmp_path / "inside.json", tmp_path / "again", code_only=True).matches


@pytest.mark.slow
def test_a_restore_brings_back_what_was_included(repo):
    commit(repo, {".gitignore": "build"})
    write(repo, {"build/fast.so": "as submitted"})
    with CodeSnapshot("../frozen", include="*.so"):
        cli("capture", "-o", "../record.json")
    write(repo, {"build/fast.so": "built again"})
    restored = nshenv.restore("../record.json", "../again", code_only=True)
    assert restored.matches and (restored.code / "build/fast.so").read_text() == "as submitted"


def test_a_record_in_a_snapshot_needs_no_checkout_and_shows_a_later_edit(repo, tmp_path):
    expected = capture().git
    os.chdir(shutil.copytree(CodeSnapshot("../frozen"), tmp_path / "moved", copy_function=shutil.copyfile))
    shutil.rmtree(repo)
    assert capture().git == expected
    write(".", {"train.py": "tampered"})
    assert (capture().git.changed_files, capture().git.changes_sha256 is None) == (["train.py"], False)


def test_the_command_runs_a_command_in_the_snapshot_and_passes_on_its_status(repo):
    code = "import os, sys; print(os.getcwd()); sys.exit(7)"
    assert (
        cli("snapshot", "../frozen", "--", sys.executable, "-c", code, status=7).stdout
        == f"{repo.parent}/frozen\n"
    )


def test_a_snapshot_and_patch_of_format_1_still_open(tmp_path):
    os.chdir(shutil.copytree(DATA / "formats" / "snapshot-1", tmp_path / "frozen"))
    cli("capture", "-o", "../record.json")
    record = nshenv.load("../record.json")
    assert (record.snapshot.modules, record.git.untracked_files) == (["net"], ["net.py"])
    assert nshenv.restore("../record.json", "../again", code_only=True).matches
    assert tree("../again/code") == tree(".")


def test_modules_that_the_frozen_code_lacks_and_an_idle_exclude_are_warnings(repo, caplog):
    commit(repo, {"net/__init__.py": "", ".gitignore": "_version.py\n*.so"})
    write(repo, {"net/_version.py": "", "fast.so": ""})
    CodeSnapshot("../complete", include=["*.so", "net"], exclude="/train.py")
    assert caplog.messages == []
    write(repo, {"outputs/a.yaml": ""})
    CodeSnapshot("../frozen", include="outputs", exclude="dcos")
    assert "'outputs' matches only run outputs" in caplog.text
    assert "'dcos' matches no file" in caplog.text
    assert "cannot import fast.so, net/_version.py" in caplog.text


@pytest.mark.slow
def test_a_record_says_when_live_code_ran_in_spite_of_the_snapshot(repo, tmp_path):
    script = "import nshenv, sys; nshenv.record_run(sys.argv[1])"
    commit(repo, {"scripts/go.py": script, "net/__init__.py": ""})
    origin = {"url": repo.as_uri(), "dir_info": {"editable": True}}
    os.environ["PYTHONPATH"] = str(dist_info(tmp_path / "site", "net", "1", direct_url=origin).parent)
    snapshot = CodeSnapshot("../frozen", chdir=False)
    write(repo, {"scripts/go.py": script + " # edited"})
    inactive = run(sys.executable, "scripts/go.py", tmp_path / "inactive", cwd=snapshot.path).stderr
    assert "the editable install net came from the live checkout" in inactive
    with snapshot:
        assert run(sys.executable, snapshot.path / "scripts/go.py", tmp_path / "right").stderr == ""
        assert (
            f"the script {repo}/scripts/go.py"
            in run(sys.executable, "scripts/go.py", tmp_path / "live").stderr
        )
    assert not nshenv.restore("../live/environment.json", "../again", code_only=True).matches
