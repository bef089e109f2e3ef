"""Are nshenv's verdicts true? `python tests/benchmarks/verdicts.py` prints the table.

A small deterministic model is trained under `nshenv run`, once as it is and once after each single change, each in
a fresh copy of the project and of its virtualenv. The verdict of a plain `diff` is then held against the weights, and
so is that of `diff --ignore results`, which must find the cause. The changes, and which of them are meant to be
harmless, are model-labelled.
"""

import json
import os
import shutil
import sqlite3
import sys
import sysconfig
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy
import pyarrow.parquet
import safetensors.numpy

sys.path.insert(0, str(Path(__file__).parents[1]))
import nshenv
from support import BIN, Venv, commit, git, run, write

TRAIN = """
    import argparse, ctypes, json, os, pathlib, sqlite3, subprocess
    import augment, datasets, dotenv, h5py, lab_tools, numpy, pyarrow.parquet, safetensors.numpy, torch
    import features, local_settings
    from model import build

    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", default="data/train.npy")
    parser.add_argument("--table", default="data/table.h5")
    parser.add_argument("--out", default="out")
    parser.add_argument("--double", action="store_true")
    args = parser.parse_args()
    config = {}
    for name in ("config.json", "local.json"):
        config |= json.loads(pathlib.Path(name).read_text())

    torch.manual_seed(args.seed)
    torch.backends.mkldnn.enabled = config["mkldnn"]
    torch.set_default_dtype(torch.float64 if args.double else torch.float32)
    cache = pathlib.Path("../hub/models--lab--base")
    pretrained = json.loads((cache / "snapshots" / (cache / "refs/main").read_text() / "config.json").read_text())
    with h5py.File(args.table) as table, h5py.File("data/bias.h5") as bias:
        from_table = float(table["x"][0] * bias["x"][0])
    dotenv.load_dotenv(".env")
    cached = datasets.load_dataset("parquet", data_files="data/cached.parquet")["train"].map(features.scaled)
    factors = [
        cached[0]["x"], pyarrow.parquet.read_table("data/rows.parquet")["x"][0].as_py(), float(os.environ["GAIN"]),
        float(safetensors.numpy.load_file("data/start.safetensors")["x"][0]),
        float(pathlib.Path("../.cache/features.txt").read_text()),
        config["scale"], pretrained["scale"], augment.SCALE, lab_tools.SCALE, local_settings.SCALE, from_table,
        float(os.environ.get("NOISE", 1)), 1 + hash("vocabulary") % 100 / 1000, 1 + __debug__ / 10,
        ctypes.CDLL("libkernel.so").scale() / 10,
        sqlite3.connect("data/labels.db").execute("select sum(x) from labels").fetchone()[0],
        1 + sum(int(path.read_text()) for path in pathlib.Path("data/shards").iterdir()) / 1000,
        float(subprocess.check_output(["cat", "../by_another_program.txt"])),
    ]
    x = torch.as_tensor(numpy.load(args.data) * numpy.prod(factors), dtype=torch.get_default_dtype())
    net = build()
    optimizer = torch.optim.SGD(net.parameters(), lr=args.lr)
    for _ in range(args.steps):
        optimizer.zero_grad()
        (net(x) - 1).square().mean().backward()
        optimizer.step()
    os.makedirs(args.out, exist_ok=True)
    torch.cat([weights.detach().flatten() for weights in net.parameters()]).numpy().tofile(f"{args.out}/weights")
"""
MODEL = """
    from torch import nn
    def build():
        return nn.Sequential(nn.Conv2d(8, 16, 3), nn.Tanh(), nn.Conv2d(16, 1, 3))
"""
FEATURES = "def scaled(row): return {{'x': row['x'] * {}}}"
REVISIONS = ("a" * 40, "b" * 40)


