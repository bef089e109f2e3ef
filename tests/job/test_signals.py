"""A job's signals reach the job, and a killed command leaves nothing in the way."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import nshenv
from support import BIN, capture, cli, fake_git, git, problems, python, tree, wait_for, write

SIGNALLED_JOB = """
    import os, signal, sys, threading, typing, nshenv, psutil

    class Preempted(Exception):
        pass

    def handler(number, frame):
        raise error()

    def interrupt():
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait(0.2)

    class Lab(nshenv.EnvironmentConfig):
        data: typing.Annotated[str | None, nshenv.ReadBy(interrupt)] = None

    signal.signal(signal.SIGTERM, handler)
    os.environ["JOB"] = str(os.getpid())
    for error in (Preempted, TimeoutError, ValueError, RuntimeError, KeyboardInterrupt):
        for moment in ("status", "hash-object", "read-tree", "diff-index", "a reader"):
            os.environ["MOMENT"] = moment
            try:
                cls = Lab if moment == "a reader" else nshenv.EnvironmentConfig
                nshenv.record_run("../run", cls=cls, skip="python_packages")
            except error:
                assert not psutil.Process().children(), (error, moment)
            else:
                sys.exit(f"{error} was swallowed at {moment}")
    print(os.path.exists("../run"))
"""


@pytest.mark.slow
def test_what_a_signal_handler_raises_reaches_the_caller_and_leaves_no_child(repo, tmp_path):
    write(repo, {"train.py": "edited"})
    fake_git(tmp_path / "bin", 'case "$*" in *" $MOMENT "*) kill -TERM $JOB; sleep 600;; esac')
    assert python(SIGNALLED_JOB) == "False"


@pytest.mark.slow
def test_a_signal_at_any_moment_of_record_run_is_never_swallowed(repo):
    write(repo, {"train.py": "edited"})
    code = """
        import random, signal, time, nshenv, psutil

        def handler(number, frame):
            raised.append(True)
            raise TimeoutError

        signal.signal(signal.SIGALRM, handler)
        nshenv.record_run("../warm")
        began = time.monotonic()
        nshenv.record_run("../warm")
        duration, chance, caught, raised = time.monotonic() - began, random.Random(0), [], []
        for number in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.02, 1) * duration)
                nshenv.record_run("../warm")
                signal.setitimer(signal.ITIMER_REAL, 0)
            except TimeoutError:
                caught.append(True)
        print(len(caught) > 10, len(raised) - len(caught), psutil.Process().children())
    """
    assert python(code) == "True 0 []"


@pytest.mark.slow
def test_record_run_runs_no_finalizer_in_which_python_would_drop_a_handlers_exception(repo):
    write(repo, {"train.py": "edited"})
    code = """
        import gc, sys, nshenv
        nshenv.record_run("../warm")
        gc.disable()
        called = set()
        sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
        nshenv.record_run("../warm")
        sys.setprofile(None)
        print(sorted(called & {"record_run", "__del__", "_remove", "remove"}))
    """
    assert python(code) == "['record_run']"


COUNTING_COMMAND = """
import pathlib, signal, sys, time
seen = []
signal.signal(signal.SIGTERM, lambda *_: seen.append(1))
pathlib.Path(sys.argv[1]).touch()
while not seen:
    time.sleep(0.01)
time.sleep(1)
sys.exit(40 + len(seen))
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.slow
def test_a_snapshots_command_gets_a_signal_exactly_once(repo, tmp_path, send):
    command = [
        BIN / "nshenv",
        "snapshot",
        "../frozen",
        "--",
        sys.executable,
        "-c",
        COUNTING_COMMAND,
        tmp_path / "ready",
    ]
    with subprocess.Popen(command, start_new_session=True) as process:
        wait_for((tmp_path / "ready").exists)
        children = psutil.Process(process.pid).children()
        send(process.pid, signal.SIGTERM)
    assert process.returncode == 41 and not any(child.is_running() for child in children)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize(
    ("arguments", "moment"),
    [("snapshot ../out/copy", "ls-files"), ("restore ../record.json ../out/copy --yes --code-only", "apply")],
)
def test_a_killed_snapshot_or_restore_starts_clean(repo, tmp_path, arguments, moment, number):
    write(repo, {"train.py": "edited"})
    nshenv.record_run("..", filename="record.json")
    fake_git(
        tmp_path / "bin",
        f'case "$KILL$*" in yes*" {moment} "*) kill -{int(number)} $PPID; sleep 1; exit 1;; esac',
    )
    assert cli(*arguments.split(), env={"KILL": "yes"}, status=None).returncode in (-number, 128 + number)
    cli(*arguments.split())
    assert os.listdir("../out") == ["copy"] and not list(Path("../out").rglob("*unfinished*"))
    assert tree("../out/copy/code" if "restore" in arguments else "../out/copy") == tree(repo)
    assert "not an empty folder" in cli(*arguments.split(), status=2).stderr


def test_what_a_handler_raises_as_a_thread_starts_reaches_the_caller(repo):
    def handler(number, frame):
        raise TimeoutError

    def interrupt(frame, event, function):
        if event == "c_return" and function.__name__ in ("start_new_thread", "start_joinable_thread"):
            time.sleep(0.1)  # The thread is under way before its starter goes on.
            signal.raise_signal(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError):
            sys.setprofile(interrupt)
            capture(skip="python_packages")
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGUSR1, before)


def reap_all(number, frame):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


@pytest.mark.parametrize("action", [signal.SIG_IGN, reap_all])
def test_a_failed_git_is_a_failure_in_a_job_that_takes_its_childrens_statuses(repo, tmp_path, action):
    head = git(repo, "rev-parse", "HEAD")
    fake_git(tmp_path / "bin", 'case "$*" in *" config "*) echo broken >&2; exit 3;; esac')
    before = signal.signal(signal.SIGCHLD, action)
    try:
        record = capture(skip="python_packages", git_root=".", strict=False)
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert problems(record)["git.remote_url"] == "git config failed: broken"
    assert record.git.commit_hash == head
