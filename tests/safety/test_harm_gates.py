"""A lock or `--on-drift error` decides before a job's work begins, and never ends or delays it later."""

import subprocess
from pathlib import Path

import pytest

from support import BIN, Venv, cli, wait_for, write
from watching import watched

pytestmark = pytest.mark.slow

LOCK = ["--lock", "../env.lock"]
DRIFT = ["--on-drift", "error"]
TRAINING = """
    import subprocess, sys
    print("epoch 1", flush=True)
    subprocess.run([sys.argv[1], "helper.py"], check=True)
    print("epoch 3")
"""
WHOLE_OUTPUT = "epoch 1\nhelped\nepoch 3\n"


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    return Venv(tmp_path_factory.mktemp("locked") / "venv").add("net", "1.0")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return Venv(tmp_path_factory.mktemp("other") / "venv").add("net", "2.0")


@pytest.fixture(autouse=True)
def _project(repo, locked):
    write(repo, {"train.py": TRAINING, "helper.py": "print('helped')"})
    cli("lock", "../env.lock", "--python", locked.python)


@pytest.mark.parametrize(
    "job",
    [
        "{locked} train.py {other}",
        '{locked} -c \'print("epoch 1", flush=True); import os; os.system("{other} helper.py")\'; echo epoch 3',
        "{locked} -c 'print(\"epoch 1\")' > ../log; cat ../log; {locked} empty.py; {other} helper.py; echo epoch 3",
        """awk 'BEGIN {{ system("echo epoch 1"); system("{other} helper.py"); print "epoch 3" }}'""",
        "echo epoch 1; {other} -I slow.py; echo epoch 3",
        "echo epoch 1; {locked} -c 'import empty'; {other} helper.py; echo epoch 3",
    ],
    ids=[
        "a helper",
        "of a snippet",
        "a later step",
        "of a program that is no Python",
        "unobserved",
        "after a snippet that ran the user's code",
    ],
)
def test_a_python_that_breaks_the_lock_midway_stops_nothing_and_fails_the_run_at_its_end(locked, other, job):
    write(".", {"empty.py": "", "slow.py": "import time; time.sleep(2); print('helped')"})
    line = job.format(locked=locked.python, other=other.python)
    command = line.split() if "train.py" in line else ["sh", "-c", line]
    record, finished = watched(*command, options=LOCK, status=1)
    assert finished.stdout == WHOLE_OUTPUT and "python_packages.net.version: 1.0 -> 2.0" in finished.stderr
    assert record.run.exit_code == 0 and not list(Path("../run").glob("*.refused"))


def test_a_command_that_fails_keeps_its_own_status_after_a_late_mismatch(locked, other):
    job = f"{locked.python} train.py {other.python}; exit 7"
    assert "1.0 -> 2.0" in watched("sh", "-c", job, options=LOCK, status=7)[1].stderr


def test_a_helper_with_another_python_is_no_drift(locked, other):
    for _ in range(2):
        finished = watched(locked.python, "train.py", other.python, options=DRIFT)[1]
        assert (finished.stdout, finished.stderr) == (WHOLE_OUTPUT, "")


def test_drift_in_a_later_step_fails_the_run_at_its_end(locked, other):
    write(".", {"first.py": "", "second.py": "import net; print('trained')"})
    command = ["sh", "-c", f"{locked.python} first.py; $SECOND second.py"]
    watched(*command, options=DRIFT, env={"SECOND": locked.python})
    finished = watched(*command, options=DRIFT, env={"SECOND": other.python}, status=1)[1]
    assert finished.stdout == "trained\n" and "python_packages.net.version: 1.0 -> 2.0" in finished.stderr


def test_the_first_program_is_still_refused_behind_launchers_and_a_question(other):
    job = f"{other.python} -c pass; timeout 100 env A=1 {other.python} helper.py; echo went on"
    assert watched("sh", "-c", job, options=LOCK, status=1)[1].stdout == ""
    assert Path("../run/environment.refused").exists()


def test_a_lock_that_was_never_checked_has_not_passed():
    finished = watched("echo", "ran", options=LOCK, status=1)[1]
    assert finished.stdout == "ran\n" and "was not checked" in finished.stderr


@pytest.mark.parametrize(("gate", "first_step"), [(LOCK, "{python} helper.py"), (DRIFT, "true")])
def test_no_python_waits_for_a_nshenv_that_was_killed(locked, gate, first_step):
    """It is killed after its verdict, or before it, and is not reaped."""
    write(".", {"watchful.py": "import sys; print('started', file=open(sys.argv[1], 'w'))"})
    later = f"{locked.python} watchful.py"
    job = f"{first_step.format(python=locked.python)}; kill -KILL $PPID; {later} ../one; {later} ../two"
    with subprocess.Popen([BIN / "nshenv", "run", "-o", "../run", *gate, "--", "sh", "-c", job]) as process:
        wait_for(Path("../two").exists, seconds=60)
    assert process.returncode == -9
