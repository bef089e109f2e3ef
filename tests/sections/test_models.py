import copy
import json
import pickle
from typing import Literal

import nshconfig
import pydantic
import pytest

import nshenv
from nshenv import EnvironmentConfig, Kind, Section
from support import DATA, capture


class WithDataset(EnvironmentConfig):
    dataset: str | None = None
    """Name of the data set."""


class Root(nshconfig.Config):
    environment: EnvironmentConfig = EnvironmentConfig.empty()


class PlainRoot(pydantic.BaseModel):
    environment: EnvironmentConfig = EnvironmentConfig.empty()


def sections(base=Section):
    own = [cls for cls in base.__subclasses__() if cls.__module__.startswith("nshenv._sections")]
    return own + [inner for cls in own for inner in sections(cls)]


@pytest.mark.parametrize(
    "cls", [c for c in sections() if c.__name__.endswith("Config")], ids=lambda cls: cls.__name__
)
def test_every_field_is_optional_described_and_marked(cls, caplog):
    assert set(cls.empty().model_dump().values()) == {None}
    properties = cls.model_json_schema()["properties"]
    for name, field in cls.model_fields.items():
        assert properties[name]["description"] == field.description, name
        assert sum(isinstance(item, Kind) for item in field.metadata) == 1, name
    assert getattr(nshenv, cls.__name__) is cls
    assert isinstance(cls.from_current_environment(), cls | dict | None)
    assert not caplog.records


def test_an_nshconfig_root_through_draft_and_finalize(repo):
    draft = Root.draft()
    assert Root.draft().finalize().environment == EnvironmentConfig.empty()
    draft.environment = record = capture()
    assert draft.finalize().environment == record
    own = EnvironmentConfig.draft()
    own.seed = 3
    assert own.finalize().seed == 3
    with pytest.raises(pydantic.ValidationError):
        record.seed = "three"


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("root", [Root, PlainRoot])
def test_json_round_trips_alone_and_in_a_root(repo, root, strict):
    record = capture(model=json.JSONDecoder())
    assert EnvironmentConfig.model_validate_json(record.model_dump_json(), strict=strict) == record
    assert (
        root.model_validate_json(root(environment=record).model_dump_json(), strict=strict).environment
        == record
    )


def test_a_damaged_record_fails_with_the_fields_path():
    with pytest.raises(pydantic.ValidationError, match=r"hardware\.gpus\.0\.major"):
        EnvironmentConfig.model_validate_json('{"hardware": {"gpus": [{"major": "nine"}]}}')


def test_nshtrainers_record_validates_as_it_is():
    record = EnvironmentConfig.model_validate_json((DATA / "foreign/nshtrainer-environment.json").read_text())
    assert (record.seed, record.python_packages["typing_extensions"].version) == (7, "4.16.0")


def test_records_survive_pickle_and_deepcopy(repo):
    record = capture()
    assert record == pickle.loads(pickle.dumps(record)) == copy.deepcopy(record)


def test_a_subclass_captures_saves_and_validates(caplog):
    record = WithDataset.from_current_environment(strict=True)
    record.dataset = "imagenet"
    nshenv.save(record, "record.json")
    assert nshenv.load("record.json", cls=WithDataset) == record == WithDataset.from_json_file("record.json")
    properties = WithDataset.model_json_schema()["properties"]
    assert properties["dataset"]["description"] == "Name of the data set."
    assert properties["cwd"]["description"] == "The working directory."
    assert nshenv.diff("record.json", record).changes == []
    assert "dataset" in nshenv.load("record.json").not_recorded
    assert "left out: dataset" in caplog.text


def test_a_subclasss_field_may_have_an_alias_and_can_be_chosen_in_a_diff():
    class Aliased(EnvironmentConfig):
        revision: str | None = pydantic.Field(None, alias="dataRev")

    first, second = (Aliased(schema_version=1, dataRev=value, seed=1) for value in "ab")
    nshenv.save(first, "record.json")
    assert nshenv.load("record.json", cls=Aliased).revision == "a"
    assert [change.values for change in nshenv.diff(first, second, only="revision").changes] == [["a", "b"]]


def test_a_subclasss_literal_is_dumped_even_without_defaults_as_nshconfig_promises():
    class Tagged(EnvironmentConfig):
        tag: Literal["lab"] = "lab"

    assert Tagged().model_dump(exclude_defaults=True) == {"tag": "lab"}


def test_repr_is_short(repo):
    record = capture()
    assert len(repr(record)) < 2000 > len(str(record))
    assert f"python_packages=<{len(record.python_packages)} items>" in repr(record)