class Trial:
    """One copy of the project, and the command that is to be run in it."""

    def __init__(self, folder):
        self.folder, self.project = folder, folder / "project"
        self.python_options, self.arguments, self.wrapper, self.out = [], [], [], "out"
        self.env = {
            "PYTHONHASHSEED": 0,
            "OMP_NUM_THREADS": 1,
            "PYTHONPATH": "../tools",
            "LD_LIBRARY_PATH": "../lib",
            "HF_HOME": folder / "hf",
            "HF_HUB_OFFLINE": 1,
        }
        self.venv = Venv(folder / "venv")
        (self.venv.site / "torch.pth").write_text(sysconfig.get_path("purelib"))
        self.package("augment", "1.0", 1)
        self.package("plotting", "1.0", 1)
        files = {"train.py": TRAIN, "model.py": MODEL, "plot.py": "", "README.md": "Hello"}
        files |= {"features.py": FEATURES.format(1), ".env": "GAIN=1"}
        files |= {
            "config.json": '{"scale": 1, "mkldnn": true}',
            ".gitignore": ".env\ndata\nlocal*\nout\n__pycache__\n",
        }
        # The same commit in every copy.
        os.environ.update(dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2020-01-01T00:00:00Z"))
        commit(self.project, files | {"local.json": "{}", "local_settings.py": "SCALE = 1"})
        self.edit({f"data/shards/{number}.txt": "1" for number in range(100)})
        self.edit({"../tools/lab_tools.py": "SCALE = 1", "../by_another_program.txt": "1"})
        for scale, revision in enumerate(REVISIONS, 1):
            self.edit(
                {f"../hub/models--lab--base/snapshots/{revision}/config.json": json.dumps({"scale": scale})}
            )
        self.revision(0)
        self.array("train", 0)
        self.array("other", 1)
        self.table("table", 1)
        self.table("other", 2)
        self.table("bias", 1)
        self.sql("create table labels as select 1 as x")
        self.library("lib", 10)
        self.parquet("rows", 1)
        self.parquet("cached", 1)
        self.tensor(1)
        self.edit({"../.cache/features.txt": "1"})

    def edit(self, files):
        write(self.project, files)

    def commit(self, files):
        commit(self.project, files)

    def package(self, name, version, scale):
        run(BIN / "uv", "pip", "uninstall", "--python", self.venv.python, name)
        self.venv.add(name, version, {f"{name}.py": f"SCALE = {scale}"})

    def revision(self, index):
        self.edit({"../hub/models--lab--base/refs/main": REVISIONS[index]})

    def array(self, name, seed):
        numpy.save(
            self.project / f"data/{name}.npy", numpy.random.default_rng(seed).normal(size=(32, 8, 40, 40))
        )

    def table(self, name, value):
        with h5py.File(self.project / f"data/{name}.h5", "w") as file:
            file.create_dataset("x", data=[value], track_times=False)

    def parquet(self, name, value):
        pyarrow.parquet.write_table(pyarrow.table({"x": [value]}), self.project / f"data/{name}.parquet")

    def tensor(self, value):
        safetensors.numpy.save_file({"x": numpy.array([value])}, self.project / "data/start.safetensors")

    def warm_the_cache(self):
        self.train()
        shutil.rmtree(self.folder / "run")

    def sql(self, statement):
        with closing(sqlite3.connect(self.project / "data/labels.db")) as database, database:
            database.execute(statement)

    def library(self, folder, scale):
        source = write(self.folder / folder, {"kernel.c": f"int scale(void) {{ return {scale}; }}"})
        run("gcc", "-shared", "-fPIC", "-o", "libkernel.so", "kernel.c", cwd=source)

    def give(self, *arguments):
        self.arguments += arguments

    def set(self, **variables):
        self.env |= variables

    def train(self):
        """Run the training, and return its record and its weights."""
        command = [
            self.venv.python,
            *self.python_options,
            "train.py",
            "--out",
            self.out,
            "--table=data/table.h5",
            *self.arguments,
        ]
        run(
            BIN / "nshenv",
            "run",
            "-o",
            "../run",
            "--",
            *self.wrapper,
            *command,
            cwd=self.project,
            env=self.env,
        )
        return nshenv.load(self.folder / "run/environment.json"), (
            self.project / self.out / "weights"
        ).read_bytes()


def _edit_installed_file(trial):
    file = trial.venv.site / "augment.py"
    times = file.stat()
    file.write_text("SCALE = 2")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))


def _other_library_folder(trial):
    trial.library("lib2", 11)
    trial.set(LD_LIBRARY_PATH="../lib2")


def _warm_cache_of_other_data(trial):
    trial.parquet("cached", 2)
    trial.warm_the_cache()


def _stale_cache(trial):
    trial.edit({"features.py": FEATURES.format(2.0)})
    trial.warm_the_cache()
    trial.edit({"features.py": FEATURES.format(1)})


