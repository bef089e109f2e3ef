"""The parts of the benchmark that time nshenv's commands beside what people would use otherwise."""

import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import time
from base64 import b64decode, b64encode
from datetime import datetime, timedelta
from pathlib import Path

from attempts import LOOP
from timing import NSHENV, Median, command, medians, peak_mib, repository, row

import nshenv
from nshenv._model.document import to_json
from nshenv._storage.pointers import leave_pointer

PARQUET_TRAINING = """
import pandas, torch
torch.manual_seed(0)
torch.set_num_threads(1)
rows = torch.tensor(pandas.read_parquet("data/train.parquet").to_numpy(), dtype=torch.float32)
net = torch.nn.Sequential(torch.nn.Linear(63, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
optimizer = torch.optim.Adam(net.parameters())
for batch in rows.split(32):
    optimizer.zero_grad()
    (net(batch[:, 1:]) - batch[:, :1]).square().mean().backward()
    optimizer.step()
torch.save(net.state_dict(), "model.pt")
"""


def start(scratch):
    """The script prints the time. Earlier runs stay in `runs/`, which git does not ignore."""
    Path("project").mkdir()
    Path("project/clock.py").write_text("import time; print(time.time())")
    os.chdir(repository(scratch / "project", 200))

    def until_first_line(*prefix):
        began = time.time()
        return float(subprocess.check_output([*prefix, sys.executable, "clock.py"])) - began

    for checkout in ("clean", "edited"):
        pairs = [(until_first_line(NSHENV, "run", "--"), until_first_line()) for _ in range(30)]
        ours, bare = map(Median, zip(*pairs, strict=True))
        row(f"From nshenv run to the first line, {checkout}", ours, "bare", bare)
        shutil.rmtree("runs")
        Path("package0/module0.py").write_text("edited")


def parquet(scratch):
    """roar's `roar` must be on PATH."""
    import numpy
    import pandas

    Path("project/data").mkdir(parents=True)
    Path("project/train.py").write_text(PARQUET_TRAINING)
    Path("project/.gitignore").write_text("data\nruns\nmodel.pt\n.roar\n__pycache__\n")
    table = pandas.DataFrame(numpy.random.default_rng(0).normal(size=(20_000, 64)))
    table.rename(columns=str).to_parquet("project/data/train.parquet")
    os.chdir(repository(scratch / "project", 200))
    os.environ.update(DO_NOT_TRACK="1", ROAR_NO_TELEMETRY="1", XDG_CACHE_HOME=str(scratch / "cache"))
    command("roar", "init", "-n")()
    command("roar", "tracer", "use", "preload")()
    training = (sys.executable, "train.py")
    ours, roar, bare = medians(
        7, command(NSHENV, "run", "--", *training), command("roar", "run", *training), command(*training)
    )
    row("A watched Parquet training", ours, "roar with its preload tracer", roar)
    row("The same", ours, "bare", bare)


def capture(scratch):
    from nshtrainer.util._environment_info import EnvironmentConfig as Theirs

    import nshtrainer  # isort: skip
    import torch  # isort: skip

    class Model(torch.nn.Module):
        pass

    os.chdir(repository(scratch / "project", 200))
    config, model = nshtrainer.TrainerConfig(id="benchmark").with_project_root(scratch), Model()
    # The model and this script lie in nshenv's repository, so the project is named outright.
    options = {"root_config": config, "model": model, "git_root": "."}
    record = nshenv.EnvironmentConfig.from_current_environment(**options, strict=True)
    print(
        f"Python {sys.version.split()[0]}, torch {torch.__version__}, {len(record.python_packages)} packages"
    )
    ours, theirs = medians(
        30,
        lambda: nshenv.EnvironmentConfig.from_current_environment(**options).model_dump_json(),
        lambda: Theirs.from_current_environment(config, model).model_dump_json(),
    )
    row("Capture and JSON dump", ours, "nshtrainer", theirs)
    ours, collect_env, freeze = medians(
        9,
        command(NSHENV, "capture"),
        command(sys.executable, "-m", "torch.utils.collect_env"),
        command(sys.executable, "-m", "pip", "freeze"),
    )
    row("nshenv capture", ours, "torch.utils.collect_env", collect_env)
    row("nshenv capture", ours, "pip freeze", freeze)
    print(f"nshenv capture, peak memory: {peak_mib(NSHENV, 'capture'):.0f} MiB")
    nshenv.save(record, scratch / "record.json")
    sizes = (
        (scratch / "record.json").stat().st_size,
        len(Theirs.from_current_environment(config, model).model_dump_json()),
    )
    print(
        f"Saved record: {sizes[0] / 1000:.0f} kB; nshtrainer's, without white space: {sizes[1] / 1000:.0f} kB"
    )


def sweep(scratch, start, count):
    """Add runs to a sweep of real watched records. Each reads the output of the one before it, in chains of ten."""
    project = scratch / "project"
    if not start:
        os.chdir(repository(project, 200))
        Path(".gitignore").write_text("*.bin\nruns")
        Path("train.py").write_text(LOOP + "torch.save(net.state_dict(), 'model.bin'); open('.gitignore')")
        command(NSHENV, "run", "-o", scratch / "first", "--", sys.executable, "train.py", "--lr", "1")()
    record = json.loads((scratch / "first/environment.json").read_text())
    (entry,) = record["inputs"].values()
    package = next(iter(record["python_packages"].values()))
    for number in range(start, count):
        Path(f"{number}.bin").write_text(str(number))
        digests = [hashlib.sha256(b"%d" % item).hexdigest() for item in (number - 1, number)]
        record["inputs"] = {f"{number - 1}.bin": entry | {"sha256": digests[0]}} if number % 10 else {}
        moment = (datetime(2020, 1, 1) + timedelta(minutes=number)).isoformat() + "Z"
        record["run"] |= {"started_at": moment, "ended_at": moment, "outputs": {f"{number}.bin": digests[1]}}
        record["run"] |= {"metrics": {"loss": 1 / (number + 1)}, "written_paths": [f"{number}.bin"]}
        record["run"]["arguments"] |= {"--lr": str(number / 1e5), "--seed": str(number % 5)}
        for mark in record["run"]["steps"][0]["marks"].values():
            mark["gradients"] = b64encode(
                random.Random(number).randbytes(len(b64decode(mark["gradients"])))
            ).decode()
        package["version"] = f"1.{number % 20}"
        file = project / f"runs/sweep{number // 100}/{number}/environment.json"
        file.parent.mkdir(parents=True)
        file.write_text(to_json(record))
        leave_pointer(file, project)


def runs(scratch):
    for start, count in ((0, 1000), (1000, 10_000)):
        sweep(scratch, start, count)
        files = list(Path("runs").glob("*/*/*.json"))

        def read_all(files=files):
            for file in files:
                with open(file) as stream:
                    json.load(stream)

        commands = {"ls": ["ls", "runs"], "diff": ["diff", "runs"], "why": ["why", f"{count - 1}.bin"]}
        works = [
            command(NSHENV, *arguments, status=int(name == "diff")) for name, arguments in commands.items()
        ]
        *ours, theirs = medians(7 if count == 1000 else 1, *works, read_all)
        for (name, arguments), taken in zip(commands.items(), ours, strict=True):
            work = f"nshenv {name} of {count:,} watched runs, in {peak_mib(NSHENV, *arguments):.0f} MiB"
            row(work, taken, "json.load", theirs)
