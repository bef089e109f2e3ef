import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

import nshenv
from support import UV, Venv, capture, cli, commit, fake_git, git, pyproject, run, tree, write

SCRIPT = """
    import pathlib, sys, fromgit, net, six, sibling
    from vendor import lib
    print(sys.argv[1:], fromgit.X, net.X, lib.X, sibling.X, six.__version__, pathlib.Path("table.bin").read_bytes())
"""


@pytest.fixture(params=["uv", "pip"])
def installer(request, tmp_path):
    """PATH with uv, or with git alone."""
    (tmp_path / "bin").mkdir()
    for program in (shutil.which("git"), *([UV] if request.param == "uv" else [])):
        os.symlink(program, tmp_path / "bin" / os.path.basename(program))
    folders = [folder for folder in os.get_exec_path() if not shutil.which("uv", path=folder)]
    return {"PATH": os.pathsep.join([str(tmp_path / "bin"), *folders])}


@pytest.mark.network
def test_a_run_comes_back_after_the_checkout_moved_on(repo, tmp_path, installer, request):
    commit(
        tmp_path / "fromgit", {"pyproject.toml": pyproject("fromgit", "flit_core"), "fromgit.py": "X = 'git'"}
    )
    commit(
        tmp_path / "sibling",
        {"pyproject.toml": pyproject("sibling", "flit_core"), "sibling.py": "X = 'sibling'"},
    )
    commit(tmp_path / "library", {"lib.py": "X = 'committed'"})
    git(repo, "submodule", "add", tmp_path / "library", "vendor")
    commit(repo, {"pyproject.toml": pyproject("net"), "src/net/__init__.py": "X = 0", "table.bin": b"\0"})
    venv = Venv(tmp_path / "venv").install(
        "six==1.16.0", f"git+file://{tmp_path}/fromgit", "-e", repo, "-e", "../sibling"
    )
    git(write(repo, {"train.py": SCRIPT}), "add", "train.py")
    write(
        repo,
        {"src/net/__init__.py": "from .new import X", "src/net/new.py": "X = 'new'", "table.bin": b"\0\xff"},
    )
    write(repo, {"vendor/lib.py": "X = 'edited'"})
    printed, files = run(venv.python, "-B", "train.py", "--lr", "a b").stdout, tree(repo)
    cli("capture", "--python", venv.python, "-o", "../record.json")
    edit_record(argv=["train.py", "--lr", "a b"])
    for folder, name in (
        (repo / "vendor", "lib.py"),
        (repo, "train.py"),
        ("../fromgit", "fromgit.py"),
        ("../sibling", "sibling.py"),
    ):
        commit(folder, {name: "raise SystemExit('moved on')"})
    source = tree(repo, skip=())

    finished = cli("restore", "../record.json", "../again", input="y\n", env=installer)
    assert f"Install with {request.node.callspec.id}" in finished.stderr
    assert finished.stdout.startswith("No significant differences")
    assert tree("../again/code") == files
    assert run("sh", "-c", finished.stdout.splitlines()[-1]).stdout == printed
    assert set(capture(python="../again/venv").python_packages) == {"fromgit", "net", "sibling", "six"}
    assert tree(repo, skip=()) == source


def edit_record(**changes):
    fields = json.loads(Path("../record.json").read_text())
    for path, value in changes.items():
        section, _, name = path.rpartition("__")
        (fields[section] if section else fields)[name] = value
    Path("../record.json").write_text(json.dumps(fields))


@pytest.fixture
def recorded(repo, tmp_path):
    write(repo, {"train.py": "edited\n"})
    cli("capture", "--python", Venv(tmp_path / "venv").python, "-o", "../record.json")


def restore(*options, status, **more):
    return cli("restore", "../record.json", "../again", *options, status=status, **more)


def refusal(*options):
    message = restore("--yes", *options, status=2).stderr.splitlines()[-1]
    assert not os.path.exists("../again")
    return message


@pytest.mark.slow
def test_it_asks_first_and_a_dry_run_does_nothing(recorded):
    assert "1. Fetch commit" in restore("--dry-run", status=0).stdout
    for answer in ("", "n\n"):
        assert "--yes" in restore(status=2, input=answer).stderr
    assert not os.path.exists("../again")


@pytest.mark.slow
def test_the_commit_comes_from_the_remote_or_from_a_named_clone(recorded, repo, tmp_path):
    git(tmp_path, "clone", "--bare", repo, "remote.git")
    edit_record(git__root="/gone")
    assert "--repo" in refusal()
    assert nshenv.restore("../record.json", "../named", repo="../remote.git", code_only=True).matches
    edit_record(git__remote_url=(tmp_path / "remote.git").as_uri())
    assert nshenv.restore("../record.json", "../fetched", code_only=True).matches
    edit_record(git__commit_hash="a" * 40)
    assert f"cannot fetch commit {'a' * 40}" in refusal()


