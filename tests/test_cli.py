import json
import os
import pty
import subprocess

import pytest

import nshenv
from support import BIN, DATA, Venv, capture, cli, git, write

SAMPLE = DATA / "formats" / "record-1.json"


def test_show_fits_a_screen_and_leads_with_what_matters(repo):
    os.environ.update(PL_GLOBAL_SEED="abc", SLURM_JOB_ID="42")
    write(repo, {"train.py": "edited"})
    lines = cli("show").stdout.splitlines()
    assert [line.split()[0] for line in lines[:7]] == [
        "Code",
        "Python",
        "torch",
        "GPUs",
        "CPUs",
        "Memory",
        "Job",
    ]
    assert f"{git(repo, 'rev-parse', 'HEAD')[:12]} on main, dirty (1 changed)" in lines[0]
    assert "seed: the variable PL_GLOBAL_SEED is not a whole number" in lines[-1]
    assert len(lines) <= 24


def test_show_of_a_saved_record():
    assert "1 x NVIDIA H100, 79.0 GiB, driver 580.65.06" in cli("show", SAMPLE).stdout
    assert "python_packages.torch.version" in cli("show", SAMPLE, "--all").stdout
    assert json.loads(cli("show", SAMPLE, "--format", "json").stdout) == json.loads(SAMPLE.read_text())


def test_show_does_not_state_what_git_could_not_tell(repo, tmp_path):
    git(repo, "worktree", "add", tmp_path / "linked")
    os.chdir(tmp_path / "linked")
    repo.rename(tmp_path / "moved")
    shown = cli("show").stdout
    assert "no commit" not in shown and "detached" not in shown and "git" in shown


def test_hints_for_a_dotted_package_and_a_folder_without_python():
    assert (
        "python_packages.ruamel-yaml?"
        in cli("diff", SAMPLE, "--only", "python_packages.ruamel.yaml", status=2).stderr
    )
    assert "holds no Python" in cli("show", "--python", ".", status=2).stderr


def test_capture_writes_once_unless_forced_and_validate_accepts_it():
    assert cli("capture", "-o", "record.json").stdout == ""
    first = nshenv.load("record.json")
    assert "--force" in cli("capture", "-o", "record.json", status=2).stderr
    cli("capture", "-o", "record.json", "--force")
    assert nshenv.load("record.json").captured_at > first.captured_at
    write(".", {"bad.json": json.dumps(json.loads(SAMPLE.read_text()) | {"sede": 1})})
    finished = cli("validate", "bad.json", "record.json", status=1)
    assert (finished.stdout, "sede" in finished.stderr) == ("record.json: valid\n", True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["frobnicate"],
        ["show", "--format", "xml"],
        ["show", "--python", "/no/such/python"],
        ["show", "--python", "/bin/true"],
        ["show", "--timeout", "0"],
        ["show", SAMPLE, "--python", "python"],
        ["capture", "--skip", "hardwear"],
        ["capture", "--skip", "python_packages.*"],
        ["capture", "--skip", "python_packages.six.path"],
        ["capture", "-o", "."],
        ["lock", "-"],
        ["diff", "."],
        ["diff", SAMPLE, "--ignore", "ipython"],
        ["diff", SAMPLE, SAMPLE, "--python", "python"],
        ["snapshot", "copy"],
    ],
    ids=lambda arguments: " ".join(os.path.basename(str(item)) for item in arguments),
)
def test_wrong_use_exits_with_2_and_a_message(arguments):
    finished = cli(*arguments, status=2)
    assert (finished.stdout, bool(finished.stderr), os.listdir()) == ("", True, [])


def test_it_says_when_another_virtualenv_is_active(tmp_path):
    venv = Venv(tmp_path / "active")
    assert f"--python {venv.folder}" in cli("show", env={"VIRTUAL_ENV": venv.folder}).stderr
    assert cli("show", "--python", venv.folder, env={"VIRTUAL_ENV": venv.folder}).stderr == ""
    assert cli("show", env={"VIRTUAL_ENV": BIN.parent}).stderr == ""


def on_terminal(*arguments):
    ours, theirs = pty.openpty()
    env = {**{k: v for k, v in os.environ.items() if k != "NO_COLOR"}, "TERM": "xterm"}
    with subprocess.Popen([BIN / "nshenv", *arguments], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        output = b""
        try:
            while chunk := os.read(ours, 65536):
                output += chunk
        except OSError:
            os.close(ours)
    return output.decode()


def test_on_a_terminal_context_is_dimmed_and_long_work_shows_progress(repo):
    nshenv.save(capture(), "../records/a.json")
    nshenv.save(capture(base_dir="runs"), "../records/b.json")
    output = on_terminal("diff", "../records")
    assert "\x1b[2mcontext" in output
    assert "Reading record 2 of 2" in output
    assert "Copying file" in on_terminal("snapshot", "../copy")


def test_on_a_narrow_terminal_paths_and_versions_stay_whole():
    os.environ["COLUMNS"] = "50"
    for version in ("1.26.4", "2.4.6"):
        nshenv.save(
            nshenv.EnvironmentConfig(schema_version=1, python_packages={"numpy": {"version": version}}),
            f"{version}.json",
        )
    assert {"python_packages.numpy.version:", "1.26.4", "(upgraded)"} <= set(on_terminal("diff", ".").split())
