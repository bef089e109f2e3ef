import os
import random
import shutil
from pathlib import Path

import pytest

import nshenv
from support import cli, commit, git, skip_for_want_of, tree, write


def restored():
    return nshenv.restore("../record.json", "../again", code_only=True)


def test_every_kind_of_change_comes_back_byte_for_byte(repo):
    old = dict.fromkeys(
        ["old.py", "gone.py", "mode.sh", "becomes_link", "becomes_folder", "folder/a.py"], "text\n"
    )
    commit(repo, old | {"weights.bin": b"\0\1", ".gitattributes": "* text=auto\n", "trailing.py": "a\n"})
    git(repo, "mv", "old.py", "renamed.py")
    for name in ("gone.py", "becomes_link", "becomes_folder", "folder/a.py"):
        os.remove(name)
    os.symlink("train.py", "becomes_link")
    os.chmod("mode.sh", 0o755)
    write(repo, {"staged.dat": b"\0staged", "train.py": "staged\n"})
    git(repo, "add", "staged.dat", "train.py")
    new = {
        "windows.py": b"a\r\nb\r\n",
        "latin.py": b"\xe9\n",
        "empty.py": b"",
        os.fsdecode(b"o\xe9 d\n.py"): b"odd",
    }
    write(
        repo,
        new
        | {
            "train.py": "unstaged",
            "weights.bin": b"\0\2\xff",
            "becomes_folder/b.py": "b",
            "trailing.py": "a \n",
        },
    )
    for setting in ("diff.noprefix=true", "diff.external=false", "color.ui=always", "apply.whitespace=fix"):
        git(repo, "config", "--global", *setting.split("="))
    cli("capture", "-o", "../record.json")
    assert restored().matches
    assert tree("../again/code") == tree(repo)


def test_plain_git_applies_the_patch(repo):
    write(repo, {"train.py": "edited\n"})
    cli("capture", "-o", "../record.json")
    git(repo, "checkout", ".")
    git(repo, "apply", "../record.patch")
    assert Path("train.py").read_text() == "edited\n"


def test_no_patch_when_clean_or_declined_and_none_is_overwritten(repo):
    cli("capture", "-o", "../clean.json")
    write(repo, {"train.py": "edited", "../mine.patch": "mine"})
    cli("capture", "-o", "../declined.json", "--no-patch")
    assert "mine.patch already exists" in cli("capture", "-o", "../mine.json", status=2).stderr
    assert sorted(os.listdir("..")) == ["clean.json", "declined.json", "mine.patch", "project"]


@pytest.mark.slow
@pytest.mark.parametrize("raised", [False, True])
def test_what_is_left_out_is_named_at_capture_and_at_restore(repo, raised):
    line = b"x" * 99 + b"\n"
    commit(repo, {"weights.bin": b"\0", "long.txt": line * 150_000})
    write(
        repo, {"weights.bin": random.Random(0).randbytes(9 << 20), "big.json": "1" * (2 << 20), ".env": "A=1"}
    )
    write(repo, {"train.py": "edited", "long.txt": line * 150_001})
    options = ["--max-file-size", "3", "--max-patch-size", "20"] if raised else []
    capturing = cli("capture", "-o", "../record.json", *options).stderr
    restoring = cli(
        "restore", "../record.json", "../again", "--yes", "--code-only", status=int(not raised)
    ).stderr
    for messages in (capturing, restoring):
        assert "look like secrets: .env" in messages
        assert ("big.json, weights.bin" in messages) is not raised
    code, source = tree("../again/code"), tree(repo)
    assert {name for name in source if code.get(name) != source[name]} == {
        ".env",
        *([] if raised else ["big.json", "weights.bin"]),
    }


@pytest.mark.slow
def test_submodules_that_are_nested_moved_new_and_edited(repo, tmp_path):
    for name in ("inner", "outer", "late"):
        commit(tmp_path / name, {f"{name}.py": name})
    git(tmp_path / "outer", "submodule", "add", tmp_path / "inner", "inner")
    commit(tmp_path / "outer")
    git(repo, "submodule", "add", tmp_path / "outer", "libs/outer")
    git(repo, "submodule", "update", "--init", "--recursive")
    commit(repo)
    git(repo, "submodule", "add", tmp_path / "late", "late")
    commit(repo / "libs/outer", {"outer.py": "a commit that was never pushed"})
    write(repo, {"libs/outer/inner/inner.py": "edited", "libs/outer/inner/new.py": "new"})
    cli("capture", "-o", "../record.json")
    assert restored().matches
    assert tree("../again/code") == tree(repo)


