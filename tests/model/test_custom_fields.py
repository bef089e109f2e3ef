"""A user's own fields, from the capture to the lock."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import pydantic
import pytest

import nshenv
from nshenv import EnvironmentConfig, Kind, ReadBy
from support import changed, cli, run, write


def current_revision():
    return os.environ["REVISION"]


class Lab(EnvironmentConfig):
    dataset: Annotated[str | None, Kind.INPUTS, ReadBy(current_revision)] = None
    """Revision of the training data."""


class Data(nshenv.Section):
    revision: Annotated[str | None, ReadBy(current_revision)] = pydantic.Field(None, alias="dataRevision")
    host: Annotated[str | None, Kind.CONTEXT, ReadBy(lambda: f"host-{current_revision()}")] = None


class Hardware(nshenv.EnvironmentHardwareConfig):
    fabric: Annotated[str | None, Kind.PLATFORM, ReadBy(current_revision)] = None


class Rich(EnvironmentConfig):
    data: Annotated[Data | None, Kind.INPUTS] = None
    shards: Annotated[dict[str, int] | None, Kind.INPUTS, ReadBy(lambda: {"a.bin": 1, "a.bin.idx": 2})] = None
    tags: Annotated[set[str] | None, Kind.PARAMS, ReadBy(lambda: set("abcdefgh"))] = None
    hardware: Hardware | None = None
    other_checkout: nshenv.GitRepositoryConfig | None = None


@pytest.fixture(autouse=True)
def _revision():
    os.environ["REVISION"] = "v1"


def save_two(cls):
    records = []
    for revision in ("v1", "v2"):
        os.environ["REVISION"] = revision
        records.append(cls.from_current_environment(strict=True))
        nshenv.save(records[-1], f"{revision}.json")
    return records


def report(*arguments, status):
    finished = cli(*arguments, "--format", "json", status=status)
    assert finished.stderr == ""
    return json.loads(finished.stdout)


def test_it_is_captured_saved_and_described():
    first, _ = save_two(Lab)
    assert (first.dataset, nshenv.load("v1.json", cls=Lab)) == ("v1", first)
    assert nshenv.diff(first, "v1.json").changes == []
    field = Lab.model_json_schema()["properties"]["dataset"]
    assert (field["x-kind"], field["description"]) == ("inputs", "Revision of the training data.")
    assert Lab.model_fields["dataset"].description == field["description"]
    assert "dataset   v1" in cli("show", "v1.json").stdout
    assert cli("validate", "--strict", "v1.json").stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        (Lab, {"dataset": "inputs"}),
        (Rich, {"hardware.fabric": "platform", "data.revision": "inputs", "data.host": "context"}),
    ],
)
def test_saved_records_diff_alike_with_and_without_their_class(cls, expected):
    first, second = save_two(cls)
    in_memory = nshenv.diff(first, second).to_dict()["changes"]
    assert {change["path"]: change["kind"] for change in in_memory} == expected
    assert report("diff", "v1.json", "v2.json", status=1)["changes"] == in_memory
    assert nshenv.diff("v1.json", second).to_dict()["changes"] == in_memory
    assert nshenv.diff("v1.json", cls=cls).to_dict()["changes"] == in_memory
    assert nshenv.diff(first).to_dict()["changes"] == in_memory
    cli("diff", "v1.json", "v2.json", "--ignore", ",".join(expected))


def test_a_dict_compares_by_key_a_set_has_no_order_and_a_second_checkout_is_not_filled():
    record = Rich.from_current_environment(strict=True)
    assert record.other_checkout is None
    fields = record.model_dump(mode="json")
    other = fields | {"tags": fields["tags"][::-1], "shards": {"a.bin": 3, "a.bin.idx": 4}}
    write(".", {"a.json": json.dumps(fields), "b.json": json.dumps(other)})
    assert changed(nshenv.diff("a.json", "b.json", ignore="shards.a.bin")) == {"shards.a.bin.idx": [2, 4]}


@pytest.mark.slow
def test_a_record_without_the_field_is_unknown_there_and_says_so():
    save_two(Lab)
    nshenv.save(EnvironmentConfig.from_current_environment(), "plain.json")
    nshenv.save(nshenv.load("v2.json"), "dropped.json")

    class Root(pydantic.BaseModel):
        environment: EnvironmentConfig

    write(".", {"root.json": Root(environment=Lab.from_current_environment()).model_dump_json()})
    for name in ("plain", "dropped", "root"):
        for cls in (None, Lab):
            result = nshenv.diff("v1.json", f"{name}.json", cls=cls)
            assert (result.changes, result.not_compared) == ([], [f"dataset ({name})"])
    reread = Root.model_validate_json(Path("root.json").read_text()).environment
    assert nshenv.diff("v1.json", reread).not_compared == ["dataset (record 2)"]
    assert "dataset (here)" in report("diff", "v1.json", status=0)["not_compared"]


def test_a_field_set_by_hand_is_declared_too():
    for name in "ab":
        nshenv.save(Lab(dataset=name), f"{name}.json")
    assert nshenv.load("a.json", cls=Lab) == Lab(dataset="a")
    assert changed(nshenv.diff("a.json", "b.json")) == {"dataset": ["a", "b"]}
    assert changed(nshenv.diff(Lab(), Lab(dataset="b"))) == {"dataset": [None, "b"]}


@pytest.mark.slow
def test_it_is_locked_on_request_and_checked():
    nshenv.write_lock("default.lock", cls=Lab)
    nshenv.write_lock("data.lock", cls=Lab, include="inputs")
    nshenv.check("data.lock", cls=Lab)
    (unverifiable,) = report("check", "data.lock", status=1)["changes"]
    assert (unverifiable["path"], "cls" in unverifiable["reason"]) == ("dataset", True)
    cli("check", "data.lock", "--ignore", "dataset")
    os.environ["REVISION"] = "v2"
    nshenv.check("default.lock", cls=Lab)
    with pytest.raises(nshenv.MismatchError) as error:
        nshenv.check("data.lock", cls=Lab)
    assert changed(error.value.diff) == {"dataset": ["v1", "v2"]}
    with pytest.raises(nshenv.NshenvError, match="does not enforce inputs"):
        nshenv.check("default.lock", cls=Lab, include="inputs")


def test_one_of_an_older_kind_is_locked_by_default_but_not_by_a_lock_that_never_saw_it():
    nshenv.write_lock("plain.lock")
    nshenv.write_lock("rich.lock", cls=Rich)
    os.environ["REVISION"] = "v2"
    nshenv.check("plain.lock", cls=Rich)
    with pytest.raises(nshenv.MismatchError) as error:
        nshenv.check("rich.lock", cls=Rich)
    assert changed(error.value.diff) == {"hardware.fabric": ["v1", "v2"]}


@pytest.mark.slow
def test_asking_for_a_kind_that_the_record_lacks_is_never_silent(caplog):
    nshenv.write_lock("env.lock", include="inputs")
    nshenv.diff(EnvironmentConfig.from_current_environment(), only="inputs")
    assert caplog.text.count("nothing of the kind inputs") == 2
    with pytest.raises(nshenv.NshenvError, match="nothing of the kind inputs"):
        nshenv.check(EnvironmentConfig.from_current_environment(), include="inputs")


def test_the_fingerprint_covers_it():
    first, second = save_two(Lab)
    assert first.fingerprint() != second.fingerprint()
    assert first.fingerprint(ignore="dataset") == EnvironmentConfig.from_current_environment().fingerprint()


@pytest.mark.slow
def test_through_record_run_its_drift_stops_the_run():
    assert nshenv.record_run("run", cls=Lab).dataset == "v1"
    os.environ["REVISION"] = "v2"
    with pytest.raises(nshenv.MismatchError, match=r"\[inputs\] dataset: v1 -> v2"):
        nshenv.record_run("run", cls=Lab, on_drift="error")
    assert nshenv.record_run("run", cls=Lab, on_drift="error", ignore="dataset").dataset == "v2"


def test_a_class_may_not_take_the_name_of_a_later_field_and_its_stored_values_open_under_another():
    with pytest.raises(nshenv.NshenvError, match="choose another name, such as own_params"):
        pydantic.create_model("Old", __base__=EnvironmentConfig, params=(str | None, None))
    renamed = pydantic.create_model("Renamed", __base__=EnvironmentConfig, own_params=(str | None, None))
    for version, not_recorded in ((1, []), (2, ["params"])):
        fields = {"schema_version": version, "python_version": "3.11", "not_recorded": not_recorded}
        write(".", {"old.json": json.dumps(fields | {"params": "mine"})})
        record = nshenv.load("old.json", cls=renamed)
        assert (record.own_params, record.params) == ("mine", None)


@pytest.mark.torch
def test_gather_gives_records_of_the_class():
    code = """
        import torch.distributed as dist, nshenv, typing
        class Lab(nshenv.EnvironmentConfig):
            dataset: typing.Annotated[str | None, nshenv.ReadBy(lambda: "v1")] = None
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        print([(type(record).__name__, record.dataset) for record in nshenv.cluster.gather(cls=Lab)])
        dist.destroy_process_group()
    """
    assert run(sys.executable, write(".", {"a.py": code}) / "a.py").stdout.endswith("[('Lab', 'v1')]\n")


@pytest.mark.slow
def test_a_subclass_may_give_one_of_our_fields_another_kind():
    class Strict(EnvironmentConfig):
        cwd: Annotated[Path | None, Kind.PLATFORM] = None

    nshenv.write_lock("env.lock", cls=Strict)
    cli("check", "env.lock")
    assert [
        change["path"]
        for change in json.loads(
            cli("check", Path("env.lock").absolute(), "--format", "json", cwd="..", status=1).stdout
        )["changes"]
    ] == ["cwd"]


@pytest.mark.slow
def test_a_field_is_read_in_any_section_that_a_subclass_retypes(repo):
    tag = Annotated[str | None, Kind.INPUTS, ReadBy(current_revision)], None
    git = pydantic.create_model("Git", __base__=nshenv.GitRepositoryConfig, tag=tag)
    package = pydantic.create_model("Package", __base__=nshenv.EnvironmentPackageConfig, tag=tag)
    retyped = {"git": (git | None, None), "python_packages": (dict[str, package] | None, None)}
    save_two(pydantic.create_model("Retyped", __base__=EnvironmentConfig, **retyped))
    differences = changed(nshenv.diff("v1.json", "v2.json"))
    assert differences["git.tag"] == differences["python_packages.pytest.tag"] == ["v1", "v2"]


@pytest.mark.slow
def test_a_class_that_drops_a_fields_kind_does_not_hide_its_drift():
    class Careless(EnvironmentConfig):
        dataset: Annotated[str | None, ReadBy(lambda: "v2")] = None

    nshenv.record_run("run", cls=Lab)
    with pytest.raises(nshenv.MismatchError, match="dataset: v1 -> v2"):
        nshenv.record_run("run", cls=Careless, on_drift="error")


def test_a_record_made_by_hand_with_an_unset_section_is_valid():
    nshenv.save(Rich(seed=1), "a.json")
    assert (cli("validate", "--strict", "a.json").stderr, nshenv.load("a.json", cls=Rich)) == (
        "",
        Rich(seed=1),
    )


def test_a_subclass_that_cannot_capture_alone_is_compared_with_a_plain_capture():
    class Required(EnvironmentConfig):
        team: str

    record = Required(**EnvironmentConfig.from_current_environment().model_dump(), team="a")
    nshenv.check(record)
    assert not nshenv.diff(record)


def test_a_declaration_is_no_part_of_a_records_dump_or_equality():
    record = Lab(dataset="a")
    nshenv.save(record, "a.json")
    assert record.model_dump(exclude_none=True) == {"dataset": "a"}
    assert record == nshenv.load("a.json", cls=Lab)
    assert record != Lab(dataset="b") and Lab() != EnvironmentConfig()


def test_a_default_that_an_older_record_gains_on_loading_is_no_value():
    class WithDefaults(EnvironmentConfig):
        name: Annotated[str, Kind.INPUTS, ReadBy(current_revision)] = "unknown"
        sizes: Annotated[list[int], Kind.INPUTS, ReadBy(lambda: [1])] = pydantic.Field(default_factory=list)

    nshenv.save(EnvironmentConfig.from_current_environment(), "plain.json")
    result = nshenv.diff("plain.json", cls=WithDefaults, ignore="run")
    assert (result.changes, result.not_compared) == ([], ["name (plain)", "sizes (plain)"])
