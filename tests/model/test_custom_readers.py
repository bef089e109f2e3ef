"""A user's readers, validators and markers, when they fail or are mistaken."""

import sys
from typing import Annotated, Any

import pydantic
import pytest

import nshenv
from nshenv import EnvironmentConfig, Kind, ReadBy
from support import problems


def refuse(value):
    return {None: None}[value]


class Fragile(EnvironmentConfig):
    raising: Annotated[str, Kind.INPUTS, ReadBy(lambda: 1 / 0)] = "unknown"
    mistyped: Annotated[int | None, ReadBy(lambda: "text")] = None
    unsavable: Annotated[Any, ReadBy(object)] = None
    badly_validated: Annotated[str | None, ReadBy(lambda: "x"), pydantic.AfterValidator(refuse)] = None
    absent: Annotated[str | None, ReadBy(lambda: None)] = "default"
    sound: Annotated[str, ReadBy(lambda: "v1")] | None = None


def test_a_reader_that_fails_costs_only_its_own_field():
    record = Fragile.from_current_environment()
    assert list(problems(record)) == ["raising", "mistyped", "unsavable", "badly_validated"]
    assert (record.raising, record.absent, record.sound, record.python_version) == (
        "unknown",
        None,
        "v1",
        sys.version,
    )
    nshenv.save(record, "record.json")
    with pytest.raises(nshenv.NshenvError, match="cannot lock raising"):
        nshenv.write_lock("env.lock", record, include="inputs")
    with pytest.raises(nshenv.NshenvError, match="cannot read raising: ZeroDivisionError"):
        Fragile.from_current_environment(strict=True)
    skipped = Fragile.from_current_environment(skip="raising")
    assert ("raising" in problems(skipped), "raising" in skipped.not_recorded) == (False, True)


def test_a_validator_sees_each_value_once_and_may_look_at_several():
    class Checked(EnvironmentConfig):
        a: Annotated[str | None, ReadBy(lambda: "x"), pydantic.AfterValidator(lambda v: v and f"lab/{v}")] = (
            None
        )
        b: Annotated[str | None, ReadBy(lambda: "y")] = None

        @pydantic.model_validator(mode="after")
        def both_or_neither(self):
            assert (self.a is None) == (self.b is None)
            return self

    record = Checked.from_current_environment(strict=True)
    assert (record.a, record.b) == ("lab/x", "y")


def test_wrong_use_is_refused_at_once():
    with pytest.raises(nshenv.NshenvError, match=r"write ReadBy\(f\)"):
        ReadBy("v1")
    with pytest.raises(nshenv.NshenvError, match="needs a default"):
        pydantic.create_model("Bad", __base__=EnvironmentConfig, x=(Annotated[str, ReadBy(str)], ...))
    for call in (nshenv.record_run, nshenv.write_lock, nshenv.check, nshenv.diff, nshenv.load):
        with pytest.raises(nshenv.NshenvError, match="not an instance of Fragile"):
            call("file", cls=Fragile())


def define(**annotations):
    fields = {name: (annotation, None) for name, annotation in annotations.items()}
    return pydantic.create_model("Lab", __base__=EnvironmentConfig, **fields)


def test_mistaken_markers_are_refused_when_the_class_is_defined(caplog):
    class Plain(pydantic.BaseModel):
        size: Annotated[int | None, Kind.PARAMS] = None

    for fields, message in (
        ({"x": Annotated[str | None, ReadBy]}, "incomplete marker"),
        ({"x": Plain | None}, "derives from nshenv.Section"),
        ({"model": Annotated[str | None, Kind.PARAMS]}, "choose another name"),
    ):
        with pytest.raises(nshenv.NshenvError, match=message):
            define(**fields)
    define(x=Annotated[bytes | None, "inputs"])
    assert "write Kind.INPUTS" in caplog.text
