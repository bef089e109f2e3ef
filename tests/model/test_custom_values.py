"""The values in a user's own fields, which are saved and compared as JSON."""

import json
from pathlib import Path
from typing import Annotated, Any

import pydantic
import pytest

import nshenv
from nshenv import EnvironmentConfig, Kind, ReadBy
from support import problems


def holding(annotation, *markers):
    """A subclass whose field `value` has the kind `params`."""
    field = Annotated[(annotation | None, Kind.PARAMS, *markers)], None
    return pydantic.create_model("Holding", __base__=EnvironmentConfig, value=field)


class Item(nshenv.Section):
    name: str | None = None


class LargerItem(Item):
    rate: float | None = None


@pytest.mark.parametrize(
    ("annotation", "before", "after"),
    [
        (dict[str, Any], {"batches": 1}, {"batches": 1.0}),
        (list[Any], [1], [True]),
        (dict[str, Any], {"a": 1}, {"a": 1, "b": None}),
        (dict[str, Item], {"imagenet": Item()}, {"cifar": Item()}),
        (list[Item], [Item(name="a")], [Item(name="a"), Item()]),
        (nshenv.GitRepositoryConfig, {"commit_hash": "a" * 40}, {"commit_hash": "b" * 40}),
    ],
)
def test_values_that_are_nearly_alike_differ_everywhere(annotation, before, after):
    cls = holding(annotation)
    first, second = (cls(schema_version=2, python_version="3.11", value=value) for value in (before, after))
    nshenv.save(first, "first.json")
    nshenv.write_lock("env.lock", first, include="params")
    nshenv.check("env.lock", first)
    assert {change.kind for change in nshenv.diff("first.json", second).significant} == {Kind.PARAMS}
    assert first.fingerprint() != second.fingerprint()
    with pytest.raises(nshenv.MismatchError):
        nshenv.check("env.lock", second)


@pytest.mark.parametrize(
    ("annotation", "value", "reason"),
    [
        (Item, LargerItem(rate=0.1), "a subclass with more"),
        (dict[str, Any], {"clip": [float("inf")]}, "it holds inf"),
        (pydantic.SecretStr, "hunter2", "a secret"),
    ],
)
def test_a_value_that_json_does_not_hold_whole_is_unknown_and_not_the_same(annotation, value, reason):
    read = holding(annotation, ReadBy(lambda: value))
    assert reason in problems(read.from_current_environment(skip="python_packages"))["value"]
    by_hand = holding(annotation)(schema_version=2, python_version="3.11", value=value)
    nshenv.save(by_hand, "a.json")
    assert nshenv.diff("a.json", by_hand).not_compared == ["value (a)", "value (record 2)"]
    with pytest.raises(nshenv.NshenvError, match=reason):
        nshenv.write_lock("env.lock", by_hand, include="params")


def test_a_set_at_any_depth_is_saved_in_order():
    record = holding(dict[str, Any])(schema_version=2, value={"a": [{"tags": set("hgfedcba")}]})
    nshenv.save(record, "a.json")
    assert json.loads(Path("a.json").read_text())["value"] == {"a": [{"tags": list("abcdefgh")}]}
    assert nshenv.diff("a.json", record).changes == []
