"""A record inside a config that was saved as YAML or TOML, or inside a checkpoint."""

import collections
import json
import pickle
import zipfile

import pydantic
import pytest
import tomli_w
import torch
import yaml
from omegaconf import OmegaConf

import nshenv
from nshenv import EnvironmentConfig
from support import DATA, cli, write

pytestmark = pytest.mark.torch

RECORD = nshenv.load(DATA / "formats/record-1.json")


class Root(pydantic.BaseModel):
    learning_rate: float = 1e-5
    environment: EnvironmentConfig = RECORD


PLAIN_YAML = yaml.safe_dump(Root().model_dump(mode="json"))
TOML = tomli_w.dumps(Root().model_dump(mode="json", exclude_none=True))
FILES = {
    "plain.yaml": PLAIN_YAML.encode(),
    "windows.yml": f"# A comment\n---\n{PLAIN_YAML}".replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.YAML": PLAIN_YAML.encode("utf-16"),
    "tagged.yaml": f"model: !new:torch.nn.Linear {{width: 1}}\nname: !ref <a>\n{PLAIN_YAML}".encode(),
    "dump.yaml": yaml.dump(Root().model_dump()).encode(),
    "object.yaml": yaml.dump({"root": Root(), "dtype": collections.OrderedDict, "again": RECORD}).encode(),
    "text.yaml": yaml.dump({"environment": RECORD.model_dump_json()}).encode(),
    "plain.toml": TOML.encode(),
    "windows.toml": TOML.replace("\n", "\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_config_file_gives_the_record(name):
    write(".", {name: FILES[name]})
    assert nshenv.load(name) == RECORD
    cli("validate", "--strict", name)


def test_text_that_only_older_yaml_would_convert_stays_text():
    write(
        ".",
        {
            "a.yaml": "schema_version: 1\ngit: {branch: no, is_dirty: yes, commit_date: 2024-01-02T03:04:05+00:00}"
        },
    )
    git = nshenv.load("a.yaml").git
    assert (git.branch, git.is_dirty, git.commit_date) == ("no", True, "2024-01-02T03:04:05+00:00")


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    "content",
    [
        Root().model_dump_json(),
        Root().model_dump_json(indent=2),
        Root().model_dump(),
        Root(),
        RECORD.model_dump(mode="json"),
        OmegaConf.create(Root().model_dump(mode="json")),
    ],
    ids=["JSON", "indented", "dict", "object", "plain dict", "OmegaConf"],
)
def test_a_checkpoint_gives_the_record(content, protocol):
    loop = []
    loop.append(loop)
    checkpoint = {"model": torch.nn.Linear(2, 2), "state": torch.nn.Linear(2, 2).state_dict(), (1, 2): loop}
    torch.save(checkpoint | {"config": content}, "a.ckpt", pickle_protocol=protocol)
    assert nshenv.load("a.ckpt") == RECORD


def test_an_empty_record_in_a_checkpoint_is_none():
    torch.save({"environment": EnvironmentConfig.empty()}, "a.ckpt")
    with pytest.raises(nshenv.NshenvError, match="holds no record"):
        nshenv.load("a.ckpt")


class Toucher:
    def __reduce__(self):
        return open, ("touched", "w")


def test_nothing_in_a_file_is_run(tmp_path):
    torch.save({"x": Toucher(), "environment": RECORD}, "a.ckpt")
    write(".", {"a.yaml": yaml.dump({"x": Toucher(), "environment": RECORD})})
    assert nshenv.load("a.ckpt") == nshenv.load("a.yaml") == RECORD
    assert not (tmp_path / "touched").exists()


ALIASES = "a0: &a0 {a: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{a: *a{n}, b: *a{n}}}\n" for n in range(60))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "a: [1", "it is not YAML"),
        ("a.yaml", "a: \0", "it is not YAML"),
        ("a.yaml", "a: 1", "holds no environment record"),
        ("a.yaml", "a: " + "[" * 2000, "nested deeper"),
        ("a.yaml", ALIASES, "expand to more than"),
        ("a.yaml", "#" * (5 << 20), "limit of 4 MiB"),
        (
            "a.yaml",
            "schema_version: 1\npython_version: 3.10",
            "python_version: Input should be a valid string",
        ),
        ("a.toml", "a = ", "it is not TOML"),
        ("a.toml", "a = " + "[" * 2000, "nested deeper"),
        ("a.toml", " ", "it is empty"),
    ],
    ids=lambda value: json.dumps(value[:20]),
)
def test_an_unusable_config_names_the_cause(name, text, cause):
    write(".", {name: text.encode()})
    with pytest.raises(nshenv.NshenvError, match=f"^{name}: .*{cause}"):
        nshenv.load(name)


def test_a_damaged_or_swelling_pickle_is_refused():
    shared = {}
    for _ in range(60):
        shared = {"a": shared, "b": shared}
    for data, cause in (
        (b"\x80\x02X\3\0\0\0gitR.", "damaged"),
        (pickle.dumps({"git": shared}, 2), "expand to more than"),
    ):
        with zipfile.ZipFile("a.ckpt", "w") as archive:
            archive.writestr("a/data.pkl", data)
        with pytest.raises(nshenv.NshenvError, match=cause):
            nshenv.load("a.ckpt")


def test_a_second_record_that_is_passed_over_is_named(caplog):
    fields = RECORD.model_dump(mode="json")
    write(".", {"a.json": json.dumps({"a": fields, "same": fields, "b": fields | {"seed": 99}})})
    assert nshenv.load("a.json") == RECORD
    assert caplog.messages == ["a.json holds several records: a is read, and not b"]


@pytest.mark.parametrize("name", ["a.toml", "a.yaml"])
def test_what_save_wrote_loads_under_any_name(name):
    record = RECORD.model_copy(update={"argv": ["\U0001f600"]})
    nshenv.save(record, name)
    assert nshenv.load(name) == record
