"""A command finds the same surroundings, and ends the same way, with nshenv as without."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import nshenv
from support import BIN, PROJECT, cli, run, wait_for, write

pytestmark = pytest.mark.slow

WRAPPERS = {
    "run": [BIN / "nshenv", "run", "-o", "../run", "--"],
    "snapshot": [BIN / "nshenv", "snapshot", "../frozen", "--no-chdir", "--"],
}
EACH_WRAPPER = pytest.mark.parametrize("wrapper", WRAPPERS)

# It prints all that it has inherited. A Python would hide some of that, so `cat` shows it too.
REPORT = """
    import os, signal, sys
    print(sorted(os.listdir("/proc/self/fd")), os.open("train.py", os.O_RDONLY), sys.stdin and sys.stdin.read())
    print([signal.getsignal(number) for number in sorted(signal.valid_signals())], flush=True)
    os.write(2, b"to standard error") if sys.stderr else None
    os.execvp("cat", ["cat", "/proc/self/limits", "/proc/self/status"])
"""
PYTHON = [sys.executable, "report.py"]
CAT = ["cat", "/proc/self/limits", "/proc/self/status", "/proc/self/environ"]
HANDLER_THAT_RAISES = """
    import signal
    def stop(number, frame):
        raise RuntimeError(frame.f_code.co_name)
    signal.signal(signal.SIGUSR1, stop)
    print(signal.getsignal(signal.SIGUSR1) is stop, signal.signal(signal.SIGUSR1, stop) is stop)
    signal.raise_signal(signal.SIGUSR1)
"""


def unusual_signals():
    for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGRTMIN):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGALRM])


def default_interrupt():
    """Tests that a shell has started in the background ignore SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def soft_limits():
    for kind, soft in {
        resource.RLIMIT_AS: 100 << 20,
        resource.RLIMIT_FSIZE: 100,
        resource.RLIMIT_CPU: 50,
    }.items():
        resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))


# Each is a shell line that starts "$@" (or else a function that prepares its process), a command and its status.
CASES = {
    "input and an extra descriptor": ('echo typed | "$@" 5< train.py', PYTHON, 0),
    "closed input and errors": ('"$@" <&- 2>&-', PYTHON, 0),
    "closed output": ('"$@" >&-', ["sh", "-c", "test -e /proc/self/fd/1"], 1),
    "ignored SIGPIPE and SIGXFSZ": ("trap '' PIPE XFSZ; \"$@\"; exit", CAT, 0),
    "the C locale": ('env -u LC_ALL -u LC_CTYPE LANG=C "$@"', CAT, 0),
    "LC_CTYPE=POSIX": ('env -u LC_ALL LC_CTYPE=POSIX "$@"', CAT, 0),
    "ulimit -v of 200 MB": ('ulimit -v 200000; "$@"', CAT, 0),
    "soft limits": (soft_limits, CAT, 0),
    "ignored and blocked signals": (unusual_signals, CAT, 0),
    "ignored SIGCHLD, and exit 3": (unusual_signals, ["sh", "-c", "exit 3"], 3),
    "death by a signal": ('exec "$@"', ["sh", "-c", "kill -USR2 $$"], -signal.SIGUSR2),
    "a handler that raises": ('"$@"', [sys.executable, "raises.py"], 1),
    "KeyboardInterrupt": (default_interrupt, [sys.executable, "interrupted.py"], -signal.SIGINT),
    "few descriptors, and a umask": ('ulimit -n 20; umask 077; "$@"', PYTHON, 0),
    "a script with no first line": ('"$@"', ["./plain.sh", "an argument"], 4),
    "no such command": ('"$@" 2> /dev/null', ["no-such-program"], 127),
}
OWN_VARIABLES = ("NSHENV_WATCH=", "LD_PRELOAD=", "PYTHONPATH=")
INHERITED = ("SigBlk:", "SigIgn:", "Umask:")


def outcome(launcher, command):
    """A command's status and streams, less the lines of /proc that differ between any two processes."""
    if callable(launcher):
        finished = run(*command, preexec_fn=launcher, status=None)
    else:
        finished = run("bash", "-c", launcher, "bash", *command, status=None)
    lines = finished.stdout.replace("\0", "\n").splitlines()
    lines = [line for line in lines if ":\t" not in line or line.startswith(INHERITED)]
    return (
        finished.returncode,
        [line for line in lines if not line.startswith(OWN_VARIABLES)],
        finished.stderr,
    )


@EACH_WRAPPER
@pytest.mark.parametrize("case", CASES)
def test_a_command_runs_as_it_does_bare(repo, wrapper, case):
    launcher, command, status = CASES[case]
    write(repo, {"report.py": REPORT, "raises.py": HANDLER_THAT_RAISES, "plain.sh": 'echo "$1"; exit 4'})
    write(repo, {"interrupted.py": "import signal; signal.raise_signal(signal.SIGINT)"})
    Path("plain.sh").chmod(0o755)
    bare = outcome(launcher, command)
    assert bare[0] == status
    assert outcome(launcher, [*WRAPPERS[wrapper], *command]) == bare
    if wrapper == "run" and status != 127:
        assert nshenv.load("../run/environment.json").run.exit_code == status


