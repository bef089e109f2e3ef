import hashlib
import json
import os
import sys

import pytest

import nshenv
from nshenv import GitRepositoryConfig
from support import BIN, capture, capture_in_child, cli, commit, fake_git, git, problems, run, tree, write


def digest(**options):
    return capture(skip=["python_packages", "hardware"], **options).git.changes_sha256


def test_every_field_of_a_clean_checkout(repo):
    assert capture().git == GitRepositoryConfig(
        is_git_repo=True,
        root=repo,
        branch="main",
        commit_hash=git(repo, "rev-parse", "HEAD"),
        commit_message="A message",
        author="Test <test@example.invalid>",
        commit_date=git(repo, "log", "--format=%cI").replace("Z", "+00:00"),
        is_pushed=False,
        is_dirty=False,
        changed_files=[],
        untracked_files=[],
    )
    assert GitRepositoryConfig.from_current_directory() == capture().git


def test_outside_a_repository_is_no_problem(tmp_path):
    (tmp_path / ".git").mkdir()
    assert capture().git == GitRepositoryConfig(is_git_repo=False)


def test_a_detached_head_has_a_commit_and_no_branch(repo):
    git(repo, "checkout", "--detach")
    found = capture().git
    assert (found.branch, found.commit_hash) == (None, git(repo, "rev-parse", "HEAD"))


def test_before_the_first_commit(tmp_path):
    git(write(tmp_path, {"a.py": "x"}), "init", "-b", "trunk")
    found = capture().git
    assert (found.is_git_repo, found.branch, found.commit_hash, found.is_pushed) == (
        True,
        "trunk",
        None,
        None,
    )
    assert found.untracked_files == ["a.py"]
    assert found.changes_sha256


def test_the_remote_is_the_tracked_one_else_origin_else_the_first(repo):
    for name in ("fork", "origin"):
        git(repo, "remote", "add", name, f"git@example.invalid:{name}")
        assert capture().git.remote_url == f"git@example.invalid:{name}"
    git(repo, "config", "branch.main.remote", "fork")
    assert capture().git.remote_url == "git@example.invalid:fork"


def test_is_pushed_follows_the_remote_branches(repo, tmp_path):
    git(tmp_path, "init", "--bare", "remote.git")
    git(repo, "remote", "add", "origin", "../remote.git")
    assert (capture().git.is_pushed, capture().git.remote_url) == (False, str(tmp_path / "remote.git"))
    commit(repo)
    git(repo, "push", "-u", "origin", "main")
    assert capture().git.is_pushed is True
    commit(repo)
    assert capture().git.is_pushed is False
    git(repo, "checkout", "HEAD~2")
    assert capture().git.is_pushed is True


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_linked_worktree_has_its_own_head_and_changes(repo, tmp_path, is_bare):
    git(tmp_path, "clone", *(["--bare"] if is_bare else []), repo, "clone")
    git(tmp_path / "clone", "worktree", "add", "-b", "side", tmp_path / "side")
    head = commit(tmp_path / "side", {"side.py": ""})
    found = capture(git_root=write(tmp_path / "side", {"train.py": "edited"})).git
    assert (found.root, found.branch, found.commit_hash) == (tmp_path / "side", "side", head)
    assert found.changed_files == ["train.py"]


def test_a_sha256_repository_with_a_version_4_index(tmp_path):
    git(tmp_path, "init", "--object-format=sha256")
    head = commit(tmp_path, {"a.py": "x"})
    git(tmp_path, "update-index", "--index-version", "4")
    assert (capture().git.commit_hash, len(head)) == (head, 64)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], ["-m", "cProfile", "-o", "profile"], ["site-packages/launch.py"]])
def test_a_script_started_from_outside_names_its_own_commit(repo, tmp_path, launcher):
    script = (
        "import nshenv; print(nshenv.EnvironmentConfig.from_current_environment(strict=True).git.commit_hash)"
    )
    head = commit(repo, {"train.py": script})
    launch = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    commit(tmp_path / "other", {"site-packages/launch.py": launch})
    assert run(sys.executable, *launcher, repo / "train.py", cwd=tmp_path / "other").stdout.strip() == head


