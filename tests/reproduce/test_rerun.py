"""Neither `restore` nor `rerun` says yes while something that the record knows of differs."""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

import nshenv
from support import BIN, UV, Venv, cli, commit, git, run, tree, wheel, write

pytestmark = pytest.mark.slow


@pytest.fixture
def venv(repo, tmp_path):
    os.environ["PATH"] += f"{os.pathsep}{os.path.dirname(UV)}"
    return Venv(tmp_path / "venv")


def record(venv, script, *arguments, options=()):
    commit(".", {"train.py": script, ".gitignore": "data\nlocal*\n*.txt"})
    cli("run", "-o", "../run", *options, "--", venv.python, "train.py", *arguments)
    return "../run"


@pytest.mark.parametrize("fault", ["is missing", "differs from the recorded one"])
def test_an_input_that_is_missing_or_altered_is_named_and_can_be_given(venv, tmp_path, fault):
    write(".", {"data/train.bin": "one", "../kept/train.bin": "one", "local_settings.py": ""})
    folder = record(venv, "import local_settings; print(open('data/train.bin').read())")
    before = dict(os.environ)
    assert nshenv.restore(nshenv.load("../run/environment.json"), "../whole").matches and before == os.environ
    os.remove("data/train.bin") if fault == "is missing" else write(".", {"data/train.bin": "two"})
    assert nshenv.pack(folder, "../run.zip") == ["data/train.bin (it is gone, or has changed since the run)"]
    restored = nshenv.restore("../run.zip", "../restored")
    assert not restored.matches and f"The input data/train.bin {fault}" in restored.notes[0]
    assert nshenv.rerun(folder, "../refused").record is None
    assert not nshenv.rerun(folder, "../wrong", inputs={"data/train.bin": "train.py"})
    finished = cli("rerun", folder, "../given", "--yes", "--input", f"data={tmp_path}/kept")
    assert (
        finished.stdout.startswith("one\nThe run ended as before")
        and "has no output other than logs" in finished.stdout
    )
    os.remove("local_settings.py")
    assert (
        "The source local_settings.py is missing" in nshenv.restore(folder, "../code", code_only=True).notes
    )


@pytest.mark.parametrize(
    ("script", "difference"),
    [
        ("import os; open('out.txt', 'w').write(os.getcwd())", "The output out.txt differs"),
        (
            "import os; open('out.txt', 'w'); assert 'again' not in os.getcwd()",
            "It exited with 1 (AssertionError)",
        ),
        (
            "import os; open('out.txt', 'w'); 'again' in os.getcwd() and open('.gitignore').read()",
            "It read .gitignore, and the original run did not",
        ),
        ("import os; open('out.txt', 'w'); os.getenv('NOISE')", "The variable NOISE is set here"),
    ],
)
def test_a_run_that_does_not_repeat_says_why(venv, script, difference):
    folder = record(venv, script, options=["--output", "out.txt"])
    assert (
        difference
        in run(BIN / "nshenv", "rerun", folder, "../again", "--yes", env={"NOISE": 1}, status=1).stdout
    )


def test_a_run_that_wrote_outside_its_checkout_writes_into_the_destination_or_where_it_is_sent(
    venv, tmp_path
):
    script = (
        "import os, sys; os.makedirs(sys.argv[1], exist_ok=True); open(sys.argv[1] + '/w', 'w').write('1')"
    )
    folder = record(venv, script, tmp_path / "out", options=["--output", tmp_path / "out/w"])
    write(tmp_path, {"out/w": "precious"})
    assert nshenv.rerun(folder, "../again") and Path("../again/out/w").exists()
    assert nshenv.rerun(folder, "../sent", inputs={str(tmp_path / "out"): tmp_path / "new"})
    assert (tree(tmp_path / "out"), list(tree(tmp_path / "new"))) == ({"w": (b"precious", False)}, ["w"])