@pytest.mark.slow
@pytest.mark.parametrize("is_worktree", [False, True])
def test_a_clone_that_was_added_without_gitmodules_comes_back_too(repo, tmp_path, is_worktree):
    if is_worktree:
        git(repo, "worktree", "add", tmp_path / "linked")
        os.chdir(repo := tmp_path / "linked")
    head = commit(repo / "clone", {"lib.py": "one"})
    commit(repo)
    write(repo, {"clone/lib.py": "edited"})
    cli("capture", "-o", "../record.json")
    assert nshenv.load("../record.json").git.submodules == {"clone": head}
    assert restored().matches
    assert tree("../again/code") == tree(nshenv.CodeSnapshot("../frozen")) == tree(repo)


@pytest.mark.slow
def test_an_edited_tracked_secret_and_a_module_in_an_output_folder_are_named(repo):
    commit(repo, {"secrets.yaml": "key: old"})
    write(repo, {"secrets.yaml": "key: new", "net/outputs/head.py": "", "outputs/1/copy.py": ""})
    write(repo, {"env/pyvenv.cfg": "", "env/lib/wandb/api.py": ""})
    for command in (["capture", "-o", "../record.json"], ["snapshot", "../frozen"]):
        messages = cli(*command).stderr
        assert "(`pack --input` takes one): secrets.yaml\n" in messages
        assert "changes that): net/outputs/head.py\n" in messages


@pytest.mark.slow
def test_a_forced_capture_of_clean_code_removes_only_nshenvs_own_old_patch(repo):
    write(repo, {"train.py": "edited", "../mine.patch": "mine"})
    cli("capture", "-o", "../record.json")
    cli("capture", "-o", "../record.json", "--force", "--no-patch")
    assert os.path.exists("../record.patch")
    commit(repo)
    for name in ("record", "mine"):
        cli("capture", "-o", f"../{name}.json", "--force")
    assert [path.name for path in Path("..").glob("*.patch")] == ["mine.patch"]


@pytest.mark.parametrize("rule", ["*.py text eol=crlf", "autocrlf", "*.py ident filter=upper"])
def test_conversions_at_checkout_do_not_touch_the_patched_bytes(repo, rule):
    git(repo, "config", "--global", "core.autocrlf", str(rule == "autocrlf"))
    git(repo, "config", "--global", "filter.upper.smudge", "tr a-z A-Z")
    git(repo, "config", "--global", "filter.upper.clean", "tr A-Z a-z")
    commit(repo, {".gitattributes": rule, "unix.py": "a\nb\n", "windows.py": "a\nb\n", "gone.py": "a\n"})
    edits = {"unix.py": b"a\nc\n", "windows.py": b"a\r\nc\r\n", "new.py": b"$Id$\n"}
    os.remove(write(repo, edits) / "gone.py")
    cli("capture", "-o", "../record.json")
    assert restored().matches
    assert {name: Path("../again/code", name).read_bytes() for name in edits} == edits


@pytest.mark.slow
def test_git_lfs_files_come_back_though_they_were_never_pushed(repo, tmp_path):
    if not shutil.which("git-lfs"):
        skip_for_want_of("git-lfs")
    git(repo, "lfs", "install", "--skip-repo")
    git(repo, "remote", "add", "origin", tmp_path / "missing")
    commit(repo, {".gitattributes": "*.bin filter=lfs -text", "same.bin": b"\0one", "edited.bin": b"\0two"})
    assert "sha256" in git(repo, "show", "HEAD:same.bin")
    write(repo, {"edited.bin": b"\0three"})
    stored = tree(".git/lfs/objects")
    cli("capture", "-o", "../record.json")
    assert tree(".git/lfs/objects") == stored
    assert restored().matches
    assert tree("../again/code") == tree(repo)
    assert git("../again/code", "remote", "get-url", "origin") == str(tmp_path / "missing")


def test_a_record_without_the_digest_gets_no_patch_and_cannot_vouch_for_code(repo):
    write(repo, {"train.py": "edited"})
    assert cli("capture", "--skip", "git.changes_sha256", "-o", "../record.json").stderr == ""
    assert "git.changes_sha256" in cli("check", "../record.json", "--only", "code", status=2).stderr
