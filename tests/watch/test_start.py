"""`nshenv run` starts its command before it has described the run. Nothing may be lost by that."""

import json
import os
import sys
from pathlib import Path

import pytest

import nshenv
from support import BIN, Venv, cli, cli_process, commit, dist_info, git, problems, python, run, write

pytestmark = pytest.mark.slow


def test_a_kill_in_the_first_moment_leaves_a_record_that_says_so(repo):
    command = ["sh", "-c", "kill -9 $PPID", "--token=hf_" + "a1" * 17]
    cli_process("run", "-o", "../killed", "--", *command, status=-9)
    record = nshenv.load("../killed")
    assert record.run.command == [*command[:3], "--token=***"]
    assert nshenv.list_runs("../killed")[0]["status"] == "unfinished"
    assert "before it had described the run" in cli("show", "../killed").stdout
    cli("validate", "--strict", "../killed")
    cli("run", "-o", "../whole", "--", *command[:2], "true", command[3])
    assert nshenv.diff("../killed", "../whole", ignore="params").verdict == "unknown"
    cli("run", "-o", "../killed", "--on-drift", "error", "--", "true")
    assert nshenv.load("../killed").git.commit_hash == git(repo, "rev-parse", "HEAD")


def test_the_code_is_that_of_the_start_although_the_command_changes_it_at_once(repo):
    first = git(repo, "rev-parse", "HEAD")
    write(repo, {"train.py": "print('edited')\n", "new.py": "print('new')\n"})
    before = nshenv.GitRepositoryConfig.from_current_environment(repo)
    cli(
        "run",
        "-o",
        "../a",
        "--",
        "sh",
        "-c",
        "echo later >train.py; rm new.py; echo 1 >made.py; git commit -qam m",
    )
    recorded = nshenv.load("../a").git
    assert (recorded.commit_hash, recorded.changes_sha256) == (first, before.changes_sha256)
    cli("restore", "../a", "../back", "--code-only", "--yes")
    restored = {path.name: path.read_text() for path in Path("../back/code").glob("*.py")}
    assert restored == {"train.py": "print('edited')\n", "new.py": "print('new')\n"}


def test_a_package_that_is_installed_or_removed_in_the_first_moment_is_named(repo, tmp_path):
    venv = Venv(tmp_path / "venv")
    dist_info(venv.site, "kept", "1.0")
    old = dist_info(venv.site, "old", "1.0")
    new = dist_info(tmp_path, "New-One", "2.0")
    script = f"import os; os.rename({str(new)!r}, {str(venv.site / new.name)!r}); os.rename({str(old)!r}, '../gone')"
    commit(repo, {"train.py": script})
    # The interpreter is asked to describe itself only after nshenv's imports, so the script comes first.
    cli_process("run", "-o", "../a", "--", venv.python, "train.py")
    record = nshenv.load("../a")
    assert problems(record).keys() == {"python_packages.new-one", "python_packages.old"}
    assert record.python_packages["kept"].version == "1.0"


def test_a_command_may_clear_the_runs_folder_and_make_it_anew(repo):
    write(repo, {"train.py": "edited"})
    cli_process("run", "-o", "../out", "--", "sh", "-c", "rm -r ../out; sleep 2; mkdir ../out")
    assert nshenv.load("../out").run.exit_code == 0
    assert "+edited" in Path("../out/environment.patch").read_text()


def test_the_command_waits_for_no_slow_import(repo):
    code = """
        import subprocess, sys
        from nshenv._cli import main
        start = subprocess.Popen.__init__
        def noting(self, command, **options):
            if command == ["true"]:
                print({"dataclasses", "logging", "packaging", "psutil", "pydantic"} & set(sys.modules), flush=True)
            start(self, command, **options)
        subprocess.Popen.__init__ = noting
        main()
    """
    assert python(code, "run", "--", "true") == "set()"


@pytest.mark.parametrize(
    "line",
    [
        "run -o ../b true",
        "capture",
        "resume .",
        "show ../a",
        "report ../a",
        "ls ..",
        "diff ../a",
        "lock ../lock",
        "check ../a",
        "why made",
    ],
)
def test_a_command_that_hands_over_no_model_imports_no_pydantic(repo, line):
    cli("run", "-o", "../a", "--", "touch", "made")
    finished = run(sys.executable, "-X", "importtime", BIN / "nshenv", *line.split(), status=None)
    assert finished.returncode in (0, 1) and " nshenv._cli\n" in finished.stderr
    assert "pydantic" not in finished.stderr


def test_what_the_commands_write_is_what_the_model_would(repo):
    write(repo, {"train.py": "open('loss.json', 'w').write('{\"loss\": 0.5}')"})
    cli("run", "-o", "../a", "--", sys.executable, "train.py", "--lr", "1e-3")
    cli("capture", "-o", "../captured.json")
    for file in (Path("../a/environment.json"), Path("../captured.json")):
        nshenv.save(
            nshenv.EnvironmentConfig.model_validate_json(file.read_text()), "../again.json", overwrite=True
        )
        assert json.loads(Path("../again.json").read_text()) == json.loads(file.read_text())


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"editable":false', '"editable":"perhaps"', "editable"),
        ('"installer":', '"instaler":', "instaler"),
        ('},\n  "', '}\n  "', "not JSON"),
        ('"exit_code": 0', '"exit_code": "none"', "exit_code"),
    ],
)
def test_a_damaged_record_is_refused_beside_sound_ones_that_it_resembles(repo, old, new, named):
    cli("run", "-o", "../runs/a", "--", sys.executable, "train.py")
    text = Path("../runs/a/environment.json").read_text()
    start = text.index('"python_packages"')
    write("../runs", {"b/environment.json": (text[:start] + text[start:].replace(old, new, 1)).encode()})
    write("../runs", {"c/environment.json": text.encode()})
    assert named in cli("diff", "../runs", status=2).stderr
    assert [row["status"] for row in nshenv.list_runs("../runs")] == ["ok", "damaged", "ok"]


def test_a_folder_that_is_cleared_later_gets_its_record_and_code_again(repo):
    write(repo, {"train.py": "edited"})
    wait = "until test -e ../out/environment.code.zip; do sleep 0.1; done; sleep 0.5"
    cli("run", "-o", "../out", "--", "sh", "-c", f"{wait}; rm -r ../out; mkdir ../out")
    assert "deletes its own folder" in nshenv.load("../out").run.unseen[0]
    assert {path.suffix for path in Path("../out").iterdir()} == {".json", ".patch", ".txt", ".zip"}


def test_a_list_that_the_calling_loop_reads_is_an_input_only_if_the_command_reads_on(repo):
    write(repo, {"list.txt": "true\ncat\nmore\n"})
    run("bash", "-c", 'while read name; do "$0" run -o ../$name -- $name; done < list.txt', BIN / "nshenv")
    assert (list(nshenv.load("../true").inputs), list(nshenv.load("../cat").inputs)) == ([], ["list.txt"])


def test_the_command_runs_if_nshenvs_parent_is_another_users():
    if os.getuid():
        pytest.skip("only root can become another user")
    code = """
        import os, nshenv._attempt.running, nshenv._cli.app, nshenv._cli.running
        os.setuid(65534)
        os.chdir("/")
        nshenv._cli.main()
    """
    assert python(code, "run", "-o", "/dev/null/run", "echo", "ran") == "ran"
