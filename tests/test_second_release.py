"""What the second release stored opens whole. `data/releases/README.md` says how each file was made."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path
from typing import Annotated

import pytest

import nshenv
from nshenv.cluster import resolve_resume_path
from support import DATA, cli, contains, run, tree

STORED = DATA / "releases" / "second"
RECORDS = sorted(str(path.relative_to(STORED)) for path in STORED.rglob("environment*.json"))
EDITED_CODE = {name: file for name, file in tree(STORED / "snapshot").items() if name.endswith(".py")}


class Lab(nshenv.EnvironmentConfig):
    dataset: Annotated[str | None, nshenv.Kind.INPUTS] = None
    compiler: Annotated[str | None, nshenv.Kind.PLATFORM] = None


def document(name):
    return json.loads((STORED / name).read_text())


def is_whole(record, name):
    return contains(record.model_dump(mode="json"), document(name))


@pytest.mark.parametrize("name", [*RECORDS, "record.json"])
def test_a_record_opens_whole_and_is_saved_again_as_it_was(name):
    record = nshenv.load(STORED / name)
    assert is_whole(record, name)
    assert record == nshenv.EnvironmentConfig.model_validate_json((STORED / name).read_text())
    cli("validate", "--strict", STORED / name)
    nshenv.save(record, "again.json")
    assert json.loads(Path("again.json").read_text()) == document(name)


def test_a_subclass_keeps_its_own_fields():
    record = nshenv.load(STORED / "subclass.json", cls=Lab)
    assert is_whole(record, "subclass.json")
    assert (record.dataset, record.compiler) == ("v1", "gcc 12")


def test_a_pickled_record_opens_whole_with_pickle_and_as_data():
    record = pickle.loads((STORED / "record.pickle").read_bytes())
    assert is_whole(record, "record.json")
    assert record == nshenv.load(STORED / "record.pt")


@pytest.mark.slow
@pytest.mark.parametrize("case", document("locks/verdicts.json"), ids=lambda case: ".".join(case["keys"]))
def test_each_lock_is_broken_by_the_same_edits_as_before(case):
    edited = place = document("subclass.json")
    for key in case["keys"][:-1]:
        place = place[key]
    place[case["keys"][-1]] = case["value"]
    original, broken = nshenv.load(STORED / "subclass.json", cls=Lab), []
    for lock in sorted((STORED / "locks").glob("*.lock")):
        nshenv.check(lock, original)
        try:
            nshenv.check(lock, Lab.model_validate(edited))
        except nshenv.MismatchError:
            broken.append(lock.stem)
    assert broken == case["breaks"]


@pytest.mark.parametrize("source", ["attempt", "trainer", "pack.zip", "pack-anonymous.zip"])
def test_the_code_comes_back_from_the_saved_commits_and_the_patch(source):
    code = nshenv.restore(STORED / source, "restored", code_only=True).code
    assert EDITED_CODE.keys() == {"train.py", "layers.py"}
    assert {name: tree(code)[name] for name in EDITED_CODE} == EDITED_CODE


def test_a_script_outside_git_comes_back():
    restored = nshenv.restore(STORED / "no-repository", "restored", code_only=True)
    assert (restored.code / "script.py").read_text() == 'print("No repository")\n'


@pytest.mark.slow
@pytest.mark.parametrize("pack", ["pack.zip", "pack-anonymous.zip"])
def test_a_pack_is_run_again_and_gives_the_same_output(pack):
    # The status is 1 if the tests have another Python than the pack names.
    cli("rerun", STORED / pack, "again", "--yes", "--python", sys.executable, status=None)
    assert Path("again/code/model.txt").read_text() == "4.0 1.0"
    assert nshenv.load("again/run/environment.json").run.outputs == nshenv.load(STORED / pack).run.outputs


def test_a_refused_attempt_is_still_refused():
    (row,) = json.loads(cli("ls", STORED / "refused", "--format", "json").stdout)
    assert row["status"] == "refused"


@pytest.mark.slow
def test_a_snapshot_still_runs_and_names_its_code(tmp_path):
    os.chdir(shutil.copytree(STORED / "snapshot", tmp_path / "frozen"))
    code = "import layers, nshenv; print(layers.WIDTH, nshenv.record_run('../run').git.changes_sha256)"
    output = run(sys.executable, "-c", code, env={"PYTHONPATH": tmp_path / "frozen/.nshenv"}).stdout
    assert output.split() == ["8", document("record.json")["git"]["changes_sha256"]]


def test_the_checkpoints_hold_their_records_and_can_be_resumed_from():
    checkpoint = STORED / "lightning/step=2.ckpt"
    assert is_whole(nshenv.load(checkpoint), "lightning/environment.json")
    assert resolve_resume_path(STORED / "lightning") == checkpoint
    assert resolve_resume_path(STORED / "trainer") == STORED / "trainer/checkpoint-1"
    in_checkpoint = nshenv.diff(
        STORED / "trainer/checkpoint-1", STORED / "trainer/checkpoint-1/environment.json"
    )
    assert in_checkpoint.changes == []


@pytest.mark.torch
def test_torch_loads_the_records_inside_checkpoints_as_weights_only():
    import torch

    assert is_whole(torch.load(STORED / "record.pt", weights_only=True)["environment"], "record.json")
    checkpoint = torch.load(STORED / "lightning/step=2.ckpt", weights_only=True)
    assert is_whole(checkpoint["hyper_parameters"]["environment"], "record.json")
