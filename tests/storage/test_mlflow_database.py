"""mlflow's SQLite store, rebuilt from a dump of a real one."""

import contextlib
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest

import nshenv
from support import DATA, changed, cli, write

FINISHED, FAILED = "e25f3300fda145b7b107d129777ed651", "3603e0d8aa504578ae39a9899a4a384d"
MODEL = "mlruns/0/models/m-b78193efebc0483ea666e0d5aa47469c/artifacts"


def execute(file, script):
    with contextlib.closing(sqlite3.connect(file)) as database:
        database.executescript(f"PRAGMA synchronous = OFF; BEGIN; {script}; COMMIT")


@pytest.fixture(autouse=True)
def _store():
    execute("mlflow.db", (DATA / "tools/mlflow.sql").read_text())
    write(MODEL, {"requirements.txt": "mlflow==3.19.0\nsix==1.16.0", "python_env.yaml": "python: 3.11.7"})


@pytest.mark.parametrize("name", [FINISHED, FINISHED[:6], "lr-0.1"])
def test_a_run_goes_by_its_id_the_start_of_that_or_its_name(name):
    before = Path("mlflow.db").read_bytes()
    record = nshenv.load(f"mlflow.db/{name}")
    assert record.params == {"hf_token": "***", "lr": 0.1, "model/width": 8}
    assert (record.python_version, record.python_packages["six"].version) == ("3.11.7", "1.16.0")
    assert (record.git.commit_hash[:8], record.run.exit_code) == ("6b1fe660", 0)
    assert (record.run.metrics["loss"], str(record.run.metrics["nan"])) == (0.1, "nan")
    assert "6b1fe660" in cli("show", f"mlflow.db/{name}").stdout
    assert Path("mlflow.db").read_bytes() == before


@pytest.mark.parametrize("path", [".", "mlflow.db"])
def test_a_store_stands_for_its_runs_other_than_deleted_ones(path):
    execute("optuna.db", "CREATE TABLE trials (number)")
    assert [(row["run"], row["status"], row["params.lr"]) for row in nshenv.list_runs(path)] == [
        (f"mlflow.db/{FAILED}", "failed", 1e-5),
        (f"mlflow.db/{FINISHED}", "ok", 0.1),
    ]
    assert changed(nshenv.diff(path, only="params")) == {"params.lr": [1e-5, 0.1]}


def test_infinity_is_not_the_largest_float():
    execute("mlflow.db", f"UPDATE latest_metrics SET value = {sys.float_info.max} WHERE key = 'loss'")
    assert str(nshenv.load("mlflow.db/lr-0.1").run.metrics["loss"]) == "inf"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("mlflow.db", "holds 2 runs; name one of mlflow.db/3603"),
        ("mlflow.db/ffff", "no run with this id or name"),
        ("twins.db/twin", "it fits 2 runs"),
        ("empty.db", "holds no runs"),
        ("optuna.db", "not mlflow's"),
        ("cut.db", "the SQLite database cannot be read"),
    ],
)
def test_what_names_no_single_run_says_why(path, message):
    execute(shutil.copy("mlflow.db", "twins.db"), "UPDATE runs SET name = 'twin'")
    execute(shutil.copy("mlflow.db", "empty.db"), "DELETE FROM runs")
    execute("optuna.db", "CREATE TABLE trials (number)")
    write(".", {"cut.db": Path("mlflow.db").read_bytes()[:5000]})
    with pytest.raises(nshenv.NshenvError, match=message):
        nshenv.load(path)
