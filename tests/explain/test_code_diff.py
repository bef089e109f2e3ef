import json
import os
import shutil

import pytest

import nshenv
from support import Venv, cli, commit, git, on_terminal, pyproject, write


@pytest.fixture
def runs(repo, tmp_path):
    """Two watched runs with a commit, an edit and an ignored module between them."""
    python = Venv(tmp_path / "venv").python
    commit(
        repo,
        {
            "train.py": "import local, model\n",
            "model.py": "X = 1\n",
            "same.py": "",
            ".gitignore": "local.py\n*.pyc",
        },
    )
    write(repo, {"local.py": "Y = 1\n", "same.py": "# in both\n"})
    cli("run", "-o", "../a", "--", python, "train.py")
    nshenv.pack("../a", "../a.zip")
    write(repo, {"same.py": ""})
    commit(repo, {"README.md": "text\n"})
    write(repo, {"local.py": "Y = 22\n", "model.py": "X = '\x1b[2J'\n", "same.py": "# in both\n"})
    cli("run", "-o", "../b", "--", python, "train.py")
    nshenv.pack("../b", "../b.zip")


def edits(text):
    return [line for line in text.splitlines() if line[:1] in "+-" and line[:3] not in ("+++", "---", "")]


@pytest.mark.slow
def test_from_a_checkout_that_has_moved_on_and_from_packs_alone(runs, repo, tmp_path):
    head = git(repo, "rev-parse", "HEAD")
    rows = cli("diff", "../a", "../b", "--ignore", "context", status=1).stdout.splitlines()
    assert rows[0] == "2 significant differences between ../a and ../b."
    assert [row.strip() for row in rows[4::2]] == [
        "in model.py",
        "in README.md; loaded files that differ too: local.py",
    ]
    commit(repo, {"model.py": "moved on"})
    finished = cli("diff", "--code", "../a", "../b", status=1)
    assert finished.stdout.startswith(f"1 commit only in the second run:\n  {head[:12]} A message\n")
    assert edits(finished.stdout) == ["+text", "-X = 1", "+X = '\x1b[2J'"]
    assert "Not shown, since a run's copy of them was not saved: local.py" in finished.stderr
    assert "\x1b[2J" not in on_terminal("diff", "--code", "../a", "../b")
    assert edits(cli("diff", "--code", "../b", status=1).stdout)[-1] == "+moved on"
    os.chdir(tmp_path)
    for folder in (repo, "a", "b"):
        shutil.rmtree(folder)
    result = json.loads(cli("diff", "--code", "a.zip", "b.zip", "--format", "json", status=1).stdout)
    assert edits(result["patch"]) == ["+text", "-Y = 1", "+Y = 22", "-X = 1", "+X = '\x1b[2J'"]
    assert result["only_second"][0]["id"] == head and "a pack holds none" in result["notes"][0]
    assert cli("diff", "--code", "a.zip", "a.zip").stdout == "No differences in the files.\n"


@pytest.mark.network
def test_the_projects_own_install_does_not_repeat_its_commit(repo, tmp_path):
    commit(repo, {"pyproject.toml": pyproject("train"), ".gitignore": "*.egg-info"})
    venv = Venv(tmp_path / "venv").install("-e", repo)
    before = venv.capture()
    commit(repo, {"train.py": "two"})
    result = nshenv.diff(before, venv.capture(), ignore="context")
    assert [change.path for change in result.changes] == [
        "git.commit_hash",
        "python_packages.train.git.commit_hash",
    ]
    headline, row = str(result).splitlines()
    assert headline.startswith("1 significant difference ") and row.endswith("(in train.py)")


def test_a_class_does_not_repeat_its_packages_upgrade():
    def record(version, name):
        model = {
            "module": "timm.vit",
            "full_name": name,
            "source_file_path": "/v.py",
            "source_sha256": version,
        }
        return nshenv.EnvironmentConfig(
            schema_version=2, model=model, python_packages={"timm": {"version": version}}
        )

    assert "source_sha256" not in str(nshenv.diff(record("1", "ViT"), record("2", "ViT")))
    assert "source_sha256" in str(nshenv.diff(record("1", "ViT"), record("2", "Swin")))


def test_latest_takes_each_runs_newest_attempt(repo):
    for folder, seed in (("a", 1), ("a", 2), ("b", 3), ("b", 2)):
        nshenv.record_run(f"../{folder}", seed=seed, skip="python_packages")
    assert cli("diff", "../a", "../b", "--latest").stdout.startswith(
        "No significant differences between ../a and ../b"
    )
    assert nshenv.diff("../a", "../b").significant[0].values == [1, 2, 3, 2]


@pytest.mark.slow
def test_against_here_an_ignored_module_differs_only_if_it_was_edited(runs, repo):
    assert cli("diff", "--code", "../b").stdout == "No differences in the files.\n"
    write(repo, {"local.py": "Y = 333\n"})
    assert edits(cli("diff", "--code", "../b.zip", status=1).stdout) == ["-Y = 22", "+Y = 333"]
    assert "local.py" in cli("diff", "--code", "../b", status=1).stderr
    assert cli("diff", "--code", "../b", "../b").stderr == ""
