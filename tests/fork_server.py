"""Runs nshenv's commands in forks of a process that has imported them, which spares each over half of its time."""

import atexit
import functools
import gc
import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading

_PRELOADED = ("_attempt.command", "_attempt.running", "_bisect.bisection", "_cli.app", "_cli.record_view")
_one_at_a_time = threading.Lock()


@functools.cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        server = subprocess.Popen([sys.executable, __file__], stdin=theirs, cwd="/", start_new_session=True)
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours


def run_forked(argv, env, cwd, input, timeout):
    connection = _server()
    options = {"mode": "w+", "encoding": "utf-8", "errors": "surrogateescape"}
    with (
        tempfile.TemporaryFile(**options) as stdout,
        tempfile.TemporaryFile(**options) as stderr,
        _one_at_a_time,
    ):
        reading, writing = os.pipe()
        request = json.dumps([argv, env, os.path.abspath(cwd)]).encode()
        socket.send_fds(connection, [request], [reading, stdout.fileno(), stderr.fileno()])
        os.close(reading)
        with open(writing, "w") as stdin:
            stdin.write(input)
        connection.settimeout(timeout)
        try:
            status = int(connection.recv(16))
        except BaseException:
            _server.cache_clear()  # Its late answer must not be taken for the next command's.
            raise
        stdout.seek(0), stderr.seek(0)
        return subprocess.CompletedProcess(argv, status, stdout.read(), stderr.read())


def _become(argv, env, cwd, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[:] = argv
    sys.path[0] = os.path.dirname(argv[0])
    sys.modules["__main__"].__file__ = argv[0]
    tempfile.tempdir = None
    try:
        importlib.import_module("nshenv._cli").main()
    except SystemExit as exit:
        os._exit(exit.code or 0)


if __name__ == "__main__":
    for name in _PRELOADED:
        importlib.import_module(f"nshenv.{name}")
    importlib.import_module("nshenv").EnvironmentConfig.model_validate_json("{}")
    gc.freeze()
    requests = socket.socket(fileno=os.dup(0))
    while (received := socket.recv_fds(requests, 1 << 20, 3))[0]:
        if (child := os.fork()) == 0:
            requests.close()
            _become(*json.loads(received[0]), received[1])
        for stream in received[1]:
            os.close(stream)
        requests.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
