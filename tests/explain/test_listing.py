import csv
import io
import json
import os

import duckdb
import pandas
import pytest

import nshenv
from support import DATA, cli, on_terminal, write

START = "2026-01-02T03:04:05Z"


def save(folder, exit_code=0, name="environment.json", arguments=None, numpy="1.26.4", **fields):
    run = {
        "started_at": START,
        "exit_code": exit_code,
        "arguments": {"program": "train.py", **(arguments or {})},
    }
    run |= (
        {}
        if exit_code is None
        else {"ended_at": "2026-01-02T03:05:35Z", "error": "OSError: full" if exit_code else None}
    )
    run |= {"sources": {"train.py": "1" * 64}, "torch_seed": 1} if exit_code == 0 else {}
    packages = {"numpy": {"version": numpy, "build": numpy}, "six": {"version": "1.17.0"}}
    record = {"schema_version": 2, "captured_at": START, "git": {"commit_hash": "abcdef01" * 5}, "run": run}
    record |= {"python_packages": packages, "linux": {"hostname": folder}, **fields}
    nshenv.save(nshenv.EnvironmentConfig.model_validate(record), f"{folder}/{name}")


@pytest.fixture
def sweep():
    save("runs/a/2", arguments={"--lr": "0.1"}, params={"lr": 0.1, "note": "=1+1", "depth": 2})
    save("runs/a/10", 1, arguments={"--lr": "0.3"}, params={"lr": 0.3, "note": "-2", "depth": 2})
    save("runs/b", -9)
    save("runs/b", None, "environment_v1.json", {"--lr": "0.1"}, "2.0.2", params={"lr": 0.1})
    save("runs/b/checkpoint-5")
    write("runs", {"c/environment.json": '{"schema_version": 2, "capt', "c/metrics.json": "{}"})
    os.symlink("a/2", "runs/latest")


def test_one_row_per_run_and_one_column_per_cause(sweep):
    rows = nshenv.list_runs("runs")
    assert rows[0] == {
        "run": "runs/a/2", "status": "ok", "start": "2026-01-02T03:04:05+00:00", "duration": 90.0,
        "commit": "abcdef01" * 5, "params.lr": 0.1, "params.note": "=1+1",
        "python_packages.numpy.version": "1.26.4", "attempts": 1, "exit_code": 0, "error": None,
    }  # fmt: skip
    assert [(row["run"], row["status"], row["attempts"]) for row in rows[1:]] == [
        ("runs/a/10", "failed", 1),
        ("runs/b", "unfinished", 2),
        ("runs/c", "damaged", 1),
    ]
    assert "truncated" in rows[-1]["error"]


def test_where_and_column_take_paths_and_short_names(sweep):
    def found(*options):
        return [row["run"] for row in json.loads(cli("ls", "runs", "--format", "json", *options).stdout)]

    assert found("--where", "lr=1e-1", "--where", "numpy=1.*") == ["runs/a/2"]
    assert found("--where", "status=failed", "--where", "commit=abcd") == ["runs/a/10"]
    assert found("--where", "linux.hostname=nowhere") == []
    assert found("--where", "status!=ok,damaged") == ["runs/a/10", "runs/b"]
    assert "'crashed' is not a status" in cli("ls", "runs", "--where", "status=crashed", status=2).stderr
    assert [row["linux.hostname"] for row in nshenv.list_runs("runs/a", columns="linux.hostname")] == [
        "runs/a/2",
        "runs/a/10",
    ]
    assert "named 'lrr'" in cli("ls", "runs", "--where", "lrr=1", status=2).stderr
    assert "no such file" in cli("ls", "rnus", status=2).stderr


