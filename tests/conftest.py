import collections
import contextlib
import ctypes
import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import slurm_cluster
from support import commit, git, skip_for_want_of

_QUIET = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", derandomize=True, max_examples=100, **_QUIET)
settings.register_profile("fuzz", max_examples=5_000, **_QUIET)
settings.load_profile("seeded")

_DETACH = 2
_FOREIGN = (
    "SLURM",
    "LSB_",
    "PBS_",
    "PL_",
    "GIT_DIR",
    "GIT_INDEX",
    "CUDA_VISIBLE",
    "VIRTUAL_ENV",
    "CONDA_",
    "COLUMNS",
)


def pytest_configure(config):
    """Undo what would pass from pytest's own launcher to the tests' child processes."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each of hundreds would compile its imports anew.
    # `perf` blocks and ignores some signals, as do `nohup` and a script's `&`. Tests would wait for them in vain.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def pytest_ignore_collect(collection_path, config):
    """Spare a quick run the import of each module that is marked as a whole: torch alone takes seconds."""
    if config.option.markexpr == "quick" and collection_path.match("test_*.py"):
        return "\npytestmark = " in collection_path.read_text() or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give `cluster` to each test that uses SLURM, and `quick` to each that has none of our markers.

    The files that take longest go first, so that no worker is left with one at the end.
    """
    cost = collections.Counter()
    for item in items:
        if "slurm" in item.fixturenames:
            item.add_marker("cluster")
        if not any(item.get_closest_marker(name) for name in ("cluster", "network", "slow", "torch")):
            item.add_marker("quick")
        else:
            cost[item.path] += (
                5 if item.get_closest_marker("torch") or item.get_closest_marker("network") else 1
            )
    items.sort(key=lambda item: -cost[item.path])


def pytest_collection_finish():
    """Spare each later collection of garbage a walk through torch."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test starts in an empty folder, in no job, without the user's git settings."""
    before = dict(os.environ)
    for name in [name for name in os.environ if name.startswith(_FOREIGN)]:
        del os.environ[name]
    os.environ.update(
        GIT_CONFIG_GLOBAL=str(tmp_path.parent / f"{tmp_path.name}.gitconfig"), GLOO_SOCKET_IFNAME="lo"
    )
    os.environ["XDG_STATE_HOME"] = str(tmp_path.parent / f"{tmp_path.name}.state")
    for role in ("AUTHOR", "COMMITTER"):
        os.environ.update({f"GIT_{role}_NAME": "Test", f"GIT_{role}_EMAIL": "test@example.invalid"})
    monkeypatch.chdir(tmp_path)
    yield
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """A repository with one commit, as the working directory."""
    folder = tmp_path / "project"
    git(tmp_path, "init", "-b", "main", folder)
    commit(folder, {"train.py": "print('one')\n"})
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(scope="session")
def _cluster():
    if missing := slurm_cluster.missing():
        skip_for_want_of(missing)
    with slurm_cluster.running() as cluster:
        yield cluster


@pytest.fixture
def slurm(_cluster, _isolated):
    """A real SLURM with three nodes of four processors, on loopback."""
    os.environ["SLURM_CONF"] = str(_cluster.conf)
    yield _cluster
    _cluster.cancel_all()


@contextlib.contextmanager
def _mounted(folder, kind, options):
    libc = ctypes.CDLL(None, use_errno=True)
    folder.mkdir()
    if libc.mount(b"nshenv-test", bytes(folder), kind.encode(), 0, options.encode()):
        pytest.skip(f"this machine does not let us mount {kind}: {os.strerror(ctypes.get_errno())}")
    try:
        yield folder
    finally:
        libc.umount2(bytes(folder), _DETACH)


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 1 MiB."""
    with _mounted(tmp_path / "small", "tmpfs", "size=1m") as folder:
        yield folder


@pytest.fixture
def dead_mount(tmp_path_factory):
    """A folder in which every access blocks, as on a mount whose server is gone: FUSE with nobody answering."""
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip("this machine does not let us use FUSE")
    with open("/dev/fuse", "r+b", buffering=0) as device:
        options = f"fd={device.fileno()},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
        with _mounted(tmp_path_factory.mktemp("dead") / "mount", "fuse", options) as folder:
            yield folder