def test_with_too_little_memory_to_record_the_command_runs_unless_a_lock_must_be_checked(repo):
    limited = ["sh", "-c", 'ulimit -v 100000; exec "$@"', "sh", BIN / "nshenv", "run"]
    finished = run(*limited, "--", "sh", "-c", "ulimit -v; exit 3", status=3)
    assert finished.stdout == "100000\n" and "runs unwatched: ulimit allows 97 MiB" in finished.stderr
    assert run(*limited[:-1], "snapshot", "../frozen", "--", "echo", "ran").stdout == "ran\n"
    cli("lock", "../env.lock")
    finished = run(*limited, "--lock", "../env.lock", "--", "echo", "ran", status=1)
    assert finished.stdout == "" and "could not be checked" in finished.stderr


@EACH_WRAPPER
def test_a_pipe_ends_when_the_command_closes_it(repo, wrapper):
    command = [*WRAPPERS[wrapper], "sh", "-c", "echo last; exec >&-; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        os.set_blocking(process.stdout.fileno(), False)
        wait_for(lambda: process.stdout.read() == b"", seconds=30)
        process.stdin.write(b"go on\n")
    assert process.returncode == 0


# Signals

COUNTING = """
    import os, signal, sys, time
    def count(number, frame):
        os.write(1, b"%d\\n" % number)
    for number in map(int, sys.argv[2:]):
        signal.signal(number, count)
    signal.signal(signal.SIGVTALRM, count)
    signal.signal(signal.SIGPROF, lambda *_: os._exit(0))
    if sys.argv[1] == "own group":
        os.setpgid(0, 0)
        time.sleep(0.5)
    print(os.getpid(), flush=True)
    while True:
        time.sleep(60)
"""
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGURG, signal.SIGWINCH,
           signal.SIGABRT, signal.SIGCONT, signal.SIGRTMIN, signal.SIGRTMAX]  # fmt: skip


def to_nshenv(top, command, number):
    os.kill(top, number)


def to_the_group(top, command, number):
    os.killpg(top, number)


def to_every_process(top, command, number):
    for process in [*psutil.Process(top).children(), psutil.Process(top)]:
        process.send_signal(number)


def to_nshenv_and_the_command(top, command, number):
    os.kill(top, number)
    os.kill(command, number)


