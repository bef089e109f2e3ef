import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import nshenv
from nshenv._watch.data_sets import data_sets_among
from support import UV, Venv, capture, changed, cli, commit, other_python, problems, run, write
from watching import watched

pytestmark = pytest.mark.slow


def test_inputs_are_what_it_read_and_did_not_write_first(repo):
    script = """
        import os, shutil, sys, tempfile
        for name in ("data/a.txt", "/etc/hostname", ".env", os.__file__, os.path.expanduser("~/.bashrc"), "../b.txt"):
            os.path.exists(name) and open(name).read()
        open("state.json").read()
        open("log.txt", "w").write("x"), open("log.txt").read()
        os.makedirs("made/deep"), shutil.copy("data/a.txt", "made/deep/copy"), open("made/deep/copy").read()
        with tempfile.NamedTemporaryFile(dir=".") as file:
            open(file.name).read()
        open("results/new.txt", "w").close()
    """
    write(
        repo,
        dict.fromkeys(
            ["data/a.txt", ".env", "../b.txt", "state.json", "log.txt", "results/old", "raw/x", "c.parquet"],
            "1",
        ),
    )
    options = ["--output", "made", "--output", "nothing", "--input", "raw/x"]
    record, _ = watched("--out", "results", "--raw=raw", "c.parquet", script=script, options=options)
    assert {name: item.found_by for name, item in record.inputs.items()} == {
        "data/a.txt": "open", str(repo.parent / "b.txt"): "open", "state.json": "open",
        "raw/x": "declaration",
    }  # fmt: skip
    assert record.inputs["data/a.txt"].sha256 == hashlib.sha256(b"1").hexdigest()
    assert record.run.arguments == {
        "program": "train.py",
        "--out": "(output)",
        "--raw": "raw",
        "#1": "c.parquet",
    }
    assert record.run.written_folders == [".", "made", "results"]
    assert record.run.outputs == {"made": capture(inputs="made").inputs["made"].sha256, "nothing": "missing"}


def test_a_digest_is_of_the_file_as_it_was_read_or_else_unknown(repo):
    script = """
        import time, helper
        open("early.txt").read(), time.sleep(1.5)
        for name in ("early.txt", "helper.py"):
            open(name, "w").write("# edited")
        for number in range(20):
            open(f"quick{number}.txt").read(), open(f"quick{number}.txt", "w").write("edited")
    """
    write(
        repo, dict.fromkeys(["early.txt", "helper.py", *(f"quick{number}.txt" for number in range(20))], "1")
    )
    record, _ = watched(script=script)
    original = hashlib.sha256(b"1").hexdigest()
    assert record.inputs["early.txt"].sha256 == record.run.sources["helper.py"] == original
    unknown = [name for name, item in record.inputs.items() if item.sha256 != original]
    assert unknown and all("changed before" in problems(record)[f"inputs.{name}"] for name in unknown)
    assert f"inputs.{unknown[0]} (record 1)" in nshenv.diff(record, record).not_compared


def test_runs_that_read_different_files_of_one_data_set_are_equal(repo):
    script = """
        import glob, random
        for name in random.sample(glob.glob("data/*/*.txt"), 400):
            open(name).read()
        open("labels/all.csv").read()
    """
    write(repo, {f"data/{number % 30}/{number}.txt": "1" for number in range(3000)} | {"labels/all.csv": ""})
    first, second = (watched(script=script, folder=f"../{name}")[0] for name in "ab")
    assert list(first.inputs) == ["data", "labels/all.csv"] and first.inputs["data"].file_count == 3000
    assert not nshenv.diff(first, second)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ([f"d/{n}.png" for n in range(63)], []),
        ([f"d/{n}.png" for n in range(64)], ["d"]),
        ([f"{n}.png" for n in range(64)], ["(.png files)"]),
        ([f"d/train/{n}.png" for n in range(64)] + ["d/meta/labels.csv"], ["d/train"]),
        ([f"d/{n}/a/x.png" for n in range(64)], ["d"]),
        ([f"d/{split}/{n}.png" for split in "ab" for n in range(64)], ["d", "d/a", "d/b"]),
    ],
)
def test_which_files_form_a_data_set(tmp_path, files, expected):
    write(tmp_path, dict.fromkeys(files, ""))
    found = data_sets_among(
        [str(tmp_path / name) for name in files], (), lambda folder: tmp_path.is_relative_to(folder)
    )
    assert sorted(os.path.relpath(folder, tmp_path) for folder in found) == expected


