"""Whether a run repeats: exactly, within rounding, or after a few steps."""

import json
import math
import os
import pickle
import struct
import sysconfig
import tracemalloc
import zipfile

import psutil
import pytest

import nshenv
from nshenv._compare.distance import distance_between
from nshenv._storage.contents import UnknownFormatError, digest_of_values
from support import BIN, Venv, cli, commit, run, write

TRAIN = """
    import json, os, subprocess, sys, time, types
    sys.path.append({site!r})
    import torch
    # An optimizer imports the compiler only to stay out of its way, and that is half of each run's time.
    torch._dynamo = sys.modules["torch._dynamo"] = types.SimpleNamespace(
        disable=lambda function, *_, **__: function, graph_break=lambda: None
    )
    from settings import RATE
    if "--unseeded" not in sys.argv:
        torch.manual_seed(0)
    own = torch.Generator().manual_seed(0)
    rows, labels = torch.randn(4096, 64, generator=own), torch.randn(4096, 1, generator=own)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.1, generator=own)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    if os.environ.get("DAEMON"):
        subprocess.run(["setsid", "-f", "sleep", os.environ["DAEMON"]], stdout=-3, stderr=-3)
    # The order of summation follows the processors, whichever BLAS this is.
    order = torch.arange(4096).roll(7 * len(os.sched_getaffinity(0)))
    for step in range(20):
        loss = (model(torch.nn.functional.dropout(rows, 0.5)[order]) - labels[order]).square().mean()
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        time.sleep(600 * (step == 10 and os.environ.get("DAEMON") == "612.5"))
    torch.save({{"model": model.state_dict(), "saved_at_time": time.time()}}, "model.pt")
    json.dump({{"loss": loss.item(), "timestamp": time.time()}}, open("metrics.json", "w"))
"""


@pytest.fixture
def python(repo, tmp_path):
    """An empty virtualenv, so that no rerun installs torch. The script finds it among the tests' packages."""
    script = TRAIN.format(site=sysconfig.get_path("purelib"))
    commit(repo, {"train.py": script, "settings.py": "RATE = 0.1", ".gitignore": "*.pt\n*.json\n__pycache__"})
    return Venv(tmp_path / "venv").python


@pytest.mark.torch
def test_exactly_within_rounding_and_for_a_few_steps(python):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("this needs two processors")
    cli("run", "-o", "../run", "--", python, "train.py", env={"DAEMON": "0"})
    cli("pack", "../run", "-o", "../run.zip")
    os.remove("model.pt")
    assert cli("rerun", "../run.zip", "../same", "--yes").stdout.startswith("The run repeated exactly.")
    assert nshenv.diff("../run", "../same/run").results == "equal"

    on_one_core = ["taskset", "-c", min(os.sched_getaffinity(0)), BIN / "nshenv", "rerun", "../run.zip"]
    rounded = run(*on_one_core, "../rounded", "--yes").stdout
    assert "The run repeated within rounding.\n  The runs part at step 1, in the gradients" in rounded
    assert "The output model.pt differs by" in rounded

    record = nshenv.load("../run")
    record.run.variables["DAEMON"] = "612.5"
    nshenv.save(record, "../run/environment.json", overwrite=True)
    short = cli("rerun", "../run", "../again", "--yes", "--steps", "9").stdout
    assert short.startswith("The run repeated exactly, as far as step 8,")
    left = [item for item in psutil.process_iter(["cmdline"]) if item.info["cmdline"] == ["sleep", "612.5"]]
    assert left == [] and not os.path.exists("../again/code/metrics.json")


@pytest.mark.torch
def test_unseeded_dropout_does_not_repeat(python):
    cli("run", "-o", "../run", "--", python, "train.py", "--unseeded")
    loss = nshenv.load("../run").run.metrics["loss"]
    shown = cli("rerun", "../run", "../again", "--yes", status=1).stdout
    assert (
        shown.startswith("The run did not repeat.") and "The runs part at step 1, in the gradients" in shown
    )
    assert f"The metric loss was {loss} and is " in shown and "Suspects: torch was never seeded" in shown


