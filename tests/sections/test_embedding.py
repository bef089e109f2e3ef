"""A record inside other people's configs: as a default, as a draft, and through pickle."""

import copy
import dataclasses
import pickle
import sys

import nshconfig
import pydantic
import pytest

import nshenv
from nshenv import EnvironmentConfig
from support import capture, run, write


class Root(nshconfig.Config):
    environment: EnvironmentConfig = EnvironmentConfig.empty()


class PlainRoot(pydantic.BaseModel):
    environment: EnvironmentConfig = EnvironmentConfig.empty()


class RootWithField(pydantic.BaseModel):
    environment: EnvironmentConfig = pydantic.Field(EnvironmentConfig.empty())


def dataclass_root(decorator=dataclasses.dataclass, default=lambda record: record, **options):
    @decorator(**options)
    class Config:
        environment: EnvironmentConfig = default(EnvironmentConfig.empty())

    return Config


@pytest.mark.parametrize(
    "root",
    [
        Root,
        PlainRoot,
        RootWithField,
        dataclass_root(),
        dataclass_root(frozen=True),
        dataclass_root(slots=True),
        dataclass_root(pydantic.dataclasses.dataclass),
        dataclass_root(default=lambda record: dataclasses.field(default=record, repr=False)),
    ],
)
def test_configs_do_not_share_their_default_record(root):
    root().environment.seed = 1
    assert root().environment == EnvironmentConfig.empty()
    assert root(environment=EnvironmentConfig(seed=2)).environment.seed == 2


def test_a_default_stays_itself_in_an_ordinary_class():
    shared = EnvironmentConfig.empty()

    class Config(pydantic.BaseModel):
        environment: EnvironmentConfig = shared

    class Holder:
        environment = shared

    assert Holder.environment is Holder().environment is shared
    assert shared == Config().environment == copy.deepcopy(shared) == Root().environment


SCRIPT = """
    import nshconfig, pydantic, submitit, nshenv.submitit
    from typing import Annotated
    from nshenv import EnvironmentConfig

    class Config(nshconfig.Config):
        learning_rate: float = 3e-4
        environment: EnvironmentConfig = EnvironmentConfig.empty()

    class Lab(EnvironmentConfig):
        dataset: Annotated[str | None, nshenv.Kind.INPUTS, nshenv.ReadBy(lambda: "v1")] = None

    class LabConfig(pydantic.BaseModel):
        environment: Lab = pydantic.Field(Lab.empty())

    def train(config):
        defaults = []
        for root in (Config, LabConfig):
            root().environment.seed = 1
            defaults.append(root().environment.seed)
        again = Config.model_validate_json(config.model_dump_json(), strict=True)
        return again == config, config.environment.seed, defaults, Lab.from_current_environment().dataset

    config = Config(environment=EnvironmentConfig.from_current_environment(seed=7))
    print(nshenv.submitit.submit(submitit.LocalExecutor("../logs"), train, config).result())
"""


@pytest.mark.slow
def test_a_config_that_is_defined_in_the_script_goes_through_submitit(repo):
    write(repo, {"main.py": SCRIPT})
    assert run(sys.executable, "main.py").stdout == "(True, 7, [None, None], 'v1')\n"


@pytest.mark.parametrize("root", [Root, PlainRoot])
def test_a_draft_is_validated_when_it_is_put_in_a_config(root):
    draft = EnvironmentConfig.draft()
    draft.seed = "abc"
    with pytest.raises(pydantic.ValidationError, match="seed"):
        root(environment=draft)
    with pytest.raises(pydantic.ValidationError, match="seed"):
        Root().environment = draft
    draft.seed = "3"
    assert root(environment=draft).environment == EnvironmentConfig(seed=3)


def test_save_refuses_a_draft_that_load_would(tmp_path):
    draft = EnvironmentConfig.draft()
    draft.hardware = nshenv.EnvironmentHardwareConfig.draft(gpu_count="many")
    with pytest.raises(nshenv.NshenvError, match=r"hardware\.gpu_count"):
        nshenv.save(draft, "record.json")
    assert not list(tmp_path.iterdir())


def test_a_finished_record_is_embedded_as_it_is():
    record = capture()
    assert Root(environment=record).environment is record


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_a_section_survives_every_pickle_protocol(protocol):
    record = capture()
    assert pickle.loads(pickle.dumps([record, record.linux], protocol)) == [record, record.linux]


def test_a_draft_keeps_the_extra_values_that_its_class_allows():
    class Open(EnvironmentConfig, extra="allow"):
        pass

    draft = Open.draft()
    draft.note = "a"
    assert Root(environment=draft).environment.note == "a"