@pytest.mark.parametrize("series", ["3.10", "3.14"])
def test_it_describes_the_interpreter_behind_a_shell_script_although_that_has_no_nshenv(
    repo, tmp_path, series
):
    venv = Venv(tmp_path / "venv", other_python(series)).add("net", "1.0").add("idle", "1.0")
    job = (
        f"{sys.executable} -c pass\n{venv.python} prepare.py --rows 5\nNOISE=$1 {venv.python} train.py --lr 1"
    )
    write(repo, {"job.sh": job, "prepare.py": "", "train.py": "import net, os; os.getenv('NOISE')"})
    record, _ = watched("sh", "job.sh", "0.5")
    assert record.python_version.startswith(series) and set(record.python_packages) == {"net", "idle"}
    assert (record.argv, record.run.packages, record.run.variables) == (
        ["train.py", "--lr", "1"],
        ["net"],
        {"NOISE": "0.5"},
    )
    assert record.run.arguments == {
        "program": "train.py", "--lr": "1", "prepare.py": 1, "prepare.py --rows": "5",
        "job.sh": 1, "job.sh #1": "0.5",
    }  # fmt: skip
    assert (list(record.inputs), record.problems, record.run.unseen) == (["job.sh"], [], [])
    assert "net==1.0" in Path("../run/requirements_frozen.txt").read_text()


@pytest.mark.parametrize("way", ["uv run", "a console script"])
def test_it_describes_the_interpreter_behind(repo, tmp_path, way):
    files = {
        "net.py": "def main(): pass",
        "net-1.0.dist-info/entry_points.txt": "[console_scripts]\nfit = net:main",
    }
    venv = Venv(tmp_path / "venv").add("net", "1.0", files)
    prefix = [UV, "run", "--no-project", "--offline", "--python", venv.python, "fit"]
    record, _ = watched(*(prefix if way == "uv run" else [venv.folder / "bin/fit"]), "--lr=1")
    assert (list(record.python_packages), record.run.packages) == (["net"], ["net"])
    assert record.run.arguments == {"program": "fit", "--lr": "1"}


def test_a_launcher_that_is_named_by_its_path_is_no_input_but_a_script_of_such_a_name_is(repo):
    write(repo, {"train.py": "", "../tools/time": '#!/bin/sh\nexec "$@"'})
    script = repo.parent / "tools/time"
    script.chmod(0o755)
    launcher = shutil.copy(shutil.which("timeout"), script.parent)
    record, _ = watched(launcher, "100", script, sys.executable, "train.py")
    assert list(record.inputs) == [str(script)]


def test_an_isolated_python_is_described_with_its_files_and_named_for_its_seeds(repo, tmp_path):
    venv = Venv(tmp_path / "venv").add("net", "1.0")
    write(repo, {"train.py": "import net; open('rows.txt')", "rows.txt": ""})
    record, _ = watched(venv.python, "-I", "train.py", "--lr", "1")
    assert (record.run.packages, record.run.arguments["--lr"]) == (["net"], "1")
    assert (list(record.inputs), list(record.run.sources)) == (["rows.txt"], ["train.py"])
    assert "train.py escaped the watch" in record.run.unseen[0] and "run.seeds" in record.not_recorded


def test_what_neither_run_used_is_folded_and_counts_only_if_included(repo, tmp_path):
    venv = Venv(tmp_path / "venv").add("net", "1.0")
    commit(repo, {"train.py": "import net"})
    watched(venv.python, "train.py", folder="../a")
    commit(repo, {"README.md": "new"})
    venv.add("idle", "1.0").add("other", "1.0")
    watched(venv.python, "train.py", folder="../b")
    shown = cli("diff", "../a", "../b").stdout
    assert (
        "neither run used it: 2 packages (idle, other) and a commit" in shown and "idle.version" not in shown
    )
    cli("diff", "../a", "../b", "--include", "unused", status=1)
    venv.add("net", "2.0")
    commit(repo, {"train.py": "import net  # edited"})
    watched(venv.python, "train.py", folder="../c")
    changes = json.loads(cli("diff", "../a", "../c", "--format", "json", status=1).stdout)["changes"]
    assert [(item["path"], "unused" in item) for item in changes[:4]] == [
        ("python_packages.net.version", False), ("git.commit_hash", False), ("run.sources.train.py", False),
        ("python_packages.idle.version", True),
    ]  # fmt: skip
    assert "python_packages.idle.version" in changed(nshenv.diff("../a", venv.capture()))