@pytest.mark.parametrize("action", ["open(path, 'w').close()", "os.path.exists(path) and os.remove(path)"])
def test_a_path_written_into_the_code_cannot_change_the_original_checkout(venv, repo, action):
    folder = record(venv, f"import os; path = '{repo}/out.txt'; {action}")
    write(repo, {"out.txt": "precious"})
    assert f"kept from changing {repo}/out.txt" in str(nshenv.rerun(folder, "../again"))
    assert Path("out.txt").read_text() == "precious"


def test_a_masked_command_and_a_record_without_one_cannot_be_rerun(venv):
    folder = record(venv, "", "--api_key", "abc123")
    assert "was masked" in cli("rerun", folder, "../again", "--yes", status=2).stderr
    cli("capture", "--python", venv.python, "-o", "../captured.json")
    assert "has no command" in cli("rerun", "../captured.json", "../again", "--yes", status=2).stderr
    assert nshenv.restore("../captured.json", "../again", code_only=True).command is None


def test_another_package_of_the_same_name_and_version_is_not_passed_off(venv):
    folder = record(venv.add("six", "1.16.0"), "import six")
    restored = nshenv.restore(folder, "../again", installer="uv")
    assert not restored.matches and [change.path for change in restored.diff.significant] == [
        "python_packages.six.build"
    ]


def test_overlapping_packages_get_the_same_winner_and_a_console_script_is_the_restored_one(venv, tmp_path):
    for name in ("zz", "aa"):
        scripts = {f"{name}-1.0.dist-info/entry_points.txt": "[console_scripts]\nfit = cv2:main"}
        venv.add(name, "1.0", {"cv2/__init__.py": f"def main(): print('{name}')"} | scripts)
    captured = venv.capture(builds=True).model_copy(update={"argv": ["../venv/bin/fit", "-q"]})
    os.environ.update(UV_FIND_LINKS=str(tmp_path / "wheels"), UV_OFFLINE="1")
    restored = nshenv.restore(captured, "../again")
    assert restored.matches and restored.argv == [str(tmp_path / "again/venv/bin/fit"), "-q"]
    assert run(*restored.argv, cwd=restored.cwd).stdout == "aa\n"


def test_an_sdist_that_imports_another_package_while_it_builds(venv, tmp_path):
    built = wheel(tmp_path / "built", "attn", "1.0")
    backend = f"""
        import base, shutil
        def build_wheel(to, *_, **__):
            shutil.copy("{built}", to)
            return "{built.name}"
    """
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    source = write(tmp_path / "attn-1.0", {"backend.py": backend, "pyproject.toml": project})
    venv.add("base", "1.0").install("--no-index", "--find-links", built.parent, "attn")
    with tarfile.open(tmp_path / "wheels/attn-1.0.tar.gz", "w:gz") as sdist:
        sdist.add(source, source.name)
    os.environ.update(UV_FIND_LINKS=str(tmp_path / "wheels"), UV_OFFLINE="1")
    assert nshenv.restore(venv.capture(builds=True), "../again", installer="uv").matches


@pytest.mark.parametrize("has_remote", [False, True])
def test_unpushed_commits_are_saved_with_the_attempt(repo, tmp_path, has_remote):
    if has_remote:
        git(tmp_path, "clone", "--bare", repo, "remote.git")
        git(repo, "remote", "add", "origin", tmp_path / "remote.git")
        git(repo, "fetch")
        nshenv.record_run("../pushed")
        assert not os.path.exists("../pushed/environment.code.zip")
    commit(repo, {"train.py": "unpushed"})
    write(repo, {"new.py": "uncommitted"})
    nshenv.record_run(tmp_path / "run")
    files = tree(repo)
    os.chdir(tmp_path)
    shutil.rmtree(repo)
    restored = nshenv.restore("run", "again", code_only=True)
    assert restored.matches and tree(restored.code) == files


def test_commits_past_the_limit_are_a_warning_at_the_time_of_the_run(repo, caplog):
    commit(repo, {"weights.bin": os.urandom(100_000)})
    nshenv.record_run("../run", max_patch_size=50_000)
    assert "unpushed commits" in caplog.text and "push them" in caplog.text


