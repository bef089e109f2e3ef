"""Running a command again never costs the first run's results, and nshenv changes only folders that it made."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nshenv
from support import BIN, UV, Venv, cli, commit, other_python, run, tree, wait_for, write

pytestmark = pytest.mark.slow

WRITES_THE_TIME = "import time; open({}, 'w').write(str(time.time_ns()))"
SQLITE = """
    import sqlite3
    with sqlite3.connect({}, uri=True) as study:
        study.execute("create table if not exists trials (loss)")
        study.execute("insert into trials values (1)")
"""


def unreadable(path):
    """An expression for a path, in which no reading of the code can find it."""
    return f"bytes.fromhex({os.fsencode(path).hex()!r}).decode()"


def activate(folder, base=sys.executable):
    venv = Venv(folder, base)
    os.environ["PATH"] = os.pathsep.join([str(venv.folder / "bin"), os.environ["PATH"], os.path.dirname(UV)])


@pytest.fixture
def project(repo, tmp_path):
    """A checkout, a virtualenv on PATH, and the empty folders `home` and `scratch` beside them."""
    activate(tmp_path / "venv")
    for name in ("home", "scratch"):
        (tmp_path / name).mkdir()
        os.environ[name.upper()] = str(tmp_path / name)
    return repo


def record(files, *command, name="run"):
    commit(".", files)
    cli("run", "-o", f"../{name}", "--", *command)


def users_files(tmp_path):
    return [tree(tmp_path / name, skip=(".git", ".cache")) for name in ("project", "home", "scratch")]


# The job script, the other files, and the result that it leaves. TOP stands for the test's folder.
NAMED_IN_THE_CODE = {
    "a redirection": ("python train.py > TOP/project/loss.out", {}, "project/loss.out"),
    "a change of folder": ("cd TOP/project; python train.py > loss.out", {}, "project/loss.out"),
    "a variable": ('out=$SCRATCH; python train.py | tee "$out/loss.out"', {}, "scratch/loss.out"),
    "a default within a default": (
        'out=${1:-${RESULTS:-${HOME}/results}}/one; mkdir -p "$out"; python train.py | tee "$out/loss.out"',
        {},
        "home/results/one/loss.out",
    ),
    "a bare cd": (
        "python train.py > loss.out; here=$PWD\ncd\nmkdir -p kept; cp $here/loss.out kept/",
        {},
        "home/kept/loss.out",
    ),
    "a script in a script": (
        'here=.; sh "$here/tools/fit.sh"',
        {"tools/fit.sh": "for n in 1; do python train.py > ~/loss_$n.out; done"},
        "home/loss_1.out",
    ),
    "a replaced PYTHONPATH": (
        "python prepare.py; PYTHONPATH=. python train.py",
        {
            "prepare.py": "",
            "train.py": "import net",
            "net.py": WRITES_THE_TIME.format("'TOP/scratch/loss.out'"),
        },
        "scratch/loss.out",
    ),
    "sqlite": ("python train.py", {"train.py": SQLITE.format("'TOP/project/study.db'")}, "project/study.db"),
    "sqlite in the home folder": (
        "python train.py",
        {"train.py": "    import pathlib" + SQLITE.format("(pathlib.Path.home() / 'study.db').as_uri()")},
        "home/study.db",
    ),
}


@pytest.mark.parametrize("case", NAMED_IN_THE_CODE)
def test_rerun_refuses_while_a_result_that_the_code_names_is_there(project, tmp_path, case):
    job, files, result = NAMED_IN_THE_CODE[case]
    files = {name: text.replace("TOP", str(tmp_path)) for name, text in {"job.sh": job, **files}.items()}
    record(files, "sh", "job.sh")
    before = users_files(tmp_path)
    with pytest.raises(nshenv.NshenvError, match=f"{Path(result).name}.*move that aside"):
        nshenv.rerun("../run", "../again")
    assert users_files(tmp_path) == before
    if case in ("a change of folder", "a default within a default", "sqlite"):
        os.rename(tmp_path / result, tmp_path / "kept")
        assert nshenv.rerun("../run", "../again").record.run.exit_code == 0


def test_a_relative_path_that_climbs_out_of_the_destination_is_refused(project, tmp_path):
    os.mkdir("deep")
    os.chdir("deep")
    commit("..", {"deep/job.sh": "python ../train.py > ../../../loss.out"})
    # The checkout lies as deep as the restored code will.
    os.renames(project, tmp_path / "home/project")
    cli("run", "-o", tmp_path / "run", "--", "sh", "job.sh")
    with pytest.raises(nshenv.NshenvError, match=f"{tmp_path}/loss.out, which job.sh names"):
        nshenv.rerun(tmp_path / "run", tmp_path / "again")


def test_the_plan_refuses_and_so_does_a_pack_whose_checkout_is_gone(project, tmp_path):
    os.symlink(tmp_path / "scratch", "out")
    record({"job.sh": "python train.py | tee out/linked.out > $HOME/loss.out"}, "sh", "job.sh")
    refusal = cli("rerun", "../run", "../again", "--dry-run", status=2).stderr
    assert f"{tmp_path}/home/loss.out, which job.sh names" in refusal and not os.path.exists("../again")
    nshenv.pack("../run", "../run.zip")
    os.chdir(tmp_path)
    shutil.rmtree(project)
    with pytest.raises(nshenv.NshenvError, match=r"home/loss\.out.*scratch/linked\.out"):
        nshenv.rerun("run.zip", "again")


@pytest.mark.parametrize("is_readable", [True, False], ids=["named", "computed"])
def test_a_script_in_the_home_folder_keeps_its_results(project, tmp_path, is_readable):
    result = tmp_path / "home/results/loss.txt"
    path = "os.path.expanduser('~/results/loss.txt')" if is_readable else unreadable(result)
    os.chdir(write(tmp_path / "home", {"fit.py": "import os; " + WRITES_THE_TIME.format(path)}))
    os.mkdir("results")
    cli("run", "-o", "../run", "--", "python", "fit.py")
    before = result.read_text()
    finished = run(BIN / "nshenv", "rerun", "../run", "../again", "--yes", status=2 if is_readable else 1)
    assert str(result) in finished.stdout + finished.stderr and result.read_text() == before


@pytest.mark.parametrize("is_readable", [True, False], ids=["named", "computed"])
def test_a_run_that_was_killed_with_nshenv_keeps_its_results(project, tmp_path, is_readable):
    result = tmp_path / "scratch/loss.txt"
    script = WRITES_THE_TIME.format("sys.argv[1]" if is_readable else unreadable(result))
    commit(".", {"train.py": f"import os, sys; {script}\nif 'again' not in os.getcwd(): time.sleep(600)"})
    command = [BIN / "nshenv", "run", "-o", "../run", "--", "python", "train.py"]
    with subprocess.Popen([*command, *[result] * is_readable], start_new_session=True) as watch:
        try:
            wait_for(lambda: result.exists() and result.read_text())
            wait_for(lambda: nshenv.load("../run/environment.json").python_executable)
        finally:
            os.killpg(watch.pid, signal.SIGKILL)
    before = result.read_text()
    finished = run(BIN / "nshenv", "rerun", "../run", "../again", "--yes", status=2 if is_readable else 1)
    assert str(result) in finished.stdout + finished.stderr and result.read_text() == before


@pytest.mark.parametrize("series", ["3.10", None])
def test_python_is_held_back_from_a_computed_path(repo, tmp_path, series):
    activate(tmp_path / "venv", other_python(series) if series else sys.executable)
    script = f"""
        import os, shutil, sqlite3
        out = {unreadable(repo / "out")}
        def remove_by_descriptor():
            os.remove("loss.txt", dir_fd=os.open(out, os.O_RDONLY))
        def drop_the_study():
            sqlite3.connect(out + "/study.db").execute("drop table trials")
        if os.path.exists(out):
            for action in (lambda: shutil.rmtree(out), remove_by_descriptor, drop_the_study):
                try:
                    action()
                except PermissionError:
                    print("held back")
        else:
            os.mkdir(out)
            open(out + "/loss.txt", "w").write("1")
            sqlite3.connect(out + "/study.db").execute("create table trials (loss)")
    """
    job = "python train.py; if [ ! -d out ]; then PYTHONPATH=. python train.py; python -I train.py; fi"
    record({"train.py": script, "job.sh": job}, "sh", "job.sh")
    before = tree(repo)
    assert run(BIN / "nshenv", "rerun", "../run", "../again", "--yes").stdout.count("held back") == 9
    assert tree(repo) == before


@pytest.mark.parametrize("prefix", ["", "PYTHONPATH=."])
def test_a_run_with_relative_outputs_and_absolute_inputs_is_rerun(project, tmp_path, prefix):
    write(tmp_path, {"scratch/data/rows.csv": "1"})
    script = f"""
        # As in: python train.py > {project}/loss.out
        import os, pathlib
        cache = pathlib.Path.home() / ".cache"
        cache.mkdir(exist_ok=True)
        (cache / "fonts").write_text("")
        print(open(os.path.join("{tmp_path}/scratch/data", "rows.csv")).read(), file=open("model.txt", "w"))
    """
    files = {
        "train.py": script,
        "job.sh": f"python prepare.py; {prefix} python train.py > loss.out 2> /dev/null",
    }
    record(files | {"prepare.py": "", "unused.sh": f"cd {project}"}, "sh", "job.sh")
    # A colleague adds to the data a day later.
    added = write(tmp_path / "scratch/data", {"more.csv": "2"}) / "more.csv"
    for path in (added, added.parent):
        os.utime(path, (added.stat().st_mtime + 86400,) * 2)
    assert nshenv.rerun("../run", "../again").record.run.exit_code == 0
    assert Path("../again/code/model.txt").read_text() == "1\n"


@pytest.fixture
def good_and_bad(project):
    record({"train.py": "import sys; sys.exit(int(sys.argv[1]))"}, "python", "train.py", "0", name="good")
    cli("run", "-o", "../bad", "--", "python", "train.py", "1", status=1)
    return "../good", "../bad"


def test_bisect_refuses_while_a_result_that_the_code_names_is_there(project):
    files = {"job.sh": "here=.; sh $here/fit.sh", "fit.sh": f"python train.py > {project}/loss.out"}
    record(files, "sh", "job.sh", name="good")
    record({"train.py": "print('two')"}, "sh", "job.sh", name="bad")
    for test in ("", "sh -c 'eval \"$NSHENV_COMMAND\"'"):
        with pytest.raises(nshenv.NshenvError, match=r"loss\.out, which fit\.sh names"):
            nshenv.bisect("../good", "../bad", test, folder="../trials")
    assert Path("loss.out").read_text() == "two\n"


def test_bisect_changes_only_a_folder_that_it_made(good_and_bad, tmp_path):
    users = {"trials.jsonl": '{"loss": 1}\n', "logs/01.log": "mine", "scratch-1/notes": "mine"}
    # The second is also the destination of a restore that was killed.
    for name, files in (("study", users), ("restore", users | {".nshenv-unfinished": ""})):
        before = tree(write(tmp_path / name, files))
        with pytest.raises(nshenv.NshenvError, match="is not an empty folder"):
            nshenv.bisect(*good_and_bad, folder=tmp_path / name)
        assert tree(tmp_path / name) == before

    gives_up = "sh -c 'exit 125'"
    assert nshenv.bisect(*good_and_bad, gives_up, folder="../own").trials == 1
    added = {"logs/notes.log": "mine", "scratch-pad/notes": "mine"}
    write("../own", added)
    assert nshenv.bisect(*good_and_bad, gives_up, folder="../own").trials == 1
    assert {name: Path("../own", name).read_text() for name in added} == added


def test_the_other_commands_leave_a_users_folder_as_it_is(project, tmp_path):
    record({}, "python", "train.py")
    before = tree(write(tmp_path / "mine", {"code/a.py": "", "venv/notes": "", "run/loss.txt": "1"}))
    for command in (["restore", "../run", "--yes"], ["rerun", "../run", "--yes"], ["snapshot"]):
        assert "is not an empty folder" in cli(*command, tmp_path / "mine", status=2).stderr
    assert tree(tmp_path / "mine") == before