@pytest.mark.torch
def test_bisect_stops_each_trial_where_the_runs_part(python, repo, monkeypatch):
    monkeypatch.setattr("nshenv._bisect.bisection._LEAST_TRIALS", 0)
    cli("run", "-o", "../good", "--", python, "train.py")
    culprit = commit(repo, {"settings.py": "RATE = 0.05"})
    commit(repo, {"README.md": ""})
    cli("run", "-o", "../bad", "--", python, "train.py")
    result = nshenv.bisect("../good", "../bad", folder="../trials")
    assert result.is_confirmed and f"The first bad commit is {culprit[:7]}" in str(result)
    assert "Each trial was stopped after step 2" in str(result)


@pytest.mark.slow
def test_a_tolerance_bounds_numbers_with_no_marks(repo, tmp_path):
    script = """
        import os
        open("loss.txt", "w").write("loss 1.003 time 9" if "again" in os.getcwd() else "loss 1.0 time 1")
    """
    commit(repo, {"train.py": script})
    cli("run", "-o", "../run", "--", Venv(tmp_path / "venv").python, "train.py")
    assert nshenv.rerun("../run", "../again").differences[0] == "The output loss.txt differs by 0.003 in loss"
    assert str(nshenv.rerun("../run", "../again2", tolerance=0.01)).startswith(
        "The run repeated within rounding."
    )
    assert "has no marks" in cli("rerun", "../run", "../again3", "--steps", "1", status=2).stderr


@pytest.mark.torch
@pytest.mark.parametrize("sort", ["safetensors", "bfloat16", "npy", "npz", "torch"])
def test_tensors_are_compared_in_bounded_memory(sort):
    import numpy
    import safetensors.torch
    import torch

    def save(name, last):
        tensor = torch.ones(4_000_000, dtype=torch.bfloat16 if sort == "bfloat16" else torch.float32)
        tensor[-1] = last
        with open(name, "wb") as file:
            if sort in ("safetensors", "bfloat16"):
                file.write(safetensors.torch.save({"layer": tensor, "count": torch.tensor([1])}))
            elif sort == "torch":
                torch.save({"layer": tensor, "epoch": 1, "output_dir": name}, file)
            else:
                (numpy.save if sort == "npy" else numpy.savez)(file, tensor.numpy())
        return name

    first, second, broken = save("a", 1), save("b", 0.75), save("c", math.nan)
    tracemalloc.start()
    assert distance_between(first, second).size == 0.25
    assert tracemalloc.get_traced_memory()[1] < 12 << 20
    tracemalloc.stop()
    assert (distance_between(first, broken).size, distance_between(broken, broken).size) == (math.inf, 0)


def test_a_pickles_code_is_not_run_and_damage_is_an_error():
    class Harmful:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    with zipfile.ZipFile("a.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps({"x": Harmful()}, 2))
    assert distance_between("a.pt", "a.pt").size == 0 and not os.path.exists("ran")
    write(".", {"cut.safetensors": struct.pack("<Q", 500) + b'{"a": {', "image.png": b"\x89PNG\0"})
    for name in ("cut.safetensors", "image.png"):
        with pytest.raises(UnknownFormatError):
            distance_between(name, name)


def test_tables_are_equal_without_their_times_and_spelling():
    one = {"loss": 1.0, "rows": [1, 2], "train_runtime": 3, "when": "2020-01-01T10:00:00"}
    other = {"when": "2021-01-01 11:00:00", "train_runtime": 4, "rows": [1, 2], "loss": 1}
    files = {
        "a.json": json.dumps(one),
        "b.json": json.dumps(other, indent=2),
        "c.json": json.dumps(one | {"loss": 2}),
    }
    write(
        ".",
        files
        | {"a.csv": "loss,time\n1,5\n", "b.csv": b"time,loss\r\n6,1.0\r\n", "c.csv": "loss,time\n2,5\n"},
    )
    for suffix in (".json", ".csv"):
        first, second, third = (digest_of_values(name + suffix) for name in "abc")
        assert first == second != third
    write(".", {"a.csv": "Scores\nstep,loss\n1,2,3\n", "b.csv": "Scores\nstep,loss\n1,2,4\n"})
    assert digest_of_values("a.csv") != digest_of_values("b.csv")
