"""A pack is untrusted, whole or absent, and on request anonymous."""

import getpass
import hashlib
import json
import os
import resource
import shutil
import signal
import socket
import stat
import zipfile
from pathlib import Path

import pytest

import nshenv
from support import DATA, UV, Venv, cli, commit, fake_git, git, run, skip_for_want_of, tree, wheel, write


@pytest.fixture(scope="module")
def sample():
    with zipfile.ZipFile(DATA / "formats/pack-1.zip") as archive:
        return {entry.filename: (entry, archive.read(entry)) for entry in archive.infolist()}


def rewritten(sample, extra=(), replaced=None, is_listed=False):
    members = {name: data for name, (_, data) in sample.items()} | (replaced or {})
    if is_listed:
        manifest = json.loads(members["nshenv-pack.json"])
        listed = {**(replaced or {}), **{entry.filename: data for entry, data in extra}}
        manifest["members"] |= {
            name: [len(data), hashlib.sha256(data).hexdigest()] for name, data in listed.items()
        }
        members["nshenv-pack.json"] = json.dumps(manifest)
    with zipfile.ZipFile("bad.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for entry, data in [*members.items(), *extra]:
            archive.writestr(entry, data)
    return "bad.zip"


def entry(name, mode=stat.S_IFREG):
    info = zipfile.ZipInfo(name)
    info.external_attr = mode << 16
    return info


def test_the_sample_of_format_1_opens_in_every_command():
    pack = DATA / "formats/pack-1.zip"
    assert "train.py" in cli("show", pack).stdout and "valid" in cli("validate", pack).stdout
    assert not nshenv.diff(pack, pack) and "net" in cli("export", pack).stderr
    nshenv.check(pack, nshenv.load(pack))
    restored = nshenv.restore(pack, "again", code_only=True)
    assert restored.matches and "edited" in (restored.code / "train.py").read_text()
    assert nshenv.pack(pack, "copy.zip") == [] and nshenv.load("copy.zip") == nshenv.load(pack)


@pytest.mark.parametrize("name", ["pack-2.zip", "attempt-2"])
def test_the_samples_of_format_2_restore_with_their_checkout_gone(name):
    restored = nshenv.restore(DATA / "formats" / name, "again", code_only=True)
    assert restored.matches and git(restored.code, "log", "--format=%s") == "Add the model"
    assert (restored.code / "model.py").read_text() == "WIDTH = 8\n"
    assert "edited" in (restored.code / "train.py").read_text()


@pytest.mark.slow
def test_a_missing_git_is_named_and_the_variables_of_a_hook_lead_nowhere(repo, tmp_path):
    pack, before = DATA / "formats/pack-2.zip", tree(repo, skip=())
    arguments = ("restore", pack, "../again", "--yes", "--code-only")
    assert "git is not installed" in cli(*arguments, status=2, env={"PATH": tmp_path}).stderr
    cli(*arguments, env={"GIT_DIR": repo / ".git", "GIT_INDEX_FILE": repo / ".git/index"})
    assert tree(repo, skip=()) == before


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ([(entry("../outside"), b"")], "leads outside"),
        ([(entry("/tmp/outside"), b"")], "leads outside"),
        ([(entry("files/%2E%2E/%2E%2E/outside"), b"")], "leads outside"),
        ([(entry("files\\..\\..\\outside"), b"")], "leads outside"),
        ([(entry("code/.git/config"), b"")], "leads outside"),
        ([(entry("files/link", stat.S_IFLNK), b"/etc")], "is a link"),
        (
            [(entry(f"files/{number}"), b"") for number in range(50_001)],
            "more than the limit of 50,000 files",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0][0].filename,
)
def test_an_unsafe_entry_is_refused_before_anything_runs(sample, tmp_path, extra, cause):
    pack = rewritten(sample, extra, is_listed=True)
    fake_git(tmp_path / "bin", f"touch {tmp_path}/ran")
    with pytest.raises(nshenv.NshenvError, match=f"refusing the pack: .*{cause}"):
        nshenv.rerun(pack, "again")
    assert sorted(os.listdir()) == ["bad.zip", "bin"]