@pytest.mark.parametrize(
    "watcher", [[], [BIN / "nshenv", "run", "-o", "../run"]], ids=["record_run", "nshenv run"]
)
def test_a_script_with_no_repository_is_saved_with_the_attempt(tmp_path, watcher):
    files = {
        "train.py": "import net" if watcher else "import net, nshenv; nshenv.record_run('../run')",
        "net/__init__.py": "X = 1",
    }
    folder = write(tmp_path / "loose", files)
    run(*watcher, sys.executable, "train.py", cwd=folder)
    expected = tree(folder)
    shutil.rmtree(folder)
    nshenv.pack("run", "run.zip")
    for source in ("run", "run.zip"):
        restored = nshenv.restore(source, f"from-{source}", code_only=True)
        assert restored.matches and tree(restored.code) == expected
        assert (restored.argv, restored.cwd) == (["python", "train.py"], restored.code)


def test_an_output_that_was_never_there_is_not_counted_as_compared(venv):
    commit(".", {"train.py": "open('out.txt', 'w')"})
    finished = cli("run", "-o", "../run", "--output", "typo.txt", "--", venv.python, "train.py")
    assert "not there: typo.txt" in finished.stderr
    assert nshenv.rerun("../run", "../again").basis[:3] == [
        "Compared: the code, the packages, the exit code, 1 source.",
        "Declared, but not there in the original run: typo.txt.",
        "The original's record has no output other than logs, so the results were not compared.",
    ]


def test_a_step_that_fails_in_a_script_which_goes_on_is_no_repeat(repo, tmp_path):
    Venv(tmp_path / "beside")
    script = "set -e; . ../beside/bin/activate; python train.py || true"
    commit(".", {"train.py": "import os; os.stat('flag')", "go.sh": script})
    write(".", {"flag": "", ".git/info/exclude": "flag"})
    cli("run", "-o", "../run", "--", "sh", "go.sh")
    assert nshenv.rerun("../run", "../again").differences == [
        "Its Python processes ended with FileNotFoundError, and the original's with no exception"
    ]


def test_an_argument_that_an_anonymous_pack_masks_is_not_rerun_as_another(venv):
    nshenv.pack(record(venv, "", "--notify", "test@example.invalid"), "../run.zip", anonymous=True)
    with pytest.raises(nshenv.NshenvError, match="was masked"):
        nshenv.rerun("../run.zip", "../again")


def test_a_script_is_saved_though_its_folder_is_named_like_an_editable_install(tmp_path):
    commit(tmp_path / "net", {"net.py": ""})
    url = json.dumps({"url": (tmp_path / "net").as_uri(), "dir_info": {"editable": True}})
    metadata = {"net-1.dist-info/METADATA": "Name: net\nVersion: 1", "net-1.dist-info/direct_url.json": url}
    site = write(tmp_path / "site", metadata)
    script = "import nshenv; assert nshenv.record_run('../run').python_packages['net'].git.root"
    folder = write(tmp_path / "net-trials", {"train.py": script})
    run(sys.executable, "train.py", cwd=folder, env={"PYTHONPATH": site})
    assert tree(nshenv.restore(tmp_path / "run", tmp_path / "again", code_only=True).code) == tree(folder)


def test_a_clone_by_a_relative_path_and_an_empty_folder_that_was_listed_come_back(repo, tmp_path):
    commit(repo, {"train.py": "import os; open('out.txt', 'w').write(str(os.listdir('empty')))"})
    run("git", "clone", "-q", "../project", "../clone")
    os.chdir("../clone")
    os.mkdir("empty")
    cli("run", "-o", "../run", "--", Venv(tmp_path / "venv").python, "train.py")
    cli("pack", "../run", "-o", "../run.zip")
    os.rmdir("empty")
    assert cli("rerun", "../run.zip", "../again", "--yes").stdout.startswith("The run repeated exactly.")
