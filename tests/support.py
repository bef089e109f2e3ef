"""What the tests share: real repositories, virtualenvs, packages and child processes."""

import base64
import contextlib
import gc
import hashlib
import json
import logging
import os
import pty
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import zipfile
from pathlib import Path

import pytest

from fork_server import run_forked
from nshenv import EnvironmentConfig
from nshenv._cli import main

PROJECT = Path(__file__).parents[1]
DATA = PROJECT / "tests" / "data"
BIN = Path(sys.executable).parent
UV = shutil.which("uv", path=f"{BIN}{os.pathsep}{os.environ['PATH']}")


def run(*command, status=0, env=None, timeout=300, **options):
    """Run a command, and assert its exit status unless that is None."""
    options.setdefault("input", "")
    finished = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        errors="surrogateescape",
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        timeout=timeout,
        **options,
    )
    assert status is None or finished.returncode == status, finished.stdout + finished.stderr
    return finished


def cli(*arguments, status=0, input="", **options):
    """Run an `nshenv` command, and assert its exit status unless that is None.

    It runs in this process, which spares the imports. One that starts the user's programs, or is given its own
    variables or folder, runs in a fork of a server. Use `cli_process` where the process itself is the subject.
    """
    starts_programs = arguments[0] in ("run", "snapshot", "rerun", "bisect") and arguments[1:] != ("--help",)
    if options.keys() - {"env", "cwd"}:
        return cli_process(*arguments, status=status, input=input, **options)
    if options or starts_programs:
        env = {**os.environ, **{name: str(value) for name, value in (options.get("env") or {}).items()}}
        argv = [str(BIN / "nshenv"), *map(str, arguments)]
        finished = run_forked(argv, env, options.get("cwd") or ".", input, timeout=300)
        assert status is None or finished.returncode == status, finished.stdout + finished.stderr
        assert (
            "This is a bug in nshenv" not in finished.stderr
            and "Exception in thread nshenv" not in finished.stderr
        )
        return finished
    command = ["nshenv", *map(str, arguments)]
    with _as_a_new_process(command) as (stdout, stderr):
        sys.stdin.write(input)
        sys.stdin.seek(0)
        try:
            main()
            exit_status = 0
        except SystemExit as exit:
            exit_status = exit.code or 0
        finished = subprocess.CompletedProcess(command, exit_status, _text_of(stdout), _text_of(stderr))
    assert status is None or exit_status == status, finished.stdout + finished.stderr
    return finished


def cli_process(*arguments, **options):
    finished = run(BIN / "nshenv", *arguments, **options)
    assert "Traceback" not in finished.stderr
    return finished


