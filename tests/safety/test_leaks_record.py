"""A record holds no credential, and an anonymous pack no name."""

import dataclasses
import gzip
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import pydantic
import pytest

import nshenv
from leak_search import found_in, hub_token, made_up
from nshenv import Kind, ReadBy
from support import DATA, cli, commit, write

SECRET = made_up("record")
URL = f"postgres://lab:{SECRET}@db.example.invalid/runs"
USER = "labuser"
QUICK = {"skip": ["python_packages", "hardware"]}


@pytest.mark.parametrize("option", ["--token_hf", "--key-wandb", "--token_for_github", "--pw_db"])
def test_the_value_of_an_option_that_says_last_whose_secret_it_is_is_masked(monkeypatch, option):
    arguments = [option, SECRET, f"{option}={SECRET}", "--token_budget", "4096x", "--key_column", "text2"]
    monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
    record = nshenv.record_run("run", params={option.lstrip("-"): SECRET}, patch=False, **QUICK)
    assert record.argv[1:] == [option, "***", f"{option}=***", *arguments[3:]]
    assert found_in([SECRET], "run") == []


class Service(pydantic.BaseModel):
    name: str
    api_key: str


@dataclasses.dataclass
class Login:
    password: str


class Lab(nshenv.EnvironmentConfig):
    hub: Annotated[str | None, Kind.CONTEXT, ReadBy(lambda: hub_token("record"))] = None
    database: Annotated[str | None, Kind.INPUTS, ReadBy(lambda: URL)] = None
    api_key: Annotated[str | None, ReadBy(lambda: SECRET)] = None
    address: Annotated[pydantic.AnyUrl | None, ReadBy(lambda: pydantic.AnyUrl(URL))] = None
    nested: Annotated[dict[str, list[str]] | None, ReadBy(lambda: {"mirrors": [URL]})] = None
    command: Annotated[list[str] | None, ReadBy(lambda: ["fetch", "--token", SECRET])] = None
    service: Annotated[Service | None, ReadBy(lambda: Service(name="logs", api_key=SECRET))] = None
    login: Annotated[Login | None, ReadBy(lambda: Login(SECRET))] = None
    revision: Annotated[str | None, Kind.INPUTS, ReadBy(lambda: "3f" * 20)] = None
    folder: Annotated[Path | None, ReadBy(lambda: Path("/data/rows"))] = None


def test_what_a_users_reader_returns_is_masked_at_any_depth():
    record = nshenv.record_run("run", cls=Lab, patch=False, **QUICK)
    assert found_in([SECRET], "run") == [] and record.problems == []
    assert (record.hub, record.api_key) == ("***", "***")
    assert record.database == str(record.address) == "postgres://***@db.example.invalid/runs"
    assert (record.service.name, record.revision, record.folder) == ("logs", "3f" * 20, Path("/data/rows"))


@pytest.mark.slow
def test_what_an_earlier_release_left_unmasked_is_masked_in_a_pack():
    file = shutil.copytree(DATA / "releases/second/attempt", Path("run")) / "environment.json"
    stored = json.loads(file.read_text())
    for command in (stored["argv"], stored["run"]["command"]):
        command += ["--token_hf", SECRET]
    stored["run"]["arguments"]["--token_hf"] = SECRET
    stored["run"]["variables"] = {"KEY_WANDB": SECRET}
    stored["params"] = {"token_hf": SECRET, "lr": 0.1}
    stored["not_recorded"].remove("params")
    file.write_text(json.dumps(stored))
    nshenv.pack("run", "run.zip")
    assert found_in([SECRET], "run") and not found_in([SECRET], "run.zip")
    packed = nshenv.load("run.zip")
    assert (packed.argv, packed.params) == ([*stored["argv"][:-1], "***"], {"token_hf": "***", "lr": 0.1})


@pytest.fixture
def project(repo, tmp_path):
    os.environ.update(LOGNAME=USER, HOME=str(tmp_path / "home" / USER))
    commit(repo, {".gitignore": "local"})
    return repo


@pytest.mark.slow
@pytest.mark.parametrize(
    "argument",
    [USER, f"--entity={USER}", f"out/{USER}/a", f"{USER}2", f"{USER.title()}_sweep", f"/data/{USER}/a"],
)
def test_an_anonymous_pack_of_a_run_with_the_user_in_an_argument_lacks_the_name_or_is_refused(
    project, argument
):
    cli("run", "-o", "../run", "--", sys.executable, "train.py", argument)
    finished = cli("pack", "../run", "-o", "../run.zip", "--anonymous", status=None)
    if os.path.exists("../run.zip"):
        assert finished.returncode == 0 and found_in([USER, USER.title()], "../run.zip") == []
    else:
        assert finished.returncode == 2 and "the record's argv" in finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("local/config.yaml", f"entity: {USER}"),
        ("config.yaml", f"out: /scratch/{USER}/runs"),
        (f"local/{USER}.csv", "1"),
        ("local/rows.csv.gz", gzip.compress(f"1,{USER}".encode() * 9, mtime=0)),
    ],
    ids=["input", "code", "name", "compressed"],
)
def test_an_anonymous_pack_with_the_user_in_a_file_is_refused_and_the_file_is_named(project, name, content):
    write(project, {name: content})
    nshenv.record_run("../run", inputs=name, **QUICK)
    with pytest.raises(nshenv.NshenvError, match=f"not be anonymous.*{name.removesuffix('.gz')}"):
        nshenv.pack("../run", "../run.zip", anonymous=True)
    assert sorted(os.listdir("..")) == ["project", "run"]


@pytest.mark.slow
def test_a_file_that_names_the_user_goes_into_an_anonymous_pack_on_purpose(project):
    commit(project, {"LICENSE": f"Copyright {USER}"})
    nshenv.record_run("../run", **QUICK)
    assert nshenv.pack("../run", "../run.zip", anonymous=True, inputs="LICENSE") == []
    assert found_in([USER], "../run.zip") == [USER]