@pytest.mark.slow
def test_the_models_file_comes_before_the_working_directory(repo, tmp_path):
    head = commit(tmp_path / "library", {"net.py": "class Net: pass"})
    record = capture_in_child(
        "import net", "model=net.Net(), strict=True", env={"PYTHONPATH": tmp_path / "library"}
    )
    assert record.git.commit_hash == head


def test_the_command_line_does_not_describe_nshenvs_own_repository(repo):
    assert git(repo, "rev-parse", "HEAD") in run(sys.executable, "-m", "nshenv", "capture").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "cause"), [({"PATH": BIN}, "not on PATH"), ({"GIT_TEST_ASSUME_DIFFERENT_OWNER": 1}, "ownership")]
)
def test_when_git_cannot_tell_it_is_null_and_a_problem(repo, env, cause):
    record = capture_in_child(env=env)
    assert record.git == GitRepositoryConfig()
    assert cause in problems(record)["git"]


def test_the_variables_of_a_git_hook_do_not_redirect_it(repo, tmp_path):
    expected = capture().git
    commit(tmp_path / "other", {"other.py": ""})
    os.environ.update(GIT_DIR=str(tmp_path / "other/.git"), GIT_INDEX_FILE=str(tmp_path / "other/.git/index"))
    assert capture().git == expected


def test_the_digest_has_its_documented_form(repo):
    write(repo, {"new.py": "x"})
    line = f"new.py\x00100644 {hashlib.sha256(b'x').hexdigest()}\0"
    found = capture().git
    assert (found.is_dirty, found.untracked_files) == (True, ["new.py"])
    assert found.changes_sha256 == hashlib.sha256(line.encode()).hexdigest()


def test_staging_does_not_move_the_digest_and_an_undone_edit_is_no_change(repo):
    write(repo, {"train.py": "two"})
    unstaged = digest()
    git(repo, "add", ".")
    assert capture().git.changed_files == ["train.py"]
    assert digest() == unstaged is not None
    write(repo, {"train.py": "print('one')\n"})
    assert digest() is None


@pytest.mark.parametrize("name", ["book.ipynb", 'a "b\\\n.ipynb'])
def test_what_a_filter_removes_is_no_change_whether_staged_or_not(repo, name):
    git(repo, "config", "filter.strip.clean", "sed /output/d")
    commit(repo, {".gitattributes": "*.ipynb filter=strip", name: "cell\n"})
    write(repo, {name: "cell\noutput\n"})
    assert (capture().git.changed_files, digest()) == ([name], None)
    git(repo, "add", "-u")
    assert digest() is None
    write(repo, {name: "edited cell\noutput\n"})
    assert digest()


def test_modes_deletions_and_conflicts_are_changes(repo):
    (repo / "train.py").chmod(0o755)
    seen = {digest()}
    (repo / "train.py").unlink()
    seen.add(digest())
    commit(repo, {"train.py": "ours"})
    git(repo, "checkout", "-b", "side", "HEAD~")
    commit(repo, {"train.py": "theirs"})
    run("git", "merge", "main", status=1)
    assert len((seen | {digest()}) - {None}) == 3


def test_an_edit_in_a_submodule(repo, tmp_path):
    head = commit(tmp_path / "library", {"lib.py": "one"})
    git(repo, "submodule", "add", tmp_path / "library", "vendor")
    commit(repo)
    assert (capture().git.submodules, digest()) == ({"vendor": head}, None)
    write(repo, {"vendor/lib.py": "two"})
    edited = capture().git
    assert (edited.is_dirty, edited.changed_files) == (True, ["vendor", "vendor/lib.py"])
    moved = commit(repo / "vendor")
    assert capture().git.submodules == {"vendor": moved}
    assert len({edited.changes_sha256, digest(), None}) == 3


NOT_CODE = [
    "data.csv", "slurm-1.out", "lightning_logs/version_0/hparams.yaml", "a/wandb/run/config.yaml", "outputs/x.py",
    ".env", "secrets.yaml", "configs/api_key.json", "deploy.pem", "runs/7/metrics.json", "logs/12_submission.sh",
]  # fmt: skip


