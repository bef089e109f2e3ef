"""A run's metrics, and `ls` as a ranking."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import nshenv
from nshenv._storage.values import is_incidental, metrics_in
from support import DATA, cli, write
from watching import watched


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", b'{"val": {"loss": [3, 2]}, "ok": true, "name": "x"}', {"val.loss": 2}),
        ("a.json", b'{"loss": 1, "acc": 0.5}\n{"loss": NaN}\n{"loss": 0', {"loss": "nan", "acc": 0.5}),
        ("a.json", '{"loss": 1}'.encode("utf-16"), {"loss": 1}),
        ("score.json", b"0.25", {"score": 0.25}),
        ("a.csv", b"\xef\xbb\xbfloss, acc\r\n2,0.5\r\n1.5,\r\n\r\n", {"loss": 1.5, "acc": 0.5}),
        ("a.csv", b"loss;acc\n2;1\n", {"loss": 2, "acc": 1}),
        ("a.csv", b"1,2\n3,4\n", {}),
        ("a.csv", b"# First try\n\nloss,acc\n2,1\n", {"loss": 2, "acc": 1}),
        ("a.csv", b"step,loss\n" + b"1,9.0\n" * 500_000 + b"2,0.5\n", {"step": 2, "loss": 0.5}),
        ("a.json", json.dumps({f"word{number}": number for number in range(500)}).encode(), {}),
        ("a.json", b"[" * 100_000, {}),
    ],
    ids=range(11),
)
def test_the_last_value_of_each_number(name, content, expected):
    Path(name).write_bytes(content)
    assert metrics_in(name) == expected


def test_times_and_places_are_told_from_results():
    times = [
        "timestamp",
        "train_runtime",
        "eval_samples_per_second",
        "elapsed_s",
        "time/step",
        "wallTime",
        "output_dir",
        "data_loading_time",
        "resnet.time",
        "training_time_seconds",
        "time_this_iter_s",
        "time_per_step",
        "time/fps",
    ]
    results = [
        "loss",
        "timesteps",
        "time_series_mae",
        "update",
        "ms_ssim",
        "beta",
        "date_accuracy",
        "path_length",
        "mean_survival_time",
        "time_to_event",
        "val/mean_time_to_collision",
        "test/wind_speed",
    ]
    assert list(filter(is_incidental, times + results)) == times


@pytest.mark.slow
def test_declared_and_written_metrics(repo):
    script = """
        import json, numpy, nshenv
        for step in range(500):
            nshenv.declare(metrics={"step": step, "val": {"loss": numpy.float32(0.5)}, "name": "x"})
        for name, value in {"val": 1, "test": 2, "config": 3}.items():
            json.dump({"acc": value, name: 7, "step": 0}, open(f"{name}.json", "w"))
    """
    assert watched(script=script)[0].run.metrics == {
        "step": 499, "val.loss": 0.5, "val/acc": 1, "val": 7, "test/acc": 2, "test": 7
    }  # fmt: skip


TRAINER = """
    import sys, torch, transformers
    class Net(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}
    rows = [{"x": torch.ones(1), "labels": torch.ones(1)}] * 2
    given = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()[0]
    transformers.set_seed(given.seed)
    trainer = transformers.Trainer(Net(1, 1), given, train_dataset=rows, eval_dataset=rows)
    trainer.train(), trainer.evaluate()
"""
LIGHTNING = """
    import sys, torch, lightning
    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))
        def training_step(self, batch):
            return (self.weight - 1).square()
        def validation_step(self, batch):
            self.log("eval_loss", (self.weight - 1).square().sum(), batch_size=1)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), float(sys.argv[2]))
    logger = lightning.pytorch.loggers.CSVLogger(sys.argv[4])
    lightning.Trainer(max_epochs=2, logger=logger, enable_progress_bar=False).fit(Net(), [1], [1])