@pytest.mark.parametrize(
    "wrapper", [[], ["sh", "-c", '"$@"; touch ../after', "sh"]], ids=["direct", "behind a shell"]
)
def test_a_lock_or_drift_stops_the_command_before_its_first_line(repo, tmp_path, wrapper):
    venv = Venv(tmp_path / "venv").add("net", "1.0")
    write(repo, {"train.py": "open('data.txt'); print('ran')", "data.txt": ""})
    command = [*wrapper, venv.python, "train.py"]
    cli("lock", "../env.lock", "--python", venv.python)
    for _ in range(2):
        finished = watched(*command, options=["--lock", "../env.lock", "--on-drift", "error"])[1]
        assert (finished.stdout, finished.stderr) == ("ran\n", "")
    assert (
        "run.arguments.--lr: (none) -> 3"
        in watched(*command, "--lr=3", options=["--on-drift", "error"], status=1)[1].stderr
    )
    venv.add("net", "2.0")
    for options in (["--lock", "../env.lock"], ["--on-drift", "error"]):
        finished = watched(*command, options=options, status=1)[1]
        assert finished.stdout == "" and "python_packages.net.version: 1.0 -> 2.0" in finished.stderr
    assert len(list(Path("../run").glob("*.refused"))) == 3


def test_what_a_script_sources_is_an_input_and_only_the_commands_own_pipe_is_unseen(repo):
    job = f". ./conf.sh\nfor _ in 1 2; do echo | {sys.executable} train.py --key x; done\nPYTHONPATH=. true"
    train = "from os import environ as E; import sys\nE.get('LR'), sys.stdin.read(), open('.env')"
    write(repo, {"job.sh": job, "conf.sh": "export LR=1", "train.py": train, ".env": ""})
    os.chmod("job.sh", 0o755)
    record, _ = watched("./job.sh")
    assert (list(record.inputs), record.run.variables, record.run.arguments["train.py"]) == (
        ["conf.sh", "job.sh"],
        {"LR": "1"},
        1,
    )
    assert record.run.unseen == []
    piped, _ = watched(sys.executable, "train.py", folder="../piped", input="1")
    assert piped.run.unseen == ["it may have read from standard input, which has no digest"]
    assert {"inputs..env (record 1)", "run.arguments.--key (record 1)"} <= set(
        nshenv.diff(record, record).not_compared
    )


def test_the_same_config_in_each_runs_own_folder_is_no_difference(repo):
    write(repo, {"runs/a/config.yaml": "lr: 1", "runs/b/config.yaml": "lr: 1"})
    script = "import sys; open(sys.argv[1])"
    first, second = (
        watched(f"runs/{name}/config.yaml", script=script, folder=f"runs/{name}")[0] for name in "ab"
    )
    assert not nshenv.diff(first, second, ignore="unused")


def test_an_edit_in_site_packages_that_keeps_the_time_and_a_rebuilt_library_are_the_causes(repo, tmp_path):
    venv = Venv(tmp_path / "venv").add("augment", "1.0")
    commit(repo, {"train.py": "import augment, ctypes; ctypes.CDLL('../libkernel.so')"})

    def train(name, value):
        write("..", {"kernel.c": f"int value = {value};"})
        run("cc", "-shared", "-o", "../libkernel.so", "../kernel.c")
        return watched(venv.python, "-B", "train.py", folder=f"../{name}")[0]

    before = train("before", 1)
    module = venv.site / "augment.py"
    info = module.stat()
    module.write_text(module.read_text().replace("1.0", "2.0"))
    os.utime(module, ns=(info.st_atime_ns, info.st_mtime_ns))
    causes = [change.path for change in nshenv.diff(before, train("after", 2)).significant]
    assert causes == ["run.edited_files.augment.py", "run.libraries.libkernel.so"]
