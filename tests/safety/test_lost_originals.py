"""Running a command again never costs the first run's results, and nshenv changes only folders that it made."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import sysconfig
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
    os.environ.pop("XDG_CACHE_HOME", None)
    return repo


def record(files, *command, name="run"):
    commit(".", files)
    cli("run", "-o", f"../{name}", "--", *command)


def users_files(tmp_path):
    return [tree(tmp_path / name, skip=(".git", "uv")) for name in ("project", "home", "scratch")]


# The job script, the other files, and the result that it leaves. TOP stands for the test's folder.
WRITES_TO_THE_ORIGINAL = {
    "a redirection": ("python train.py > TOP/project/loss.out", {}, "project/loss.out"),
    "a variable": ('out=$SCRATCH; python train.py | env -i tee "$out/loss.out"', {}, "scratch/loss.out"),
    "a replaced PYTHONPATH": (
        "python prepare.py; PYTHONPATH=. python train.py",
        {
            "prepare.py": "",
            "train.py": "import net",
            "net.py": WRITES_THE_TIME.format("'TOP/scratch/loss.out'"),
        },
        "scratch/loss.out",
    ),
    "a checkpoint among the caches": (
        "mkdir -p ~/.cache/chat; date +%N > ~/.cache/chat/model.pt",
        {},
        "home/.cache/chat/model.pt",
    ),
    "a folder that is named nearly as a tool's": (
        "mkdir -p ~/.cache/pipeline.locked; date +%N > ~/.cache/pipeline.locked/model.pt",
        {},
        "home/.cache/pipeline.locked/model.pt",
    ),
    "a link to the newest": (
        "new=$SCRATCH/$(date +%N); mkdir $new; ln -sfn $new $SCRATCH/latest",
        {},
        "scratch/latest",
    ),
    "sqlite": ("python train.py", {"train.py": SQLITE.format("'TOP/project/study.db'")}, "project/study.db"),
}


@pytest.mark.parametrize("case", WRITES_TO_THE_ORIGINAL)
def test_a_rerun_is_kept_from_the_originals_result(project, tmp_path, case):
    job, files, result = WRITES_TO_THE_ORIGINAL[case]
    files = {name: text.replace("TOP", str(tmp_path)) for name, text in {"job.sh": job, **files}.items()}
    record(files, "sh", "job.sh")
    before = users_files(tmp_path)
    again = nshenv.rerun("../run", "../again")
    assert not again and f"kept from changing {tmp_path / result}" in str(again)
    assert users_files(tmp_path) == before
    if case == "a variable":
        os.rename(tmp_path / result, tmp_path / "kept")
        assert nshenv.rerun("../run", "../once-more")


@pytest.mark.parametrize("mode", ["w", "r+"])
def test_a_rerun_is_kept_from_what_an_earlier_attempt_wrote(project, tmp_path, mode):
    result = write(tmp_path / "scratch", {"pretrained.pt": "0"}) / "pretrained.pt"
    script = f"""
        import os, time
        if not os.path.exists("pretraining.done"):
            open("{result}", "{mode}").write(str(time.time_ns()))
            open("pretraining.done", "w")
    """
    for _ in range(2):
        record({"train.py": script, ".gitignore": "*.done"}, "python", "train.py")
    before = result.read_text()
    assert f"kept from changing {result}" in str(nshenv.rerun("../run", "../again"))
    assert result.read_text() == before


@pytest.mark.parametrize("mode", ["w", "r+"])
def test_a_rerun_that_gets_further_than_a_failed_run_keeps_an_older_result(project, tmp_path, mode):
    result = write(tmp_path / "scratch", {"best.pt": "last week's"}) / "best.pt"
    script = f"""
        import os
        open("{result}").read()
        assert "again" in os.getcwd()
        print("new", file=open("{result}", "{mode}"), flush=True)
    """
    commit(".", {"train.py": script})
    cli("run", "-o", "../run", "--", "python", "train.py", status=1)
    said = f"kept from changing {result}" if mode == "w" else f"allowed only to read {result}"
    assert said in str(nshenv.rerun("../run", "../again"))
    assert result.read_text() == "last week's"


def test_a_rerun_that_writes_to_inputs_which_the_original_only_read_changes_none(project, tmp_path):
    import duckdb
    import lmdb

    data = write(tmp_path / "scratch", dict.fromkeys(["rows", "mapped", "stream", "linked"], "old"))
    for journal in ("wal", "delete"):
        with contextlib.closing(sqlite3.connect(data / f"{journal}.db")) as database:
            database.executescript(f"pragma journal_mode={journal}; create table rows (x)")
    lmdb.open(str(data / "images")).close()
    duckdb.connect(data / "duck.db").execute("create table rows (x int)").close()
    home = write(tmp_path / "home", {"older": "old", "uv.lock": "old" * 100})
    older = home / "older"
    os.truncate(data / "mapped", 1 << 20)
    script = f"""
        import contextlib, ctypes, os, pathlib, sqlite3, sys
        sys.path.append({sysconfig.get_path("purelib")!r})
        import duckdb, lmdb, numpy
        os.chdir({str(data)!r})
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        rows, mapped = open("rows", "r+b", buffering=0), numpy.memmap("mapped", offset=70_000)
        stream, images = ctypes.c_void_p(libc.fopen(b"stream", b"r+")), lmdb.open("images")
        databases = [sqlite3.connect(name, isolation_level=None) for name in ("wal.db", "delete.db")]
        databases.append(duckdb.connect("duck.db"))
        print([each.execute("select * from rows").fetchall() for each in databases], open("linked").read())
        def store():
            with images.begin(write=True) as change:
                change.put(b"a", b"new")
        def change_a_link():
            os.link("linked", sys.path[0] + "/link")
            open(sys.path[0] + "/link", "w")
        def touch_and_write():
            pathlib.Path({str(older)!r}).touch()
            os.system("chmod -R 700 ~ ~/older; touch -c ~/older")
            os.chown({str(older)!r}, os.getuid(), -1)
            open({str(older)!r}, "w")
        def lock_anew():
            open({str(home / "uv.lock")!r}, "w")
        if "again" in __file__:
            mapped[0] = 1
            mapped.flush()
            assert mapped[0] == 1
            libc.fputs(b"new", stream), libc.fclose(stream)
            inserts = [lambda each=each: each.execute("insert into rows values (1)") for each in databases]
            others = [rows.truncate, store, change_a_link, touch_and_write, lock_anew]
            for write in (lambda: rows.write(b"new"), *inserts, *others):
                with contextlib.suppress(OSError, sqlite3.Error, lmdb.Error, duckdb.Error):
                    write()
    """
    record({"train.py": script}, "python", "train.py")
    companions = ("lock.mdb", "wal.db-shm", "wal.db-wal")

    def state():
        return tree(data, skip=companions), tree(home, skip=[".cache"]), older.stat().st_mtime_ns

    before = state()
    assert nshenv.rerun("../run", "../again").record.run.exit_code == 0 and state() == before
    assert sqlite3.connect(data / "wal.db").execute("select * from rows").fetchall() == []


def test_the_plan_warns_and_a_pack_whose_checkout_is_gone_is_held_back_too(project, tmp_path):
    os.symlink(tmp_path / "scratch", "out")
    record({"job.sh": "date +%N > out/linked.out; date +%N > $HOME/loss.out"}, "sh", "job.sh")
    assert (
        f"kept from changing {tmp_path}/home/loss.out"
        in cli("rerun", "../run", "../again", "--dry-run").stdout
    )
    nshenv.pack("../run", "../run.zip")
    os.chdir(tmp_path)
    shutil.rmtree(project)
    before = users_files(tmp_path)
    assert "scratch/linked.out" in str(nshenv.rerun("run.zip", "again")) and users_files(tmp_path) == before


def test_a_script_in_the_home_folder_keeps_its_results(project, tmp_path):
    result = tmp_path / "home/results/loss.txt"
    path = "os.path.expanduser('~/results/loss.txt')"
    os.chdir(write(tmp_path / "home", {"fit.py": "import os; " + WRITES_THE_TIME.format(path)}))
    os.mkdir("results")
    cli("run", "-o", "../run", "--", "python", "fit.py")
    before = result.read_text()
    finished = run(BIN / "nshenv", "rerun", "../run", "../again", "--yes", status=1)
    assert str(result) in finished.stdout + finished.stderr and result.read_text() == before


def test_a_run_that_was_killed_with_nshenv_keeps_its_results(project, tmp_path):
    result = tmp_path / "scratch/loss.txt"
    script = WRITES_THE_TIME.format(repr(str(result)))
    commit(".", {"train.py": f"import os, sys; {script}\nif 'again' not in os.getcwd(): time.sleep(600)"})
    command = [BIN / "nshenv", "run", "-o", "../run", "--", "python", "train.py"]
    with subprocess.Popen(command, start_new_session=True) as watch:
        try:
            wait_for(lambda: result.exists() and result.read_text())
            wait_for(lambda: nshenv.load("../run/environment.json").python_executable)
        finally:
            os.killpg(watch.pid, signal.SIGKILL)
    before = result.read_text()
    finished = run(BIN / "nshenv", "rerun", "../run", "../again", "--yes", status=1)
    assert str(result) in finished.stdout + finished.stderr and result.read_text() == before


@pytest.mark.parametrize(
    "start",
    ["../writer", "PATH=.. writer", """python -c 'import os; os.posix_spawn("../writer", ["w"], {})'"""],
)
def test_a_static_program_that_the_original_never_came_to_is_not_started(project, tmp_path, start):
    result = tmp_path / "scratch/loss.txt"
    source = f'#include <stdio.h>\nint main(void) {{ return !fopen("{result}", "w"); }}'
    run("gcc", "-static", "-x", "c", "-o", tmp_path / "writer", "-", input=source)
    first_time = f"if [ ! -e {result} ]; then echo 1 > {result}; exit 9; fi"
    commit(".", {"job.sh": f"{first_time}\n/sbin/ldconfig -p > libraries.txt; cd {project}; {start}"})
    cli("run", "-o", "../run", "--", "sh", "job.sh", status=9)
    assert "kept from starting ../writer, which" in str(nshenv.rerun("../run", "../again"))
    assert result.read_text() == "1\n" and "libc.so" in Path("../again/code/libraries.txt").read_text()


@pytest.mark.parametrize("series", ["3.10", None])
def test_python_is_held_back_however_it_is_started(repo, tmp_path, series):
    activate(tmp_path / "venv", other_python(series) if series else sys.executable)
    script = f"""
        import os, shutil, sqlite3
        out = {str(repo / "out")!r}
        def remove_by_descriptor():
            os.remove("loss.txt", dir_fd=os.open(out, os.O_RDONLY))
        def drop_the_study():
            sqlite3.connect(out + "/study.db").execute("drop table trials")
        if os.path.exists(out):
            for action in (lambda: shutil.rmtree(out), remove_by_descriptor, drop_the_study):
                try:
                    action()
                except (PermissionError, sqlite3.OperationalError):
                    print("held back")
        else:
            os.mkdir(out)
            open(out + "/loss.txt", "w").write("1")
            sqlite3.connect(out + "/study.db").execute("create table trials (loss)")
    """
    job = "python train.py; if [ ! -d out ]; then PYTHONPATH=. python train.py; python -I train.py; fi"
    record({"train.py": script, "job.sh": job}, "sh", "job.sh")
    before = tree(repo)
    assert (
        run(BIN / "nshenv", "rerun", "../run", "../again", "--yes", status=1).stdout.count("held back\n") == 9
    )
    assert tree(repo) == before


@pytest.mark.parametrize("prefix", ["", "PYTHONPATH=."])
def test_a_run_with_relative_outputs_and_absolute_inputs_is_rerun(project, tmp_path, prefix):
    write(tmp_path, {"scratch/data/rows.csv": "1"})
    sqlite3.connect(tmp_path / "scratch/data/labels.db").execute("create table labels (x)").connection.close()
    script = f"""
        # As in: python train.py > {project}/loss.out
        import os, pathlib, shutil, sqlite3, tempfile
        cache = pathlib.Path.home() / ".cache/fontconfig"
        cache.mkdir(exist_ok=True, parents=True)
        (cache / "fonts").write_text("")
        open("/proc/self/oom_score_adj", "w").write("100")
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy2("{tmp_path}/scratch/data/rows.csv", folder)
            os.chmod(shutil.copy2("job.sh", folder), 0o700)
            assert os.access(folder + "/job.sh", os.X_OK)
        sqlite3.connect("{tmp_path}/scratch/data/labels.db").execute("select * from labels").fetchall()
        open("{tmp_path}/scratch/data/rows.csv", "r+b").read()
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


