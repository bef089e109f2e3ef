"""A submitit job never reads an edit that was made after it was submitted."""

import json
import sys

import pytest

from support import commit, run, write

pytestmark = pytest.mark.slow

WORK = """
    import configparser, linecache, os, pathlib, subprocess, sys, time

    def read(name):
        return pathlib.Path(name).read_text()

    def read_ini(name):
        parser = configparser.ConfigParser()
        parser.read(name)
        return parser.sections()

    def output_of(*command):
        finished = subprocess.run(command, capture_output=True, text=True)
        return finished.stdout + finished.stderr

    def read_after_an_edit(name):
        before = read(name)
        pathlib.Path("running").touch()
        while not os.path.exists("edited"):
            time.sleep(0.05)
        return before + read(name)

    def read_own_output(name):
        output_of(sys.executable, "-c", "open('results' + '.json', 'w').write('own')")
        return read(name)

    def try_all(outside):
        actions = {
            "tracked": lambda: read("cfg.yaml"),
            "untracked": lambda: read("./new/../new/cfg.toml"),
            "ignored": lambda: read("local.yaml"),
            "outside": lambda: read(outside),
            "relinked": lambda: read("current.yaml"),
            "optional": lambda: read_ini("setup.ini"),
            "python": lambda: read("settings.py"),
            "child": lambda: output_of(sys.executable, "-m", "child"),
            "command": lambda: output_of("sh", "-c", "cat cfg.yaml"),
            "running": lambda: read_after_an_edit("later.yaml"),
            "untouched": lambda: read("same.yaml"),
            "saved again": lambda: read("resaved.yaml"),
            "excluded": lambda: read("control.yaml"),
            "own output": lambda: read_own_output("results.json"),
            "traceback": lambda: linecache.getline("settings.py", 1),
        }
        results = {}
        for name, action in actions.items():
            try:
                results[name] = action()
            except RuntimeError as error:
                results[name] = str(error)
        return results
"""
SUBMIT = """
    import json, os, pathlib, time, submitit, work
    from nshenv.submitit import submit
    executor = submitit.LocalExecutor("logs")
    executor.update_parameters(timeout_min=10, setup=["while [ ! -e go ]; do sleep 0.1; done"])
    job = submit(executor, work.try_all, "../outside.yaml", exclude="control.yaml")
    plain = submit(executor, work.read, "cfg.yaml")

    times = os.stat("cfg.yaml")
    for name in "cfg.yaml new/cfg.toml local.yaml ../outside.yaml setup.ini settings.py control.yaml".split():
        pathlib.Path(name).write_text("new")
    os.utime("cfg.yaml", ns=(times.st_atime_ns, times.st_mtime_ns))
    pathlib.Path("resaved.yaml").write_text("old")
    os.remove("current.yaml")
    os.symlink("cfg.yaml", "current.yaml")
    pathlib.Path("go").touch()

    while not os.path.exists("running") and not job.done():
        time.sleep(0.05)
    pathlib.Path("later.yaml").write_text("new")
    pathlib.Path("edited").touch()
    print(json.dumps(job.result() | {"plain": str(plain.exception())}))
"""
NAMED = {
    "plain": "cfg.yaml",
    "tracked": "cfg.yaml",
    "untracked": "new/cfg.toml",
    "ignored": "local.yaml",
    "outside": "outside.yaml",
    "relinked": "current.yaml",
    "optional": "setup.ini",
    "python": "settings.py",
    "child": "cfg.yaml",
    "command": "cfg.yaml",
    "running": "later.yaml",
}


def test_a_job_fails_on_an_edited_file_and_reads_the_others(repo):
    tracked = "cfg.yaml later.yaml same.yaml resaved.yaml control.yaml setup.ini settings.py results.json"
    code = {"work.py": WORK, "go.py": SUBMIT, "child.py": "print(open('cfg.yaml').read())"}
    commit(repo, dict.fromkeys(tracked.split(), "old") | code | {".gitignore": "local.yaml\n__pycache__"})
    write(repo, dict.fromkeys(["new/cfg.toml", "local.yaml", "../outside.yaml"], "old"))
    (repo / "current.yaml").symlink_to("same.yaml")

    results = json.loads(run(sys.executable, "go.py").stdout)
    for case, name in NAMED.items():
        assert f"/{name} has changed since this job was submitted" in results.pop(case), case
    assert results == {
        "untouched": "old",
        "saved again": "old",
        "excluded": "new",
        "own output": "own",
        "traceback": "new\n",
    }
