"""`nshenv run` changes nothing for its command, and says how that ended."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import nshenv
from support import BIN, cli, everything_in, run, wait_for, write
from watching import watched

pytestmark = pytest.mark.slow

NSHENV_RUN = [BIN / "nshenv", "run", "-o", "../run", "--"]
WAITING = """
    import pathlib, signal, sys, time
    open("data.txt").read()
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
    pathlib.Path("../ready").write_text("yes")
    time.sleep(600)
"""


def test_streams_descriptors_path_and_exit_status_pass_through(repo):
    script = """
        import os, sys
        print(input(), sys.path, sorted(set(os.environ) - {"NSHENV_WATCH", "LD_PRELOAD"}), os.read(5, 9))
        print("to stderr", file=sys.stderr)
        sys.exit(3)
    """
    write(repo, {"train.py": script, "untracked.csv": "five"})
    bare, ours = (
        run(
            "sh",
            "-c",
            '"$@" 5< untracked.csv',
            "sh",
            *prefix,
            sys.executable,
            "train.py",
            input="in",
            status=3,
        )
        for prefix in ([], NSHENV_RUN)
    )
    assert (ours.stdout, ours.stderr) == (bare.stdout, bare.stderr)
    assert nshenv.load("../run/environment.json").run.exit_code == 3
    assert sorted(os.listdir("../run")) == [
        "environment.code.zip",
        "environment.json",
        "environment.patch",
        "requirements_frozen.txt",
    ]


def test_the_default_folder_a_missing_command_and_one_that_is_no_python(repo):
    assert "no such command" in cli("run", "--", "no-such-program", status=127).stderr
    assert cli("run", "echo", "-o", "hi").stdout == "-o hi\n"
    (record,) = map(nshenv.load, Path("runs").glob("*/environment.json"))
    assert (record.run.unseen, record.python_version) == ([], None)
    assert nshenv.diff(record, record).verdict == "same"
    assert cli("run", "git", "status", "--porcelain").stdout == ""


def test_it_keeps_the_terminal_and_ctrl_c_arrives_once(repo):
    script = """
        import signal, sys, time
        seen = []
        signal.signal(signal.SIGINT, lambda *_: seen.append(1))
        print("terminal", sys.stdin.isatty(), input(), flush=True)
        while not seen:
            time.sleep(0.01)
        time.sleep(0.5)
        sys.exit(40 + len(seen))
    """
    write(repo, {"train.py": script})
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", *NSHENV_RUN, sys.executable, "train.py"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        os.write(ours, b"typed\n")
        shown = b""
        while b"terminal True typed" not in shown:
            shown += os.read(ours, 4096)
        os.write(ours, b"\x03")
    os.close(ours)
    assert process.returncode == 41


@pytest.mark.parametrize(
    ("number", "target", "status"),
    [(signal.SIGTERM, "nshenv", -15), (signal.SIGUSR1, "nshenv", 7), (signal.SIGKILL, "command", -9)],
)
def test_after_a_signal_the_record_says_how_it_ended_and_what_it_had_read(repo, number, target, status):
    write(repo, {"train.py": WAITING, "data.txt": "one"})
    with subprocess.Popen([*NSHENV_RUN, sys.executable, "train.py"]) as process:
        wait_for(Path("../ready").exists)
        (command,) = [
            child for child in psutil.Process(process.pid).children() if "train.py" in child.cmdline()
        ]
        os.kill(process.pid if target == "nshenv" else command.pid, number)
    record = nshenv.load("../run/environment.json")
    assert (process.returncode, record.run.exit_code) == (status, status)
    assert (list(record.inputs), list(record.run.sources)) == (["data.txt"], ["train.py"])
    assert ("killed by SIG" if status < 0 else "exit 7") in cli("show", "../run").stdout


def test_an_exception_is_recorded_by_its_last_line(repo):
    write(repo, {"data.txt": ""})
    write(repo, {"train.py": "open('data.txt')\nraise ValueError('loss is nan')"})
    assert "Traceback" in run(*NSHENV_RUN, sys.executable, "train.py", status=1).stderr
    record = nshenv.load("../run/environment.json")
    assert (record.run.exit_code, record.run.error, list(record.inputs)) == (
        1,
        "ValueError: loss is nan",
        ["data.txt"],
    )


def test_when_nshenv_is_killed_too_the_first_record_is_whole_and_nothing_left_holds_a_secret(repo):
    write(repo, {"train.py": WAITING, "data.txt": "one"})
    command = [*NSHENV_RUN, sys.executable, "train.py", "--api_key", "planted1x"]
    with subprocess.Popen(
        command, start_new_session=True, env={**os.environ, "HF_TOKEN": "planted2x"}
    ) as process:
        wait_for(lambda: Path("../ready").exists() and nshenv.load("../run/environment.json").python_version)
        os.killpg(process.pid, signal.SIGKILL)
    run_section = nshenv.load("../run/environment.json").run
    assert (run_section.exit_code, run_section.ended_at, run_section.unseen) == (
        None,
        None,
        ["it did not end"],
    )
    assert "did not end" in cli("show", "../run").stdout and cli("validate", "--strict", "../run")
    left = b"".join(path.read_bytes() for path in Path("../run").rglob("*") if path.is_file())
    assert b"data.txt" in left and b"planted" not in left and b"planted".hex().encode() not in left


def test_no_secret_reaches_any_output(repo):
    script = """
        import nshenv, os, sys
        nshenv.declare(params={"hub": {"token": "planted1x"}, "note": os.environ["HF_TOKEN"], "lr": 1})
        open(".env").read(), open("../outside/service.yaml").read(), os.environ["LATE_API_KEY"]
        raise RuntimeError(f"401 for https://me:planted2x@host/x with {os.environ['LATE_API_KEY']}")
    """
    write(
        repo,
        {
            "train.py": script.replace("planted", 'plan" "ted').replace(
                'https://me:plan" "ted2x', "{sys.argv[3]}"
            )
        },
    )
    write(
        repo, {".env": "A=planted3x", "../outside/service.yaml": "password: planted4x", "../key": "planted7x"}
    )
    os.environ["HF_TOKEN"] = "planted5x"
    job = f"LATE_API_KEY=$(cat ../key) {sys.executable} train.py --password planted6x https://me:planted2x@host 2>&-"
    record, finished = watched("sh", "-c", job, status=1)
    texts = everything_in("../run")
    texts += [
        finished.stderr,
        cli("show", "../run", "--all").stdout,
        cli("diff", "../run", status=None).stdout,
    ]
    assert not any("planted" in text for text in texts)
    assert (
        record.params["lr"] == 1
        and record.run.error.startswith("RuntimeError: 401")
        and ".env" not in record.inputs
    )


@pytest.mark.parametrize("order", ["snapshot within", "snapshot around"])
def test_the_users_and_a_snapshots_sitecustomize_still_run(repo, order):
    write(
        repo,
        {
            "../site/sitecustomize.py": "print('mine')",
            "value.py": "",
            "train.py": "import value; print(value.__file__)",
        },
    )
    snapshot = [BIN / "nshenv", "snapshot", "../frozen", "--no-chdir", "--"]
    prefix = [*NSHENV_RUN, *snapshot] if order == "snapshot within" else [*snapshot, *NSHENV_RUN]
    lines = run(*prefix, sys.executable, "train.py", env={"PYTHONPATH": "../site"}).stdout.splitlines()
    assert lines[-2:] == ["mine", str(repo.parent / "frozen/value.py")]
    record = nshenv.load("../run/environment.json")
    assert "_observer" not in record.model_dump_json(exclude={"python_packages"})
    assert "value.py" in record.run.sources


@pytest.mark.parametrize("dest", ["../frozen", "../new/frozen", "../link/frozen"])
def test_code_in_a_snapshot_that_the_command_made_is_a_source(repo, dest):
    script = """
        import os, value
        generated = os.path.join(os.path.dirname(value.__file__), "generated")
        os.mkdir(generated)
        os.system(f"echo pass > {generated}/kernel.py")
        import generated.kernel
    """
    write(repo, {"value.py": "", "train.py": script, "../disk/empty": ""})
    (repo.parent / "link").symlink_to("disk")
    snapshot = [BIN / "nshenv", "snapshot", dest, "--no-chdir", "--"]
    run(*NSHENV_RUN, *snapshot, sys.executable, "train.py")
    assert sorted(nshenv.load("../run/environment.json").run.sources) == ["train.py", "value.py"]


@pytest.mark.parametrize("order", ["snapshot within", "snapshot around"])
def test_what_a_run_writes_into_its_snapshot_is_an_output(repo, order):
    write(repo, {"train.py": "import os; os.mkdir('out'); open('out/model.pt', 'w').write('1')"})
    snapshot = [BIN / "nshenv", "snapshot", "../frozen", "--"]
    prefix = [*NSHENV_RUN, *snapshot] if order == "snapshot within" else [*snapshot, *NSHENV_RUN]
    run(*prefix, sys.executable, "train.py")
    assert list(nshenv.load("../run/environment.json").run.outputs) == ["out/model.pt"]


def test_if_watching_fails_the_command_runs_on_and_the_record_says_so(repo):
    script = """
        import glob, os, shutil
        os.closerange(3, 99)
        mine = open("../mine.txt", "w")
        open("train.py").read()
        mine.close()
        shutil.rmtree(glob.glob("../run/.watch*")[0])
        os.closerange(3, 99)
        print(open(".git/HEAD").read())
    """
    record, finished = watched(script=script)
    assert "refs/heads" in finished.stdout and Path("../mine.txt").read_text() == ""
    assert record.run.exit_code == 0 and any("watching failed" in reason for reason in record.run.unseen)
    write(repo, {"../file": ""})
    finished = cli("run", "-o", "../file/run", "--", sys.executable, "-c", "print('ran')")
    assert finished.stdout == "ran\n" and "goes on without its environment record" in finished.stderr


def test_a_signal_handlers_exception_is_not_swallowed_by_the_hook(repo):
    script = """
        import signal
        raised, caught = [], 0
        def handler(*_):
            raised.append(1)
            raise TimeoutError
        signal.signal(signal.SIGALRM, handler)
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0003)
                while len(raised) == caught:
                    __import__("sys").audit("open", f"../missing{caught}", "r", 0)
                break
            except TimeoutError:
                caught += 1
        print(caught)
    """
    assert watched(script=script)[1].stdout == "300\n"


def test_a_warning_from_a_wrapped_function_names_its_real_caller(repo):
    library = (
        "import warnings\nclass CallbackHandler:\n    def on_log(self): warnings.warn('x', stacklevel=2)"
    )
    write(repo, {"transformers/__init__.py": "", "transformers/trainer_callback.py": library})
    script = "from transformers.trainer_callback import CallbackHandler as Handler; Handler().on_log()\n"
    script += "print(Handler.on_log.__wrapped__.__name__)"
    finished = watched(script=script)[1]
    assert finished.stdout == "on_log\n" and finished.stderr.startswith(f"{repo}/train.py:1: UserWarning")