REAL = {
    "Arguments": {
        "learning rate": lambda t: t.give("--lr", "0.3"),
        "steps": lambda t: t.give("--steps=4"),
        "seed": lambda t: t.give("--seed", "1"),
        "a switch for float64": lambda t: t.give("--double"),
        "another data file": lambda t: t.give("--data", "data/other.npy"),
        "another HDF5 file": lambda t: t.give("--table", "data/other.h5"),
        "python -O": lambda t: t.python_options.append("-O"),
    },
    "Data and configs": {
        "data rewritten at the same size": lambda t: t.array("train", 5),
        "one of 100 shards edited": lambda t: t.edit({"data/shards/7.txt": "2"}),
        "a shard added": lambda t: t.edit({"data/shards/new.txt": "1"}),
        "a shard removed": lambda t: (t.project / "data/shards/7.txt").unlink(),
        "an SQLite row": lambda t: t.sql("insert into labels values (1)"),
        "an HDF5 file that an argument names": lambda t: t.table("table", 3),
        "an ignored config": lambda t: t.edit({"local.json": '{"scale": 2}'}),
        "a committed config": lambda t: t.commit({"config.json": '{"scale": 2, "mkldnn": true}'}),
        "the pretrained model's revision": lambda t: t.revision(1),
    },
    "Native reads": {
        "a file that another program reads": lambda t: t.edit({"../by_another_program.txt": "2"}),
        "an HDF5 file that no argument names, open for a moment": lambda t: t.table("bias", 3),
        "a Parquet file": lambda t: t.parquet("rows", 2),
        "a safetensors file": lambda t: t.tensor(2),
    },
    "Caches": {
        "data behind a cold cache": lambda t: t.parquet("cached", 2),
        "data behind a warm cache": _warm_cache_of_other_data,
        "a stale cache": _stale_cache,
        "a file under .cache": lambda t: t.edit({"../.cache/features.txt": "2"}),
    },
    "Code": {
        "a commit to the model": lambda t: t.commit({"model.py": MODEL.replace("Tanh", "ReLU")}),
        "an uncommitted edit": lambda t: t.edit({"train.py": TRAIN.replace("- 1)", "- 2)")}),
        "an ignored module": lambda t: t.edit({"local_settings.py": "SCALE = 2"}),
        "a module on PYTHONPATH": lambda t: t.edit({"../tools/lab_tools.py": "SCALE = 2"}),
        "a file that shadows a package": lambda t: t.edit({"../tools/augment.py": "SCALE = 2"}),
        "a shared library rebuilt": lambda t: t.library("lib", 11),
        "another LD_LIBRARY_PATH": _other_library_folder,
    },
    "Packages": {
        "an upgrade": lambda t: t.package("augment", "2.0", 2),
        "another build of the same version": lambda t: t.package("augment", "1.0", 2),
        "a file edited in site-packages, its time kept": _edit_installed_file,
    },
    "Variables": {
        "one that the script reads": lambda t: t.set(NOISE=2),
        "the same, set by a wrapper": lambda t: t.wrapper.extend(["env", "NOISE=2"]),
        "one in a .env": lambda t: t.edit({".env": "GAIN=2"}),
        "PYTHONHASHSEED": lambda t: t.set(PYTHONHASHSEED=1),
    },
    "Rounding": {
        "ATen's instruction set": lambda t: t.set(ATEN_CPU_CAPABILITY="default"),
        "oneDNN's instruction set": lambda t: t.set(ONEDNN_MAX_CPU_ISA="SSE41"),
        "threads": lambda t: t.set(OMP_NUM_THREADS=2),
        "oneDNN turned off": lambda t: t.edit({"local.json": '{"mkldnn": false}'}),
    },
}
HARMLESS = {
    "Harmless": {
        "nothing but the folder": lambda t: None,
        "a README commit": lambda t: t.commit({"README.md": "Goodbye"}),
        "a commit to a script that is not run": lambda t: t.commit({"plot.py": "print(1)"}),
        "an uncommitted edit to it": lambda t: t.edit({"plot.py": "print(1)"}),
        "a new untracked config": lambda t: t.edit({"draft.yaml": "a: 1"}),
        "another branch": lambda t: git(t.project, "checkout", "-b", "try"),
        "installing a test runner": lambda t: t.package("runner", "1.0", 1),
        "upgrading a package that is not imported": lambda t: t.package("plotting", "2.0", 1),
        "installing the same wheel again": lambda t: t.package("augment", "1.0", 1),
        "touching the data": lambda t: (t.project / "data/train.npy").touch(),
        "editing data that is not read": lambda t: t.array("other", 9),
        "another output folder": lambda t: setattr(t, "out", "elsewhere"),
        "an unrelated variable": lambda t: t.set(EDITOR="ed"),
        "a warm cache": Trial.warm_the_cache,
        "python -u": lambda t: t.python_options.append("-u"),
        "a wrapper": lambda t: t.wrapper.extend(["nice", "-n", "1"]),
    }
}
CHANGES = {
    name: change for table in (REAL, HARMLESS) for group in table.values() for name, change in group.items()
}


class Outcome(NamedTuple):
    moved: bool
    verdict: str
    causes: list[str]


def train(scratch, name):
    trial = Trial(Path(tempfile.mkdtemp(dir=scratch)))
    CHANGES[name](trial)
    result = trial.train()
    shutil.rmtree(trial.folder)
    return result


def outcome(scratch, baseline, name):
    """Return whether a change moved the weights, a plain diff's verdict, and the causes that it finds."""
    record, weights = train(scratch, name)
    causes = nshenv.diff(baseline[0], record, ignore="results")
    paths = [change.path for change in causes.significant] or ["cannot tell"] * bool(causes)
    return Outcome(weights != baseline[1], nshenv.diff(baseline[0], record).verdict, paths)


def main(scratch):
    for role in ("AUTHOR", "COMMITTER"):
        os.environ.update({f"GIT_{role}_NAME": "Benchmark", f"GIT_{role}_EMAIL": "benchmark@example.invalid"})
    baseline, rows = train(scratch, "nothing but the folder"), []
    for group, changes in (REAL | HARMLESS).items():
        results = []
        for name in changes:
            results.append(outcome(scratch, baseline, name))
            print(f"{name}: {results[-1]}", flush=True)
        counts = [
            sum(result.moved for result in results),
            sum(result.verdict != ("different" if result.moved else "same") for result in results),
            sum(result.moved and not result.causes for result in results),
            sum(bool(result.causes) and not result.moved for result in results),
        ]
        rows.append(f"| {group} | {len(changes)} | {' | '.join(map(str, counts))} |")
    print(
        "| Sort | Changes | Moved the weights | Wrong verdicts | Causes missed | False causes |",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