@contextlib.contextmanager
def _as_a_new_process(argv):
    """Give `main` its own arguments and streams, and afterwards undo what it sets for the whole process."""
    logger, on_sigterm = logging.getLogger("nshenv"), signal.getsignal(signal.SIGTERM)
    level = logger.level
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in ("stdin", "stdout", "stderr"):
            patch.setattr(sys, name, stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8")))
        patch.setattr(sys, "argv", argv)
        patch.setattr(gc, "freeze", lambda: None)
        patch.setattr(logger, "handlers", [])
        patch.setattr(logger, "propagate", logger.propagate)
        # A capture records the switches of a loaded torch, which the command's own process never has.
        patch.delitem(sys.modules, "torch", raising=False)
        stack.callback(logger.setLevel, level)
        stack.callback(signal.signal, signal.SIGTERM, on_sigterm)
        stack.callback(gc.enable)
        yield sys.stdout, sys.stderr


def _text_of(stream):
    stream.seek(0)
    return stream.read()


def on_terminal(*arguments, columns=200):
    """What a command shows on a terminal of this width."""
    ours, theirs = pty.openpty()
    env = {
        **{k: v for k, v in os.environ.items() if k != "NO_COLOR"},
        "TERM": "xterm",
        "COLUMNS": str(columns),
    }
    with subprocess.Popen([BIN / "nshenv", *arguments], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        output = b""
        try:
            while chunk := os.read(ours, 65536):
                output += chunk
        except OSError:
            os.close(ours)
    return output.decode()


def python(code, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), *arguments, **options).stdout.strip()


def git(folder, *arguments):
    return run("git", "-C", folder, "-c", "protocol.file.allow=always", *arguments).stdout.strip()


def write(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    return Path(folder)


def commit(folder, files=None):
    """Commit everything, in a repository that is made if need be; returns the commit's id."""
    if not (write(folder, files or {}) / ".git").exists():
        git(folder, "init", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "--allow-empty", "-m", "A message")
    return git(folder, "rev-parse", "HEAD")


def tree(folder, skip=(".git", ".nshenv", "__pycache__")):
    """Each file's bytes and executable bit, and each link's target."""
    found = {}
    for path in Path(folder).rglob("*"):
        name = path.relative_to(folder)
        if any(part in skip or part.endswith(".egg-info") for part in name.parts):
            continue
        if path.is_symlink():
            found[str(name)] = os.readlink(path)
        elif path.is_file():
            found[str(name)] = (path.read_bytes(), bool(path.stat().st_mode & 0o100))
    return found


def everything_in(*folders):
    """The text of every file beneath some folders, and of every file in a zip among them."""
    contents = []
    for path in (path for folder in folders for path in Path(folder).rglob("*") if path.is_file()):
        contents.append(path.read_bytes())
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents += map(archive.read, archive.namelist())
    return [content.decode(errors="replace") for content in contents]


def capture(*arguments, **options):
    return EnvironmentConfig.from_current_environment(*arguments, **{"strict": True, **options})


def capture_in_child(setup="", options="", **more):
    code = f"{textwrap.dedent(setup)}\nimport nshenv\n"
    code += f"print(nshenv.EnvironmentConfig.from_current_environment({options}).model_dump_json())"
    return EnvironmentConfig.model_validate_json(python(code, **more).splitlines()[-1])


def problems(record):
    return {problem.field: problem.message for problem in record.problems}


def at(record, path):
    value = record.model_dump(mode="json")
    for key in path.split("."):
        value = value[int(key) if isinstance(value, list) else key]
    return value


def contains(new, old):
    """Whether all of the old JSON is in the new, and whatever the new adds is null."""
    if isinstance(old, dict):
        return all(contains(new[key], old.get(key)) for key in {*new, *old})
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == old


def changed(diff):
    return {change.path: change.values for change in diff.significant}


def dist_info(site, name, version, headers="", direct_url=None, installer="pip"):
    folder = f"{name.replace('-', '_')}-{version}.dist-info"
    files = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{headers}\nName: body\n"}
    files |= {"INSTALLER": installer, **({"direct_url.json": json.dumps(direct_url)} if direct_url else {})}
    return write(Path(site, folder), {name: text.encode() for name, text in files.items()})


def _record_line(item):
    path, data = item[0], item[1].encode()
    return f"{path},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}\n"


def wheel(folder, name, version, files=None):
    info = f"{name}-{version}.dist-info"
    files = (files or {f"{name}.py": f"VERSION = {version!r}\n"}) | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(map(_record_line, files.items())) + f"{info}/RECORD,,\n"
    path = Path(folder, f"{name}-{version}-py3-none-any.whl")
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(member, text)
    return path


def pyproject(name, backend="setuptools"):
    """Where the backend is not the subject, `flit_core` builds in a fraction of the time."""
    bound, module = {"setuptools": (">=64", "build_meta"), "flit_core": ("", "buildapi")}[backend]
    return f"""
        [build-system]
        requires = ["{backend}{bound}"]
        build-backend = "{backend}.{module}"
        [project]
        name = "{name}"
        version = "1.0"
        description = ""
    """


def skip_for_want_of(what):
    (pytest.fail if os.environ.get("NSHENV_REQUIRE_ALL") else pytest.skip)(f"this needs {what}")


def npm_install(*packages):
    """Install packages for Node.js below the working directory; returns the folder of their programs."""
    if not shutil.which("npm"):
        skip_for_want_of("Node.js and npm")
    folder = Path("node").absolute()
    run("npm", "install", "--prefix", folder, "--no-audit", "--no-fund", "--no-update-notifier", *packages)
    return folder / "node_modules" / ".bin"


def other_python(series):
    """An interpreter of a series such as 3.10, from PATH, pyenv or uv."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = [*pyenv.glob(f"versions/{series}.*/bin/python"), shutil.which(f"python{series}")]
    found += run(UV, "python", "find", "--system", series, status=None).stdout.split()
    for candidate in filter(None, found):
        if run(candidate, "-c", "", status=None).returncode == 0:
            return str(candidate)
    return skip_for_want_of(f"Python {series}")


class Venv:
    """A real virtualenv, without pip."""

    def __init__(self, folder, base=sys.executable):
        run(UV, "venv", "--no-project", "--python", base, folder)
        self.folder, self.python = Path(folder), Path(folder, "bin", "python")
        (self.site,) = self.folder.glob("lib/*/site-packages")

    def install(self, *arguments):
        run(UV, "pip", "install", "--python", self.python, *arguments)
        return self

    def add(self, name, version, files=None):
        """Install a wheel by its name, as from an index."""
        wheels = wheel(self.folder.parent / "wheels", name, version, files).parent
        return self.install("--no-index", "--no-cache", "--find-links", wheels, f"{name}=={version}")

    def capture(self, **options):
        return capture(python=self.python, **options)


def fake_git(folder, script):
    """Put a `git` first on PATH that runs a shell script, and then the real git."""
    path = write(folder, {"git": f'#!/bin/sh\n{script}\nexec {shutil.which("git")} "$@"\n'}) / "git"
    path.chmod(0o755)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return result
