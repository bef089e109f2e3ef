"""`bisect`, with real repositories and real installs."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import nshenv
from support import BIN, UV, Venv, changed, cli, commit, git, pyproject, run, tree, wait_for, wheel, write

pytestmark = pytest.mark.slow


@pytest.fixture
def venv(repo, tmp_path):
    os.environ.update(
        PATH=f"{os.environ['PATH']}{os.pathsep}{os.path.dirname(UV)}",
        UV_FIND_LINKS=str(tmp_path / "wheels"),
        UV_NO_INDEX="1",
        UV_CACHE_DIR=run(UV, "cache", "dir").stdout.strip(),
        XDG_CACHE_HOME=str(tmp_path / "cache"),
    )
    (tmp_path / "wheels").mkdir()
    commit(repo, {".gitignore": "__pycache__\n*.txt\n"})
    return Venv(tmp_path / "venv")


def install(venv, version, names, sources=None):
    for name in names:
        wheel(
            "../wheels", name, version, {f"{name}.py": (sources or {}).get(name, "") + f"\nV = {version}\n"}
        )
    venv.install("--no-cache", *(f"{name}=={version}" for name in names))
    # Python would take the old bytecode for current, as both versions have one size and may have one time.
    shutil.rmtree(venv.site / "__pycache__", ignore_errors=True)


def record(name, venv, *arguments, options=(), **env):
    cli("run", "-o", f"../{name}", *options, "--", venv.python, "train.py", *arguments, status=None, env=env)


def bisect(*test, status=0):
    arguments = ["--", *test] if test else []
    finished = cli("bisect", "../good", "../bad", "--yes", "--format", "json", *arguments, status=status)
    result = json.loads(finished.stdout)
    return {change["path"]: change["values"] for change in result["cause"]}, result


@pytest.fixture
def quick_bisect(monkeypatch):
    """Bisect in this process, and try the cause again only twice."""
    monkeypatch.setattr("nshenv._bisect.bisection._LEAST_TRIALS", 0)

    def cause_and_notes():
        result = nshenv.bisect("../good", "../bad")
        return {change.path: change.values for change in result.cause}, result.notes

    return cause_and_notes


def test_one_package_among_thirty_in_twelve_trials_and_nothing_of_the_users_is_touched(venv, repo):
    names = [f"lib{number}" for number in range(30)]
    commit(repo, {"train.py": f"import {', '.join(names)}\nassert lib17.V == 1"})
    for name, version in (("good", "1"), ("bad", "2")):
        install(venv, version, names)
        record(name, venv)
    before = tree(repo, skip=()), tree(venv.folder, skip=()), tree("../good")
    cause, result = bisect()
    assert cause == {"python_packages.lib17.version": ["1", "2"]}
    assert result["trials"] == len(os.listdir(result["logs"])) <= 12 and result["confirmed"]
    assert "AssertionError" in Path(result["logs"], "02.log").read_text()
    assert sorted(os.listdir(Path(result["logs"]).parent)) == ["logs", "trials.jsonl"]
    assert before == (tree(repo, skip=()), tree(venv.folder, skip=()), tree("../good"))


def test_a_pair_with_a_new_test_and_a_mix_that_does_not_import(venv, repo):
    install(venv, "1", ["aa", "bb", "cc", "zz"])
    cli("capture", "--python", venv.python, "-o", "../good/environment.json")
    # The new aa only imports beside the new zz, and the test hides why it fails.
    install(venv, "2", ["aa", "bb", "cc", "zz"], {"aa": "import zz; zz.NEW", "zz": "NEW = 1"})
    cli("capture", "--python", venv.python, "-o", "../bad/environment.json")
    write(repo, {"check.py": "try: import aa, bb, cc\nexcept Exception: exit(1)\nexit(bb.V + cc.V == 4)"})
    cause, result = bisect(venv.python, "check.py")
    assert list(cause) == ["python_packages.bb.version", "python_packages.cc.version"]
    assert result["notes"] == ["These fail only together: bb, cc."]


def test_a_variable_and_an_argument_that_each_change_the_output(venv, repo):
    script = "import os, sys\nopen(sys.argv[-1], 'w').write(sys.argv[2] + os.getenv('MODE', '')); os.getenv('NOISE')"
    commit(repo, {"train.py": script})
    record("good", venv, "--lr", "1", "--out", "../a.txt", options=["--output", "../a.txt"], NOISE="x")
    record(
        "bad", venv, "--lr", "3", "--tag=x", "--out", "../b.txt", options=["--output", "../b.txt"], MODE="x"
    )
    result = nshenv.bisect("../good", "../bad", folder="../scratch")
    assert {change.path: change.values for change in result.cause} == {
        "run.variables.MODE": [None, "x"],
        "run.arguments.--lr": ["1", "3"],
    }
    assert result.is_confirmed and (Path("../a.txt").read_text(), Path("../b.txt").read_text()) == ("1", "3x")


def test_an_uncommitted_edit_is_named_and_an_interrupted_bisect_goes_on(venv, repo, tmp_path):
    commit(repo, {"train.py": "import a, b, c\nassert b.X == 1", "a.py": "", "b.py": "X = 1", "c.py": ""})
    record("good", venv)
    commit(repo, {"a.py": "# harmless"})
    write(repo, {"b.py": "X = 22", "c.py": "# harmless"})
    record("bad", venv)
    git(repo, "checkout", ".")
    with subprocess.Popen(
        [BIN / "nshenv", "bisect", "../good", "../bad", "-y"], stderr=subprocess.PIPE
    ) as first:
        wait_for(lambda: list(tmp_path.glob("cache/nshenv/*/logs/04.log")))
        first.send_signal(signal.SIGTERM)
    finished = cli("bisect", "../good", "../bad", "-y")
    assert "Trial 3, kept from before" in finished.stderr and "Trial 12: " in finished.stderr
    assert "git.changes_sha256" in finished.stdout and "commit_hash" not in finished.stdout
    assert "The cause is in the uncommitted edits to b.py." in finished.stdout


def test_a_commit_among_twenty_under_a_local_edit_and_past_one_that_cannot_be_judged(
    venv, repo, quick_bisect
):
    commit(
        repo,
        {
            "train.py": "import local, model\nassert local.OK and model.X == 1",
            "local.py": "OK = 0",
            "model.py": "X = 1",
        },
    )
    write(repo, {"local.py": "OK = 1"})
    record("good", venv)
    write(repo, {"local.py": "OK = 0"})
    sources = {9: "import gone", 10: "import gone", 11: "X = 1", 14: "X = 22"}
    commits = [
        commit(repo, {f"f{n}.py": "", **({"model.py": sources[n]} if n in sources else {})})
        for n in range(20)
    ]
    write(repo, {"local.py": "OK = 1"})
    record("bad", venv)
    cause, notes = quick_bisect()
    assert cause == {"git.commit_hash": commits[13:15]}
    assert notes == [f"The first bad commit is {commits[14][:12]} A message, which changes f14.py, model.py."]


@pytest.mark.network
def test_a_plain_install_of_the_project_follows_each_trials_code(venv, repo, quick_bisect):
    del os.environ["UV_NO_INDEX"]
    script = "import proj\nopen('loss.txt', 'w').write(str(proj.RATE * {}))"
    files = {"pyproject.toml": pyproject("proj"), ".gitignore": "__pycache__\n*.txt\nbuild\n*.egg-info"}
    commit(repo, files | {"src/proj/__init__.py": "RATE = 1", "train.py": script.format(4)})
    record("good", venv.install("."), options=["--output", "loss.txt"])
    harmless = commit(repo, {"src/proj/__init__.py": "RATE = 4", "train.py": script.format(1)})
    guilty = commit(repo, {"src/proj/__init__.py": "RATE = 5"})
    record("bad", venv.install("--reinstall", "."), options=["--output", "loss.txt"])
    cause, notes = quick_bisect()
    assert cause == {"git.commit_hash": [harmless, guilty]} and len(notes) == 1
    commit(repo, {"src/proj/__init__.py": "RATE = 6"})
    record("worse", venv.install("--reinstall", "."))
    assert "git.commit_hash" in changed(nshenv.diff("../bad", "../worse", ignore="unused"))


@pytest.mark.network
def test_numpy_2_among_other_upgrades(venv, repo, quick_bisect):
    del os.environ["UV_NO_INDEX"]
    commit(repo, {"train.py": "import numpy as np, six, idna\nprint(np.float_(1))"})
    upgrades = {
        "numpy": ("1.26.4", "2.0.2"), "six": ("1.16.0", "1.17.0"), "idna": ("3.7", "3.10"),
    }  # fmt: skip
    for side, name in enumerate(("good", "bad")):
        venv.install(*(f"{package}=={versions[side]}" for package, versions in upgrades.items()))
        record(name, venv)
    assert quick_bisect()[0] == {"python_packages.numpy.version": ["1.26.4", "2.0.2"]}


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("false", "GOOD is not good here: it fails the test"),
        ("test -z $OMP_NUM_THREADS || exit 125", "BAD cannot be judged here"),
        ("echo >> $COUNT; exit $(( $(wc -l < $COUNT) % 2 == 0 ))", "The test is flaky"),
        ("echo >> $COUNT; exit $(( $(wc -l < $COUNT) % 2 ))", "The test is flaky"),
    ],
)
def test_a_test_that_shows_no_cause_gets_a_message(venv, tmp_path, test, message):
    os.environ["COUNT"] = str(tmp_path / "count")
    os.environ.pop("OMP_NUM_THREADS", None)
    nshenv.save(venv.capture(), "../good/environment.json")
    bad = nshenv.load("../good/environment.json")
    bad.environment_variables["OMP_NUM_THREADS"] = "3"
    result = nshenv.bisect("../good", bad, ["sh", "-c", test])
    assert (result.cause, result.verdict[: len(message)]) == ([], message)


def test_runs_that_differ_only_in_data_and_driver_need_no_trial(venv, tmp_path):
    for name in ("good", "bad"):
        write(".", {"rows.txt": name})
        found = venv.capture(inputs="rows.txt")
        found.hardware.cuda.driver_version = name
        nshenv.save(found, f"../{name}.json")
    finished = cli("bisect", "../good.json", "../bad.json", "--", "true", status=2)
    assert "no difference that nshenv can apply" in finished.stderr and not (tmp_path / "cache").exists()
    assert "hardware.cuda.driver_version, inputs.rows.txt.sha256" in finished.stderr


def test_an_argument_is_not_blamed_for_what_the_data_did(venv, repo):
    script = "import sys\nopen('loss.txt', 'w').write(open('rows.txt').read() + sys.argv[1])"
    commit(repo, {"train.py": script})
    for name, seed in (("good", "1"), ("bad", "2")):
        write(repo, {"rows.txt": name})
        record(name, venv, seed, options=["--output", "loss.txt"])
        nshenv.pack(f"../{name}", f"../{name}.zip")
    result = nshenv.bisect("../good.zip", "../bad.zip")
    assert not result and result.verdict.startswith("BAD does not repeat its record")
    assert "inputs.rows.txt.sha256" in result.notes[-1]
    write("..", {"check.py": "exit(open('loss.txt').read()[-1] != '1')"})
    test = 'eval "$NSHENV_COMMAND" && python ../check.py'
    finished = cli("bisect", "../good.zip", "../bad.zip", "-y", "--", "sh", "-c", test)
    assert "run.arguments.#1" in finished.stdout and "#2" not in finished.stderr


def test_runs_with_no_python(venv, repo, quick_bisect):
    commits = []
    for name, loss in (("good", 1), ("bad", 2)):
        commits.append(commit(repo, {"job.sh": f"echo {loss} > loss.txt"}))
        cli("run", "-o", f"../{name}", "--", "sh", "job.sh")
    assert quick_bisect()[0] == {"git.commit_hash": commits}


def test_two_lists_of_packages_and_a_test(venv, repo):
    for name, version in (("good", "1"), ("bad", "2")):
        install(venv, version, ["aa", "bb"])
        write("..", {name: run(UV, "pip", "freeze", "--python", venv.python).stdout})
    write(repo, {"check.py": "import aa, bb\nexit(bb.V != 1)"})
    assert bisect("python", "check.py")[0] == {"python_packages.bb.version": ["1", "2"]}
    assert "give a test after --" in cli("bisect", "../good", "../bad", status=2).stderr
    write("..", {"bad": "aa==2\nbb>=2"})
    verdict = bisect("python", "check.py", status=2)[1]["verdict"]
    assert verdict.startswith("BAD is not bad here") and verdict.endswith("gives no version of them: bb.")