@contextlib.contextmanager
def started(command, **options):
    """Give a running command and the process id that it prints first."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        own_id = int(process.stdout.readline())
        try:
            yield process, own_id
        finally:
            if process.poll() is None:
                os.kill(own_id, signal.SIGKILL)
                process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("group", ["same group", "own group"])
@EACH_WRAPPER
def test_each_signal_arrives_once_however_it_is_sent(repo, wrapper, group):
    write(repo, {"count.py": COUNTING})
    command = [
        *WRAPPERS[wrapper],
        sys.executable,
        "count.py",
        group,
        *(str(int(number)) for number in SIGNALS),
    ]
    senders = [to_nshenv, to_the_group, to_every_process]
    if wrapper == "run":
        senders += [to_nshenv_and_the_command, to_nshenv]
    # As under nohup: a command may handle what it was started to ignore.
    with started(["nohup", *command], start_new_session=True, stdin=subprocess.DEVNULL) as (process, own_id):
        for send in senders:
            for number in SIGNALS:
                send(process.pid, own_id, number)
            assert sorted(int(process.stdout.readline()) for _ in SIGNALS) == sorted(SIGNALS), send
            # Signals are passed on in order, so a second delivery would come before this one.
            process.send_signal(signal.SIGVTALRM)
            assert int(process.stdout.readline()) == signal.SIGVTALRM, send
        process.send_signal(signal.SIGPROF)
        assert (process.stdout.read(), process.wait()) == (b"", 0)


def test_an_interrupt_sent_to_both_does_not_cut_short_the_saving_of_a_checkpoint(repo):
    script = """
        import os, signal, sys, time
        signal.signal(signal.SIGVTALRM, lambda *_: sys.exit(5))
        try:
            print(os.getpid(), flush=True)
            time.sleep(60)
        except KeyboardInterrupt:
            print("saving", flush=True)
            time.sleep(60)
    """
    write(repo, {"train.py": script})
    with started([*WRAPPERS["run"], sys.executable, "train.py"], preexec_fn=default_interrupt) as (
        process,
        own_id,
    ):
        to_nshenv_and_the_command(process.pid, own_id, signal.SIGINT)
        assert process.stdout.readline() == b"saving\n"
        process.send_signal(signal.SIGVTALRM)
        assert process.wait() == 5


def test_a_stop_and_a_continue_reach_the_command_and_show_to_the_launcher(repo):
    command = [*WRAPPERS["run"], "sh", "-c", "echo $$; read line"]
    with started(command, stdin=subprocess.PIPE, preexec_fn=os.setpgrp) as (process, own_id):
        process.send_signal(signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        assert psutil.Process(own_id).status() == psutil.STATUS_STOPPED
        process.send_signal(signal.SIGCONT)
        process.communicate(b"go on\n", timeout=60)
    assert process.returncode == 0


# A broken standard error


@pytest.fixture(params=["a full disk", "a dead pipe"])
def broken(request):
    if request.param == "a full disk":
        descriptor = os.open("/dev/full", os.O_WRONLY)
    else:
        reading, descriptor = os.pipe()
        os.close(reading)
    yield descriptor
    os.close(descriptor)


def status_and_output(command, stderr):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    finished = subprocess.run(command, stdout=subprocess.PIPE, stderr=stderr, env=variables, timeout=120)
    return finished.returncode, finished.stdout


# nshenv warns before the command of a file that it cannot save, and after it of an output that is missing.
TOO_LARGE = {"large.py": "#" * (2 << 20)}


@EACH_WRAPPER
def test_a_warning_that_cannot_be_written_costs_the_command_nothing(repo, broken, wrapper):
    write(repo, TOO_LARGE)
    options = ["--output", "missing.pt"] if wrapper == "run" else []
    command = [*WRAPPERS[wrapper][:-1], *options, "--", "echo", "ran"]
    assert status_and_output(command, broken) == (0, b"ran\n")
    assert "large.py" in run(*(str(part).replace("frozen", "again") for part in command)).stderr


@pytest.mark.parametrize(
    "setup",
    ["pass", "logging.basicConfig(); signal.signal(signal.SIGPIPE, signal.SIG_DFL)", "sys.stderr.close()"],
)
def test_a_warning_that_cannot_be_written_costs_a_job_that_records_itself_nothing(repo, broken, setup):
    job = f"""
        import logging, signal, sys, nshenv
        warnings = []
        logging.getLogger("nshenv").addFilter(lambda record: not warnings.append(record))
        {setup}
        nshenv.record_run("../run", skip="python_packages")
        with nshenv.watch("../watched", outputs="missing.pt", skip="python_packages"):
            pass
        print(len(warnings) >= 3)
    """
    write(repo, {**TOO_LARGE, "train.py": job})
    assert status_and_output([sys.executable, "train.py"], broken) == (0, b"True\n")
    assert nshenv.load("../watched/environment.json").run.exit_code == 0


@pytest.mark.torch
@pytest.mark.parametrize("broken", ["a dead pipe"], indirect=True)
def test_a_warning_that_cannot_be_written_costs_a_fit_nothing(repo, broken):
    job = """
        import logging, warnings, tiny
        from nshenv.lightning import EnvironmentDumpCallback
        # Lightning's own messages would fail without nshenv too.
        warnings.simplefilter("ignore")
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
        ours = []
        logging.getLogger("nshenv").addFilter(lambda record: not ours.append(record))
        trainer = tiny.make_trainer(EnvironmentDumpCallback(), default_root_dir="../fit")
        trainer.fit(tiny.Tiny())
        print(trainer.global_step, bool(ours))
    """
    write(repo, {**TOO_LARGE, "train.py": job, "tiny.py": (PROJECT / "tests/tiny.py").read_text()})
    assert status_and_output([sys.executable, "train.py"], broken) == (0, b"2 True\n")


# torch


@pytest.mark.torch
def test_a_capture_leaves_torch_as_it_was(repo):
    """The check of cuDNN is torch's own code, run on a binding whose versions clash."""
    job = """
        import importlib, sys, types, torch, nshenv
        torch._C._cudnn = types.SimpleNamespace(
            getVersionInt=lambda: 80902,
            getRuntimeVersion=lambda: (8, 9, 2),
            getCompileVersion=lambda: (9, 1, 0),
            is_cuda=True,
        )
        del sys.modules["torch.backends.cudnn"]
        torch.backends.cudnn = importlib.import_module("torch.backends.cudnn")
        torch.__file__ = "../cuda_build/__init__.py"
        torch.cuda.is_initialized = lambda: True
        random_state = torch.get_rng_state()
        print(nshenv.record_run("../run").hardware.cuda.cudnn_version)
        assert torch.equal(random_state, torch.get_rng_state())
        torch.set_num_interop_threads(1)  # torch allows this only before its first parallel work.
        torch.backends.cudnn.version()
    """
    write(repo, {"train.py": job, "../cuda_build/version.py": "cuda = '12.1'"})
    run("gcc", "-shared", "-fPIC", "-o", "../cuda_build/libcuda.so.1", PROJECT / "tests/standins/driver.c")
    variables = {"LD_LIBRARY_PATH": "../cuda_build", "STANDIN_LOG": "../log"}
    finished = run(sys.executable, "train.py", env=variables, status=1)
    assert finished.stdout == "80902\n" and "cuDNN version incompatibility" in finished.stderr