@pytest.mark.slow
def test_an_altered_unlisted_cut_or_swelling_pack_is_refused(sample):
    def refusal(pack):
        def cap():
            resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

        message = cli("restore", pack, "again", "--yes", "--code-only", status=2, preexec_fn=cap).stderr
        assert not os.path.exists("again")
        return message

    forged = {"code/train.py": sample["code/train.py"][1].swapcase()}
    assert "does not match its digest" in refusal(rewritten(sample, replaced=forged))
    assert "not those of its commit" in refusal(rewritten(sample, replaced=forged, is_listed=True))
    assert "was altered" in refusal(rewritten(sample, [(entry("files/extra"), b"")]))
    Path("cut.zip").write_bytes((DATA / "formats/pack-1.zip").read_bytes()[:-100])
    assert "truncated" in refusal("cut.zip")
    with zipfile.ZipFile(rewritten(sample), "a") as archive:
        archive.writestr("files/bomb", b"")
        archive.getinfo("files/bomb").file_size = 5 << 30
    assert "larger than the limit of 4,096 MiB" in refusal("bad.zip")


@pytest.mark.slow
def test_a_killed_pack_leaves_nothing_that_looks_finished(repo, tmp_path):
    nshenv.record_run("../run", skip="python_packages")
    fake_git(tmp_path / "bin", 'case "$KILL$*" in yes*" ls-tree "*) kill -KILL $PPID;; esac')
    cli(
        "pack",
        "../run",
        "-o",
        "../out/run.zip",
        env={"KILL": "yes", "TMPDIR": tmp_path},
        status=-signal.SIGKILL,
    )
    assert [name for name in os.listdir("../out") if not name.endswith(".nshenv-tmp")] == []
    nshenv.pack("../run", "../out/run.zip")
    assert "already exists" in cli("pack", "../run", "-o", "../out/run.zip", status=2).stderr


def test_what_is_too_large_or_holds_a_credential_is_left_out_and_named(repo, caplog):
    write(repo, {"small.bin": "1", "large.bin": "1" * 2000, "hub.txt": "hf_" + "aB3" * 11})
    nshenv.record_run("../run", inputs=["small.bin", "large.bin", "hub.txt"], skip="python_packages")
    assert nshenv.pack("../run", "../run.zip", max_input_size=1000) == [
        "hub.txt (it holds a credential, or is encrypted in git; --input takes it)",
        "large.bin (too large; see --max-input-size)",
    ]
    with zipfile.ZipFile("../run.zip") as archive:
        assert [name for name in archive.namelist() if name.startswith("files/")] == ["files/small.bin"]
    assert "The pack leaves out: hub.txt" in caplog.text


@pytest.mark.slow
def test_git_lfs_files_are_in_the_pack(repo, tmp_path):
    if not shutil.which("git-lfs"):
        skip_for_want_of("git-lfs")
    git(repo, "lfs", "install", "--skip-repo")
    commit(repo, {".gitattributes": "*.bin filter=lfs -text", "weights.bin": b"\0one"})
    nshenv.pack(nshenv.record_run("../run", skip="python_packages"), "../run.zip")
    files = tree(repo)
    os.chdir(tmp_path)
    shutil.rmtree(repo)
    assert tree(nshenv.restore("run.zip", "again", code_only=True).code) == files