def test_a_run_that_only_reads_its_databases_repeats(project, tmp_path):
    import duckdb
    import lmdb

    write(tmp_path / "scratch", {f"{number}.db": "" for number in range(80)})  # So many make one input.
    duckdb.connect(tmp_path / "scratch/duck.db").execute("create table rows as select 1").close()
    with contextlib.closing(sqlite3.connect(tmp_path / "scratch/rows.db")) as database:
        database.executescript("pragma journal_mode=wal; create table rows (x); insert into rows values (1)")
    with lmdb.open(str(tmp_path / "scratch/images")) as store, store.begin(write=True) as change:
        change.put(b"a", b"2")
    script = f"""
        import os, sqlite3, sys
        sys.path.append({sysconfig.get_path("purelib")!r})
        import duckdb, lmdb
        duckdb.connect("{tmp_path}/scratch/duck.db").execute("select * from rows").fetchall()
        os.getenv("UV_PROJECT_ENVIRONMENT")  # mlflow asks for it, and a rerun sets it.
        reader = sqlite3.connect("file:{tmp_path}/scratch/rows.db?mode=ro", uri=True)
        assert reader.execute("select x from rows").fetchall() == [(1,)]
        reader.close()
        database = sqlite3.connect("{tmp_path}/scratch/rows.db")
        image = lmdb.open("{tmp_path}/scratch/images").begin().get(b"a")
        print(database.execute("select x from rows").fetchall(), image, file=open("model.txt", "w"))
        database.close()
        [open(f"{tmp_path}/scratch/{{number}}.db").read() for number in range(80)]
    """
    record({"train.py": script}, "python", "train.py")
    assert list(nshenv.load("../run").run.outputs) == ["model.txt"]
    (tmp_path / "scratch/duck.db").touch()  # As when the data has been copied anew.
    said = str(nshenv.rerun("../run", "../again"))
    assert said.startswith("The run repeated exactly.") and f"allowed only to read {tmp_path}/scratch" in said


