import os
import sys
from pathlib import Path

import pytest

import nshenv
from nshenv.lightning import EnvironmentDumpCallback
from support import changed, problems, python, run, write
from tiny import Tiny, make_trainer
from watching import watched

pytestmark = [pytest.mark.slow, pytest.mark.torch]


def test_a_block_is_watched_with_its_children_and_leaves_no_trace(repo):
    script = """
        import os, subprocess, sys, threading, early, nshenv
        nshenv.declare(params={"lost": 1})
        before = dict(os.environ), threading.active_count()
        with nshenv.watch("../run", outputs="out.txt", params={"lr": 1}, seed=3) as record:
            assert nshenv.load("../run/environment.json") == record and record.run.exit_code is None
            import late
            open("a.txt").read(), open("out.txt", "w").write("result")
            subprocess.run([sys.executable, "-c", "open('b.txt')"])
            nshenv.declare(params={"steps": 2}, inputs=["c.parquet"])
        open("after.txt").read()
        assert before == (dict(os.environ), threading.active_count())
    """
    write(
        repo,
        dict.fromkeys(["early.py", "late.py", "a.txt", "b.txt", "c.parquet", "after.txt"], "")
        | {"train.py": script},
    )
    assert run(sys.executable, "train.py", "--lr", "1").stderr == ""
    record = nshenv.load("../run/environment.json")
    assert (record.params, record.seed, record.problems) == ({"lr": 1, "steps": 2}, 3, [])
    assert (list(record.inputs), list(record.run.sources)) == (
        ["a.txt", "b.txt", "c.parquet"],
        ["early.py", "late.py", "train.py"],
    )
    assert (record.run.exit_code, list(record.run.outputs), record.run.arguments["--lr"]) == (
        0,
        ["out.txt"],
        "1",
    )
    assert (
        "drifted"
        not in run(sys.executable, "train.py", "--lr", "1", status=None).stderr.split("Traceback")[0]
    )


def test_a_module_that_was_edited_before_the_block_is_unknown(repo):
    write(repo, {"early.py": ""})
    python("import early, nshenv\nopen('early.py', 'w').write('#')\nwith nshenv.watch('../run'): pass")
    assert list(problems(nshenv.load("../run/environment.json"))) == ["run.sources.early.py"]


@pytest.mark.parametrize(
    ("error", "code", "line"),
    [(KeyError("k"), 1, "KeyError: 'k'"), (SystemExit(4), 4, None), (SystemExit(), 0, None)],
)
def test_an_exception_passes_through_and_is_recorded(error, code, line):
    with pytest.raises(type(error)), nshenv.watch("run", skip="python_packages"):
        raise error
    ending = nshenv.load("run/environment.json").run
    assert (ending.exit_code, ending.error) == (code, line)


def test_a_notebooks_cells_are_its_sources(repo):
    code = """
        import sys
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in (f"lr = {sys.argv[1]}", f"import nshenv\\nwith nshenv.watch('../run'): lr"):
            shell.run_cell(cell, store_history=True).raise_error()
    """
    for rate in (1, 2):
        python(code, rate, env={"IPYTHONDIR": "../.ipython"})
    assert "run.sources.<cell 1>" in changed(nshenv.diff("../run"))


JOINING = """
    import os, sys, typing, nshenv
    class Lab(nshenv.EnvironmentConfig):
        data: typing.Annotated[str | None, nshenv.Kind.INPUTS, nshenv.ReadBy(lambda: "v1")] = None
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    nshenv.record_run(sys.argv[1], cls=Lab, seed=int(os.environ.get("S", 1)), params={"lr": 1}, on_drift="error")
    open("a.txt").read()
"""


def test_record_run_joins_the_watch_of_its_folder_and_still_guards(repo):
    write(repo, {"a.txt": ""})
    for _ in range(2):
        record, finished = watched("../run", script=JOINING, options=["--on-drift", "error"])
        assert finished.stderr == ""
    assert (record.seed, record.params, list(record.inputs), record.run.exit_code) == (
        1,
        {"lr": 1},
        ["a.txt"],
        0,
    )
    assert '"data": "v1"' in Path("../run/environment_v1.json").read_text()
    command = [
        Path(sys.executable).with_name("nshenv"),
        "run",
        "-o",
        "../run",
        sys.executable,
        "train.py",
        "../run",
    ]
    assert "seed: 1 -> 2" in run(*command, env={"S": 2}, status=1).stderr
    files = Path("../run").glob("environment*")
    assert sorted(path.name for path in files if path.suffix not in (".patch", ".zip")) == [
        "environment.json", "environment_v1.json", "environment_v2.json", "environment_v2.refused",
    ]  # fmt: skip


def test_record_run_for_another_folder_writes_its_own_record(repo):
    write(repo, {"a.txt": ""})
    record, _ = watched("../other", script=JOINING)
    assert (record.params, list(record.inputs), record.run.written_folders) == ({"lr": 1}, ["a.txt"], [])
    own = nshenv.load("../other/environment.json")
    assert own.run is None and "PYTHONPATH" not in own.environment_variables


def test_record_run_under_another_filename_writes_its_own_record(repo):
    with nshenv.watch("../run", skip="python_packages"):
        nshenv.record_run("../run", filename="env.json", seed=5, skip="python_packages")
    seeds = {file.name: nshenv.load(file).seed for file in Path("../run").glob("*.json")}
    assert (seeds.pop("environment.json"), list(seeds.values())) == (None, [5])


class Reading(Tiny):
    def __init__(self, width=2):
        super().__init__()
        self.save_hyperparameters()

    def on_train_start(self):
        Path("rows.txt").read_text()


def test_the_lightning_callback_watches_a_fit_and_declares_the_hyperparameters(caplog):
    write(".", {"rows.txt": "1"})
    before = dict(os.environ)
    trainer = make_trainer(EnvironmentDumpCallback(watch=True, on_drift="error"), default_root_dir="run")
    trainer.fit(Reading())
    trainer.save_checkpoint("run/last.ckpt")
    record = nshenv.load("run/environment.json")
    assert (record.params, record.run.exit_code, record.model.name) == ({"width": 2}, 0, "Reading")
    assert (
        str(Path("rows.txt").resolve()) in record.inputs
        and "NSHENV_WATCH" not in os.environ.keys() - before.keys()
    )
    resumed = make_trainer(
        EnvironmentDumpCallback(watch=True, on_drift="error"), default_root_dir="run", max_steps=4
    )
    resumed.fit(Reading(), ckpt_path="run/last.ckpt")
    assert "drifted" not in caplog.text
    with nshenv.watch("around"):
        make_trainer(EnvironmentDumpCallback(), default_root_dir="around").fit(Reading(5))
    assert (
        nshenv.load("around/environment.json").params == {"width": 5}
        and not Path("around/environment_v1.json").exists()
    )
