"""Hydra's output folders, and the jobs of a Hydra that has no modes."""

import sys
import types
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import nshenv
from support import capture, changed, cli, write

CONFIG = "lr: {}\nmodel:\n  width: 8\n  out: ${{.width}}\nname: w${{model.out}}\napi_key: hunter2hunter2\n"


def job(folder, lr):
    settings = "hydra:\n  runtime:\n    version: 1.3.2\n    cwd: /home/user/project\n"
    write(Path(folder, ".hydra"), {"config.yaml": CONFIG.format(lr), "hydra.yaml": settings})


def test_folders_with_only_a_config_are_compared_by_that():
    job("outputs/a", "0.1")
    job("outputs/b", "1.0e-05")
    assert changed(nshenv.diff("outputs/a", "outputs/b")) == {"params.lr": [0.1, 1e-5]}
    assert [(row["run"], row["params.lr"]) for row in nshenv.list_runs("outputs")] == [
        ("outputs/a", 0.1),
        ("outputs/b", 1e-5),
    ]
    record = nshenv.load("outputs/a")
    assert record.params == {"api_key": "***", "lr": 0.1, "model.out": 8, "model.width": 8, "name": "w8"}
    assert record.python_packages["hydra-core"].version == "1.3.2"
    assert record == nshenv.load("outputs/a/.hydra") == nshenv.load("outputs/a/.hydra/hydra.yaml")
    cli("diff", "outputs/a", "outputs/a/.hydra")


@pytest.mark.parametrize("place", ["environment.json", "record.json", "logs/version_0/environment.json"])
def test_a_record_in_a_jobs_folder_stands_for_it(place):
    job("out", "0.1")
    nshenv.save(nshenv.EnvironmentConfig(schema_version=3, seed=7), Path("out", place))
    assert nshenv.load("out").seed == 7
    assert len(nshenv.list_runs(".")) == 1


@pytest.mark.parametrize(
    ("number", "given", "recorded"), [("???", ["lr=1"], ["lr=1"]), (1, ["-m", "lr=1,2"], ["lr=2"])]
)
def test_a_job_of_hydra_1_1_keeps_its_arguments(monkeypatch, number, given, recorded):
    """Hydra 1.1 cannot be imported by Python 3.11, so this has the part of its config that a capture reads."""
    settings = {
        "runtime": {"version": "1.1.2", "cwd": "/home/user/project"},
        "job": {"num": number, "config_name": "config"},
        "overrides": {"hydra": [], "task": recorded},
        "launcher": {"_target_": "hydra._internal.core_plugins.basic_launcher.BasicLauncher"},
    }
    config = OmegaConf.create(settings, flags={"struct": True})
    holder = types.SimpleNamespace(initialized=lambda: True, get=lambda: config)
    monkeypatch.setitem(sys.modules, "hydra.core.hydra_config", types.SimpleNamespace(HydraConfig=holder))
    monkeypatch.setattr(sys, "argv", ["app.py", *given])
    utils = {"__name__": "hydra.core.utils"}
    exec("def run_job(task): return task()", utils)
    argv = utils["run_job"](lambda: capture(skip=["git", "python_packages", "hardware"]).argv)
    assert argv[-len(recorded) :] == recorded and "lr=1,2" not in argv