def test_outputs_secrets_and_nshenvs_own_files_are_not_code(repo):
    write(repo, dict.fromkeys(NOT_CODE, "{}") | {"env/pyvenv.cfg": "", "env/lib/x.py": ""})
    nshenv.save(capture(), "before.json")
    nshenv.write_lock("env.lock")
    write(repo, {"powershell.json": (repo / "before.json").read_text().encode("utf-16")})
    write(
        repo,
        {
            "sorted.json": json.dumps(
                json.loads((repo / "before.json").read_text()) | {"argv": []}, sort_keys=True
            )
        },
    )
    write(repo, dict.fromkeys(["logs/net/first/hparams.yaml", "logs/net/first/metrics.csv"], "a = 1"))
    write(repo, {"requirements.txt": cli("export", "before.json").stdout})
    nshenv.record_run("other_run", filename="attempt.json")
    nshenv.save(capture(base_dir="third_run"), "third_run/environment.json")
    write(repo, dict.fromkeys(["other_run/metrics.json", "third_run/metrics.json"], "{}"))
    write(repo, dict.fromkeys(["tb/net/version_3/hparams.yaml", "build/lib/net.py"], "a = 1"))
    assert digest(base_dir="runs/7") is None
    assert set(NOT_CODE) <= set(capture().git.untracked_files)


@pytest.mark.parametrize(
    "name",
    [
        "conf/model.yaml",
        "tokenizer.json",
        "k.cu",
        "job.sbatch",
        "pkg/outputs/__init__.py",
        "conf/wandb/a.yaml",
    ],
)
def test_source_and_config_are_code_even_when_the_run_directory_is_the_root(repo, name):
    write(repo, {name: "{}"})
    assert digest(base_dir=repo)


def test_the_repository_is_byte_for_byte_the_same_afterwards(repo):
    commit(repo, {"touched.py": "same"})
    os.utime("touched.py", (1, 1))
    write(repo, {"train.py": "edited", "new.py": "new"})
    before = tree(repo / ".git")
    cli("capture", "-o", "../record.json")
    nshenv.CodeSnapshot("../snapshot")
    assert tree(repo / ".git") == before


@pytest.mark.slow
def test_a_hung_status_costs_only_what_it_would_have_told(repo, tmp_path):
    head = git(repo, "rev-parse", "HEAD")
    fake_git(tmp_path / "bin", f'case "$*" in *{repo}*" status "*) echo $$ > ../pid; sleep 600;; esac')
    record = capture_in_child("", "timeout=4", timeout=100)
    assert (record.git.commit_hash, record.git.branch, record.git.is_dirty) == (head, "main", None)
    assert set(problems(record)) == {
        "git.is_dirty",
        "git.changed_files",
        "git.untracked_files",
        "git.changes_sha256",
    }
    assert not os.path.exists(f"/proc/{(tmp_path / 'pid').read_text().strip()}")


@pytest.mark.slow
def test_a_git_that_always_hangs_is_a_problem(repo, tmp_path):
    fake_git(tmp_path / "bin", "sleep 600")
    assert "time limit" in problems(capture_in_child("", "timeout=1", timeout=100))["git.commit_hash"]


@pytest.mark.slow
def test_a_large_edit_and_many_untracked_files_take_bounded_memory(repo):
    write(repo, {"train.py": b"x" * 50_000_000})
    (repo / "data").mkdir()
    for number in range(100_000):
        os.close(os.open(f"data/{number}.png", os.O_CREAT))
    measure = "import atexit, shutil; atexit.register(shutil.copyfile, '/proc/self/status', '../status')"
    record = capture_in_child(measure, "strict=True, timeout=120")
    assert len(record.git.untracked_files) == 1000
    assert problems(record) == {"git.untracked_files": "the list is cut to the first 1,000 of 100,000 files"}
    assert record.git.changes_sha256
    assert int((repo / "../status").read_text().partition("VmHWM:")[2].split()[0]) < 100_000


def test_odd_names_and_the_users_settings_have_no_effect(repo):
    names = ["a b.py", "new\nline.py", "é.py"]
    write(repo, dict.fromkeys([*names, "train.py"], "x"))
    plain = capture().git
    for setting in (
        "color.ui=always", "core.pager=false", "diff.external=false", "diff.noprefix=true", "core.quotePath=true",
        "status.showUntrackedFiles=no", "log.showSignature=true", "i18n.logOutputEncoding=UTF-16",
    ):  # fmt: skip
        git(repo, "config", "--global", *setting.split("="))
    assert capture().git == plain
    assert plain.untracked_files == names