@pytest.mark.slow
def test_an_anonymous_pack_names_nobody_and_still_repeats(tmp_path):
    home = tmp_path / "home" / "mkowalska"
    os.environ.update(
        HOME=str(home), LOGNAME="mkowalska", PATH=f"{os.environ['PATH']}:{os.path.dirname(UV)}:{home}/bin"
    )
    os.environ.update(
        GIT_AUTHOR_NAME="Maja Kowalska", GIT_AUTHOR_EMAIL="maja@lab.invalid", MASTER_ADDR="10.1.2.3"
    )
    os.environ.update(SLURM_JOB_ID="1", SLURM_JOB_NODELIST="gpunode7", SLURM_JOB_ACCOUNT="kowalska-lab")
    project = write(
        home / "project", {"train.py": "", "old.py": "in the history alone", "../data/rows.txt": "1"}
    )
    commit(project)
    os.remove(project / "old.py")
    commit(project)
    git(project, "remote", "add", "origin", "git@git.lab.invalid:mkowalska/project.git")
    write(project, {"train.py": "import net, sys; print(open(sys.argv[1]).read())"})
    venv = Venv(home / "venv").install(wheel(home, "net", "1.0"))
    cli("run", "-o", home / "run", "--", venv.python, "train.py", home / "data/rows.txt", cwd=project)
    nshenv.pack(home / "run", "run.zip", anonymous=True)
    with zipfile.ZipFile("run.zip") as archive:
        text = "".join(name + archive.read(name).decode("latin-1") for name in archive.namelist())
    traces = [
        "kowalska",
        "maja",
        "lab.invalid",
        "gpunode7",
        "10.1.2.3",
        "in the history",
        f'"{socket.gethostname()}"',
    ]
    assert [trace for trace in (*traces, f'"{getpass.getuser()}"') if trace in text.lower()] == []
    write(project, {"LICENSE.py": "# Copyright Maja Kowalska"})
    with pytest.raises(nshenv.NshenvError, match="name the user, host or home: code/LICENSE"):
        nshenv.pack(nshenv.record_run(home / "second", git_root=project), "second.zip", anonymous=True)
    shutil.rmtree(home)
    assert nshenv.rerun("run.zip", "again")


@pytest.mark.slow
def test_a_submodule_keeps_a_folder_that_is_named_as_its_neighbour(repo):
    commit(repo / "flash", {"flash_attn/api.py": "one"})
    commit(repo / "flash_attn", {"setup.py": "two"})
    commit(repo)
    nshenv.pack(nshenv.record_run("../run", skip="python_packages"), "../run.zip")
    assert tree(nshenv.restore("../run.zip", "../again", code_only=True).code) == tree(repo)


@pytest.mark.slow
def test_a_local_wheel_keeps_its_scripts_data_and_headers(repo, tmp_path):
    os.environ["PATH"] += os.pathsep + os.path.dirname(UV)
    files = {
        "tool.py": "def main(): print('entry point')",
        "tool-1.0.dist-info/entry_points.txt": "[console_scripts]\ntool = tool:main\n",
        "tool-1.0.data/scripts/prepare": "#!python\nimport sys; print(sys.prefix)\n",
        "tool-1.0.data/scripts/launch.sh": "#!/bin/sh\necho launched\n",
        "tool-1.0.data/data/share/tool/table.txt": "1 2 3",
        "tool-1.0.data/headers/tool.h": "int tool;",
    }
    # With a space in its path, a script starts its Python by way of sh.
    venv = Venv(tmp_path / "the venv").install("--no-cache", wheel(tmp_path / "dist", "tool", "1.0", files))
    record = nshenv.record_run("../run", python=venv.python)
    shutil.rmtree(tmp_path / "dist")
    assert nshenv.pack(record, "../run.zip") == []
    write(venv.folder, {"share/tool/table.txt": "edited"})
    assert "the package tool" in nshenv.pack(record, "../edited.zip")[0]
    shutil.rmtree(venv.folder)
    restored = nshenv.restore("../run.zip", "../again")
    assert restored.matches and (restored.venv / "share/tool/table.txt").read_text() == "1 2 3"
    printed = [run(restored.venv / "bin" / name).stdout.strip() for name in ("tool", "prepare", "launch.sh")]
    assert printed == ["entry point", str(restored.venv), "launched"]
    assert [file.read_text() for file in restored.venv.glob("include/**/tool/tool.h")] == ["int tool;"]


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "has_commit"), [("sha1", True), ("sha256", True), ("sha256", False)])
def test_a_repository_of_either_hash_comes_back_where_sha256_is_gits_default(tmp_path, algorithm, has_commit):
    project = tmp_path / "project"
    git(tmp_path, "init", f"--object-format={algorithm}", project)
    if has_commit:
        commit(project, {"train.py": "one"})
    files = tree(write(project, {"train.py": "two", "table.py": b"\0binary"}))
    os.environ["GIT_DEFAULT_HASH"] = "sha256"
    nshenv.record_run("run", git_root=project, skip="python_packages")
    nshenv.pack("run", "run.zip")
    for source in ("run", "run.zip"):
        restored = nshenv.restore(source, f"from-{source}", code_only=True)
        assert restored.matches and tree(restored.code) == files
