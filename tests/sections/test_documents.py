"""A record as plain data is what its model would write, and is made and judged without pydantic."""

import json
from datetime import timedelta, timezone

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nshenv
from nshenv._model.types import duration_text, moment_text
from nshenv._sections.capture import capture_document
from support import DATA, cli, python, write


def test_a_captured_document_is_what_the_model_writes(repo):
    write(repo, {"data.csv": "1"})
    document = capture_document(model=json.JSONDecoder, inputs="data.csv", params={"a": [1.0]}, builds=True)
    assert json.dumps(
        nshenv.EnvironmentConfig.model_validate(document).model_dump(mode="json")
    ) == json.dumps(document)


@given(
    st.timedeltas(timedelta(days=-4000), timedelta(days=4000)), st.datetimes(timezones=st.just(timezone.utc))
)
def test_times_are_spelled_as_pydantic_spells_them(duration, moment):
    assert duration_text(duration) == pydantic.TypeAdapter(timedelta).dump_python(duration, mode="json")
    assert moment_text(moment) == pydantic.TypeAdapter(type(moment)).dump_python(moment, mode="json")


@pytest.mark.parametrize(
    "damage",
    [
        {"seed": "seven"},
        {"seed": 1.5},
        {"captured_at": "2026-13-01T00:00:00Z"},
        {"argv": "train.py"},
        {"hardware": {"gpu_count": -1}},
        {"hardware": {"gpus": {"0": {}}}},
        {"hardware": {"lanes": 16}},
        {"linux": {"uptime": "long", "load_avg": [1, 2]}},
        {"python_packages": {"six": None}},
        {"python_packages": {"six": {"version": 1}}},
    ],
    ids=json.dumps,
)
def test_what_the_model_refuses_no_command_takes(damage):
    write(".", {"bad.json": json.dumps(json.loads((DATA / "formats/record-3.json").read_text()) | damage)})
    with pytest.raises(nshenv.NshenvError) as error:
        nshenv.load("bad.json")
    assert str(error.value) in cli("diff", "bad.json", "bad.json", status=2).stderr
    assert nshenv.list_runs("bad.json")[0]["error"] == str(error.value)


def test_capturing_comparing_and_watching_need_no_pydantic(repo):
    code = """
        import importlib, pathlib, pkgutil, sys
        sys.modules.update(pydantic=None, pydantic_core=None, nshconfig=None, git=None)
        import nshenv
        for name in ("_compare", "_code", "_watch", "_probes"):
            package = importlib.import_module(f"nshenv.{name}")
            for module in pkgutil.walk_packages(package.__path__, f"nshenv.{name}."):
                importlib.import_module(module.name)
        from nshenv._model.document import to_json
        from nshenv._sections.capture import capture_document
        for seed in (1, 2):
            pathlib.Path(f"../{seed}.json").write_text(to_json(capture_document(seed=seed, strict=True)))
        nshenv.write_lock("../env.lock")
        nshenv.check("../env.lock")
        (change,) = nshenv.diff("../1.json", "../2.json").significant
        print(change.path, [row["seed"] for row in nshenv.list_runs("..")])
    """
    assert python(code) == "seed [1, 2]"
