import inspect
import json
import os
import re
import shlex
from pathlib import Path

import pytest

import nshenv
from nshenv._cli.app import COMMANDS, command_named
from support import BIN, DATA, Venv, capture, cli, git, on_terminal, write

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


def test_a_mistyped_choice_is_refused_in_plain_words():
    assert (
        "--format: 'xml' is not one of table, json, markdown"
        in cli("show", "--format", "xml", status=2).stderr
    )
    assert "--timeout: it must be a number above 0" in cli("show", "--timeout", "soon", status=2).stderr
    assert "Did you mean diff?" in cli("dif", status=2).stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ls a --sort -loss b", {"folders": [Path("a"), Path("b")], "sort": ["-loss"]}),
        (
            "run -o a python -m x --input b -- c",
            {"command": ["python", "-m", "x", "--input", "b", "--", "c"]},
        ),
        ("run --no-patch -- -x -o", {"command": ["-x", "-o"], "patch": False, "run_dir": None}),
        ("bisect a b -y -- pytest -- -k", {"command": ["pytest", "--", "-k"], "yes": True}),
        ("snapshot copy", {"command": []}),
        ("diff - a", {"records": [Path("-"), Path("a")]}),
    ],
)
def test_options_may_stand_anywhere_and_a_command_keeps_its_own(line, expected):
    name, *words = line.split()
    assert command_named(name).parse(words).items() >= expected.items()


def test_a_check_that_passes_says_which_kinds_it_checked():
    cli("lock", "env.lock", "--only", "python,platform")
    assert cli("check", "env.lock").stdout.splitlines()[0].endswith(" Checked: platform, python.")
    assert cli("check", "env.lock", "--only", "python").stdout.splitlines()[0].endswith(" Checked: python.")


@pytest.mark.slow
def test_it_says_when_another_virtualenv_is_active(tmp_path):
    venv = Venv(tmp_path / "active")
    assert f"--python {venv.folder}" in cli("show", env={"VIRTUAL_ENV": venv.folder}).stderr
    assert cli("show", "--python", venv.folder, env={"VIRTUAL_ENV": venv.folder}).stderr == ""
    assert cli("show", env={"VIRTUAL_ENV": BIN.parent}).stderr == ""


@pytest.mark.slow
def test_on_a_terminal_context_is_dimmed_and_long_work_shows_progress(repo):
    nshenv.save(capture(), "../records/a.json")
    nshenv.save(capture(base_dir="runs"), "../records/b.json")
    output = on_terminal("diff", "../records")
    assert "\x1b[2mcontext" in output
    assert "Reading record 1" in output
    assert "\r\x1b[K" in on_terminal("snapshot", "../copy")


def test_at_80_columns_a_diff_is_an_aligned_table_in_colour():
    for name, version in (("before", "12.1.105"), ("after", "12.4.127")):
        packages = {"nvidia-cuda-runtime-cu12": {"version": version}}
        record = nshenv.EnvironmentConfig(
            schema_version=1, python_packages=packages, cwd=f"/{'long/' * 20}{name}"
        )
        nshenv.save(record, f"{name}.json")
    output = on_terminal("diff", "before.json", "after.json", columns=80)
    lines = re.sub(r"\x1b\[[0-9;?]*\w", "", output).split("\r\n\r\n")[-1].splitlines()
    assert "\x1b[31m12.1.105" in output and max(map(len, lines)) <= 80
    assert lines[0].index("after") == lines[1].index("12.4.127") == lines[-1].rindex("...")
    assert lines[-1].endswith("/after") and "nvidia-cuda-runtime-cu12" in output


def test_each_commands_help_names_no_python_type_and_has_an_example_that_parses():
    listed = cli("--help").stdout
    for name in COMMANDS:
        text = cli(name, "--help").stdout
        assert f"\n  {name} " in listed and not re.search(r"<(list|path|str|int|float)|\{[A-Z]", text), text
        example = shlex.split(text.partition("Example:")[2].partition(">")[0])
        assert example[:2] == ["nshenv", name]
        command = command_named(name)
        assert command.parse(example[2:]).keys() == inspect.signature(command.function).parameters.keys()