@pytest.mark.slow
def test_a_missing_altered_or_resealed_patch(recorded):
    header, _, body = Path("../record.patch").read_bytes().partition(b"\n")
    forged = body.replace(b"+edited", b"+forged")
    write("..", {"record.patch": header + b"\n" + forged})
    assert "does not match its digest" in refusal()
    digests = (hashlib.sha256(data).hexdigest().encode() for data in (body, forged))
    write("..", {"record.patch": header.replace(*digests) + b"\n" + forged})
    assert "does not give the code" in refusal()
    os.remove("../record.patch")
    assert "is missing; give it with --patch" in refusal()
    assert "git.changes_sha256" in restore("--yes", "--no-patch", "--code-only", status=1).stdout


@pytest.mark.slow
def test_a_missing_python(recorded):
    edit_record(python_version="3.99.0 (main)")
    assert "Python 3.99.0 is not installed here" in refusal()
    assert "python_version" in restore("--yes", "--python", "../venv", status=1).stdout


@pytest.mark.slow
def test_a_package_that_will_not_install_is_named_and_the_rest_is_installed(recorded, installer):
    edit_record(python_packages={"six": {"version": "1.16.0"}, "idna": {"version": "0.0.0.404"}})
    finished = restore("--yes", status=1, env=installer)
    assert "idna would not install" in finished.stderr
    assert finished.stdout.startswith("1 significant difference")
    assert run("../again/venv/bin/python", "-c", "import six; print(six.__version__)").stdout == "1.16.0\n"


def test_a_destination_that_is_not_empty(recorded):
    write("../again", {"mine": "mine"})
    assert "choose another destination" in restore("--yes", status=2).stderr
    assert os.listdir("../again") == ["mine"]


@pytest.mark.slow
def test_a_conda_record_that_cannot_be_built_gives_the_code_and_an_environment_file(recorded):
    edit_record(conda={"name": "lab", "packages": {"python": {"version": "3.11.7", "build": "0"}}})
    edit_record(python_packages={"own": {"version": "1", "url": Path.cwd().as_uri(), "editable": True}})
    assert (
        "conda env create"
        in restore("--yes", status=1, env={"PATH": "/usr/bin:/bin", "MAMBA_EXE": ""}).stderr
    )
    assert f"-e {Path('../again/code').resolve().as_uri()}" in Path("../again/environment.yml").read_text()
    assert sorted(os.listdir("../again")) == ["code", "environment.yml"]


@pytest.mark.parametrize(
    "text", ["--upload-pack=touch x", "a\n--index-url=x", "../../outside", "ext::sh -c x"]
)
def test_an_unsafe_record_is_refused_before_anything_runs(recorded, tmp_path, text):
    sound = Path("../record.json").read_text()
    fake_git(tmp_path / "bin", f"touch {tmp_path}/ran")
    for change in (
        {"git__remote_url": text},
        {"git__commit_hash": text},
        {"git__submodules": {text: "a" * 40}},
        {"python_packages": {text: {"version": "1"}}},
        {"python_packages": {"a": {"version": text}}},
        {"python_packages": {"a": {"version": "1", "url": text}}},
    ):
        Path("../record.json").write_text(sound)
        edit_record(**change)
        with pytest.raises(nshenv.NshenvError, match="refusing the record"):
            nshenv.restore("../record.json", "../again")
    assert not (os.path.exists("../again") or os.path.exists("../ran"))


def test_paths_in_the_printed_command_lead_into_the_restored_code(recorded, repo):
    edit_record(argv=["-m", "net.train", f"{repo}/runs", f"--config={repo}/a.yaml", "/data", "a=b"])
    restored = nshenv.restore("../record.json", "../again", code_only=True)
    assert (
        restored.command
        == f"cd {restored.code} && python -m net.train {restored.code}/runs --config={restored.code}/a.yaml /data a=b"
    )


@pytest.mark.network
def test_a_plain_install_of_the_project_is_rebuilt_and_its_build_folder_is_no_change(repo, tmp_path):
    commit(repo, {"pyproject.toml": pyproject("train")})
    nshenv.save(Venv(tmp_path / "venv").install(repo).capture(), "../record.json")
    assert "plain install" in restore("--yes", status=0).stderr


def test_a_wandb_run_of_a_console_script_with_no_arguments(repo, tmp_path):
    write(repo, {"train.py": "edited\n"})
    metadata = {
        "os": "Linux",
        "python": "CPython 3.11.7",
        "startedAt": "2026-01-02T03:04:05Z",
        "executable": str(tmp_path / "venv/bin/python"),
        "program": str(tmp_path / "venv/bin/fit"),
        "args": [],
        "root": str(repo),
        "git": {"commit": git(repo, "rev-parse", "HEAD"), "remote": str(repo)},
    }
    write(tmp_path, {"venv/pyvenv.cfg": ""})
    files = {"wandb-metadata.json": json.dumps(metadata), "diff.patch": f"{git(repo, 'diff')}\n".encode()}
    restored = nshenv.restore(write(tmp_path / "run/files", files).parent, "../again", code_only=True)
    assert (restored.argv, (restored.code / "train.py").read_text()) == (["fit"], "edited\n")