def test_json_and_csv_load_as_one_row_per_run_and_hold_no_formula(sweep):
    for format, read in (("json", pandas.read_json), ("csv", pandas.read_csv)):
        write(".", {f"runs.{format}": cli("ls", "runs", "--format", format).stdout.encode()})
        assert list(read(f"runs.{format}")["params.lr"][:3]) == pytest.approx([0.1, 0.3, 0.1])
        assert duckdb.sql(f'select count(*), max("params.lr") from "runs.{format}"').fetchall() == [(4, 0.3)]
    notes = [
        row["params.note"] for row in csv.DictReader(io.StringIO(cli("ls", "runs", "--format", "csv").stdout))
    ]
    assert notes == ["'=1+1", "-2", "", ""]


def test_the_table_marks_what_is_unknown_and_says_what_has_no_room(sweep):
    lines = [line.split() for line in cli("ls", "runs").stdout.splitlines()]
    assert lines[0] == "run status start duration commit lr note numpy attempts exit_code error".split()  # noqa: SIM905
    assert lines[3][:9] == [
        "runs/b",
        "unfinished",
        "2026-01-02",
        "03:04",
        "-",
        "abcdef0",
        "0.1",
        "?",
        "2.0.2",
    ]
    assert "No room for the columns" in on_terminal("ls", "runs", columns=80)


@pytest.mark.parametrize(
    "damage", [{"git": 5}, {"python_packages": {"six": "1"}}, {"run": {"exit_code": "x"}}]
)
def test_a_record_of_the_wrong_shape_is_a_marked_row(damage):
    write(".", {"run/environment.json": json.dumps({"schema_version": 2, "captured_at": START, **damage})})
    (row,) = nshenv.list_runs()
    assert row["status"] == "damaged" and next(iter(damage)) in row["error"]


def test_what_an_older_record_never_held_is_no_column():
    old = json.loads((DATA / "formats/record-1.json").read_text())
    write(
        ".",
        {
            "old.json": json.dumps(old).encode("utf-16"),
            "new.json": json.dumps(old | {"schema_version": 2, "params": {"lr": 1}}),
        },
    )
    assert [list(row.values())[:2] + list(row)[5:] for row in nshenv.list_runs()] == [
        ["new.json", "recorded"],
        ["old.json", "recorded"],
    ]


def test_outputs_share_a_column_although_a_run_has_none_or_each_has_names_of_its_own():
    for number in range(60):
        best = {f"out/{number}/epoch={epoch}-loss={number}.ckpt": f"{number:064}" for epoch in (1, 2)}
        outputs = {f"out/{number}/model.pt": f"{number:064}", **best} if number else {}
        record = {"schema_version": 3, "run": {"command": ["train"], "exit_code": 0, "outputs": outputs}}
        nshenv.save(nshenv.EnvironmentConfig.model_validate(record), f"runs/{number}/environment.json")
    columns = [name for name in nshenv.list_runs("runs")[0] if name.startswith("run.outputs.")]
    assert columns == ["run.outputs.(own file 1)", "run.outputs.(own file 2)", "run.outputs.model.pt"]


def test_one_and_true_differ_although_records_share_what_is_equal():
    for name, value in {"a": 1, "b": True, "c": 1.0}.items():
        save(f"runs/{name}", arguments={"--x": value}, params={"x": value})
    assert [repr(row["params.x"]) for row in nshenv.list_runs("runs")] == ["1", "True", "1.0"]


def test_a_flag_sorts_by_its_own_name_and_nearly_one_is_not_one():
    for name, rate in {"a": "0.3", "b": "0.1"}.items():
        run = {"arguments": {"--lr": rate}, "metrics": {"accuracy": 0.99999}}
        nshenv.save(nshenv.EnvironmentConfig(schema_version=3, run=run), f"runs/{name}/environment.json")
    for key, first in (("--lr", "runs/b"), ("---lr", "runs/a")):
        line = cli("ls", "runs", "--sort", key).stdout.splitlines()[1]
        assert line.startswith(first) and "0.99999" in line
    assert "accuracy=0.99999" in cli("show", "runs/a").stdout