"""


@pytest.mark.torch
@pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=["Trainer", "Lightning"])
def test_a_sweep_is_ranked_with_no_edit_and_fits_a_hundred_columns(repo, script):
    write(repo, {"train.py": script})
    more = ["--max_steps", "2", "--report_to", "none", "--save_strategy", "no"] * (script is TRAINER)
    for name, rate in (("a", "0.001"), ("b", "0.1")):
        arguments = ["--learning_rate", rate, "--output_dir", f"out/{name}", *more]
        watched(sys.executable, "train.py", *arguments, folder=f"out/{name}")
    header, *lines = cli("ls", "out", "--sort", "eval_loss", env={"COLUMNS": 100}).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["out/b", "out/a"]
    assert {"eval_loss", "--learning_rate"} <= set(header.split()) and max(map(len, [header, *lines])) <= 100
    assert not any(name in header for name in ("runtime", ".ckpt", ".csv"))


def test_trackers_runs_are_ranked_and_filtered():
    for tool in ("wandb-0.19", "wandb-offline", "mlruns", "sacred"):
        shutil.copytree(DATA / "tools" / tool, f"out/{tool}")
    write(
        "out/wandb-0.19/files",
        {"wandb-summary.json": '{"loss": 0.75, "_step": 3, "h": {"_type": "x", "n": 1}}'},
    )
    write("out/sacred/1", {"metrics.json": '{"loss": {"steps": [0, 1], "values": [3.0, 2.0]}}'})
    rows = nshenv.list_runs("out", sort="-loss")
    assert [(row["run"].split("/")[1], row["loss"]) for row in rows] == [
        ("sacred", 2.0), ("mlruns", 1.0), ("wandb-0.19", 0.75), ("wandb-offline", 0.25)
    ]  # fmt: skip
    assert rows[-1]["params.lr"] == 0.01 and "run.metrics.h.n" not in rows[0]
    assert [row["run"] for row in nshenv.list_runs("out", where={"loss>=": 2})] == [
        "out/sacred/1",
    ]
    assert len(cli("ls", "out", "--where", "loss<0.8", "--where", "loss>0.3").stdout.splitlines()) == 2
    assert "the metrics are" in cli("ls", "out", "--sort", "los", status=2).stderr


def test_a_table_has_one_column_for_each_cause():
    for number, (rate, seed, data) in enumerate([("1e-3", 1, "a"), ("1e-2", 2, "b"), ("1e-3", 2, "a")]):
        run = {"command": ["x"], "exit_code": 0, "torch_seed": seed, "metrics": {"loss": 1 / (number + 1)}}
        run["arguments"] = {"--lr": rate, "--seed": str(seed), "--data": f"{data}.csv"}
        run["outputs"] = {"model.pt": str(number) * 64}
        record = {"schema_version": 3, "captured_at": "2020-01-01T00:00:00Z", "run": run, "seed": seed}
        record |= {"params": {"learning_rate": float(rate)}, "inputs": {f"{data}.csv": {"sha256": data * 64}}}
        write(f"out/{number}", {"environment.json": json.dumps(record)})
    header = cli("ls", "out").stdout.splitlines()[0].split()
    assert header == ["run", "status", "start", "duration", "commit", "--data", "--lr", "--seed", "loss"]


def test_many_runs_with_an_input_each_share_one_column():
    for number in range(60):
        inputs = {f"{number}.bin": {"sha256": f"{number:064}"}, "rows.csv": {"sha256": str(number % 2) * 64}}
        record = {"schema_version": 3, "inputs": inputs, "run": {"command": ["x"], "exit_code": 0}}
        write(f"out/{number}", {"environment.json": json.dumps(record)})
    rows = nshenv.list_runs("out")
    own = "inputs.(own file 1).sha256"
    assert [name for name in rows[0] if name.startswith("inputs.")] == [own, "inputs.rows.csv.sha256"]
    assert {row["run"]: int(row[own]) for row in rows} == {f"out/{number}": number for number in range(60)}
