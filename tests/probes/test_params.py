import argparse
import dataclasses
import enum
import json
import math
from pathlib import Path

import numpy
import pydantic
import pytest
from omegaconf import OmegaConf

import nshenv
from nshenv import EnvironmentConfig
from support import capture, changed, problems


def recorded(params, **options):
    return capture(params=params, skip=["git", "python_packages", "hardware"], **options)


class Optimizer(pydantic.BaseModel):
    lr: float = 0.1
    betas: tuple[float, float] = (0.9, 0.99)


class Root(pydantic.BaseModel):
    optimizer: Optimizer = Optimizer()
    name: str = "a"
    environment: EnvironmentConfig = EnvironmentConfig(seed=1)


@dataclasses.dataclass
class Plain:
    optimizer: Optimizer
    name: str


NESTED = {"optimizer": {"lr": 0.1, "betas": [0.9, 0.99]}, "name": "a"}


@pytest.mark.parametrize(
    "params",
    [
        NESTED,
        Root(),
        Plain(Optimizer(), "a"),
        argparse.Namespace(**NESTED),
        OmegaConf.create({"optimizer": NESTED["optimizer"], "name": "${oc.select:nothing,a}"}),
    ],
    ids=lambda params: type(params).__name__,
)
def test_every_usual_container_flattens_alike(params):
    assert recorded(params).params == {"name": "a", "optimizer.betas": [0.9, 0.99], "optimizer.lr": 0.1}


def test_odd_values_become_json_that_does_not_vary_between_processes():
    class Schedule:
        def __init__(self):
            self.warmup, self._cache = 5, object()

    cycle = {"x": 1}
    cycle["self"] = cycle
    params = {
        "path": Path("/data"),
        "mode": enum.Enum("Mode", "FAST").FAST,
        "set": {"b", "a"},
        "clip": math.inf,
        "array": numpy.arange(2),
        "scalar": numpy.float32(0.5),
        "function": json.dumps,
        "layers": [{"width": 1}, {}],
        "schedule": Schedule(),
        "cycle": cycle,
        "lazy": OmegaConf.create({"needed": "???", "broken": "${nowhere}", "dir": "${now:%H}"}),
        "a.b": 1,
        "a": {"b": 2},
    }
    record = recorded(params)
    assert record.params.pop("schedule._class_").endswith("Schedule")
    assert record.params == {
        "path": "/data", "mode": "FAST", "set": ["a", "b"], "clip": "inf", "array": [0, 1], "scalar": 0.5,
        "function": "json.dumps", "layers.0.width": 1, "layers.1": {}, "schedule.warmup": 5, "cycle.x": 1,
        "lazy.needed": "???", "lazy.broken": "${nowhere}", "lazy.dir": "${now:%H}", "a.b": 1, "a.b'": 2,
    }  # fmt: skip
    nshenv.save(record, "record.json")
    assert nshenv.load("record.json") == record


def test_credentials_are_masked_and_look_alikes_are_not():
    params = {"hub": {"token": "abc123"}, "api_keys": ["abc123"], "login": pydantic.SecretStr("abc123")}
    params |= {
        "url": "https://me:abc123@host/x",
        "argv": ["--password", "abc123"],
        "eos_token": "</s>",
        "max_tokens": 5,
    }
    record = recorded(params)
    assert "abc123" not in record.model_dump_json()
    assert (record.params["eos_token"], record.params["max_tokens"], record.params["hub.token"]) == (
        "</s>",
        5,
        "***",
    )


@pytest.mark.parametrize(
    "make",
    [lambda last: {f"k{n}": n for n in range(9999)} | {"z": last}, lambda last: {"a": [0] * 9999 + [last]}],
)
def test_the_size_is_bounded_and_a_change_beyond_the_bound_still_shows(make):
    first, second = recorded(make(1)), recorded(make(2))
    assert len(json.dumps(first.params)) < 50_000
    assert len(changed(nshenv.diff(first, second))) == 1


def test_a_value_that_cannot_be_read_is_a_problem_of_its_own():
    class Broken:
        def __repr__(self):
            raise ValueError("no")

    record = recorded({"bad": Broken(), "good": 1}, strict=False)
    assert (record.params, list(problems(record))) == ({"good": 1}, ["params.bad"])
    assert "must be a mapping" in problems(recorded([1], strict=False))["params"]


def test_params_compare_by_value_and_type_and_are_chosen_by_prefix():
    first = recorded({"optimizer": {"lr": 0.1}, "limit": 1, "same": 1})
    second = recorded({"optimizer": {"lr": 0.3}, "limit": 1.0, "same": 1})
    assert set(changed(nshenv.diff(first, second))) == {"params.optimizer.lr", "params.limit"}
    assert changed(nshenv.diff(first, second, only="params.optimizer")) == {"params.optimizer.lr": [0.1, 0.3]}
    unknown = nshenv.diff(first, recorded(None))
    assert not unknown and "params (record 2)" in unknown.not_compared


@pytest.mark.slow
def test_a_changed_parameter_stops_a_run_unless_it_is_ignored(caplog):
    nshenv.record_run("run", params={"lr": 0.1})
    with pytest.raises(nshenv.MismatchError, match=r"params\.lr: 0\.1 -> 0\.3"):
        nshenv.record_run("run", params={"lr": 0.3}, on_drift="error")
    nshenv.record_run("run", params={"lr": 0.3}, on_drift="error", ignore="params")
    assert "params.lr" not in caplog.text