@pytest.fixture
def good_and_bad(project):
    record({"train.py": "import sys; sys.exit(int(sys.argv[1]))"}, "python", "train.py", "0", name="good")
    cli("run", "-o", "../bad", "--", "python", "train.py", "1", status=1)
    return "../good", "../bad"


def test_bisect_stops_when_a_trial_is_kept_from_a_result(project):
    files = {"job.sh": "here=.; sh $here/fit.sh", "fit.sh": f"python train.py > {project}/loss.out"}
    record(files, "sh", "job.sh", name="good")
    record({"train.py": "print('two')"}, "sh", "job.sh", name="bad")
    for test in ("", "sh -c 'eval \"$NSHENV_COMMAND\"'"):
        with pytest.raises(nshenv.NshenvError, match=r"kept from changing .*loss\.out"):
            nshenv.bisect("../good", "../bad", test, folder="../trials")
    assert Path("loss.out").read_text() == "two\n"


def test_bisect_names_an_input_that_a_failed_trial_could_only_read(project, tmp_path):
    rows = write(tmp_path / "scratch", {"rows": "old"}) / "rows"
    script = f"""
        import os, sys
        file = open("{rows}", "r+b", buffering=0)
        if "trials" in os.getcwd():
            file.write(b"new")
        sys.exit(int(sys.argv[1]))
    """
    record({"train.py": script}, "python", "train.py", "0", name="good")
    cli("run", "-o", "../bad", "--", "python", "train.py", "1", status=1)
    assert f"allowed only to read {rows}" in nshenv.bisect("../good", "../bad", folder="../trials").verdict
    assert rows.read_text() == "old"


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
