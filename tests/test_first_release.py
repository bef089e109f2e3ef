"""What the first release stores opens whole, checked against that release's own code.

`data/releases/first.zip` is `git archive --format=zip b14f1fb nshenv`. It runs in this virtualenv, from
PYTHONPATH, so the two releases see one environment.
"""

import compileall
import json
import os
import pickle
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import nshenv
from support import DATA, PROJECT, Venv, capture, cli, commit, contains, git, python, run, tree, write

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    with zipfile.ZipFile(DATA / "releases/first.zip") as archive:
        archive.extractall(folder)
    compileall.compile_dir(folder, quiet=1)
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(PROJECT / "tests")])}


@pytest.fixture
def old(first_release):
    return lambda code: python(code, env=first_release)


@pytest.fixture
def old_cli(first_release):
    return lambda *arguments: run(sys.executable, "-m", "nshenv", *arguments, env=first_release).stdout


@pytest.mark.slow
def test_its_record_and_patch_open_whole_and_restore(repo, old_cli):
    write(repo, {"train.py": "edited", "new.py": "new"})
    old_cli("capture", "-o", "../old.json")
    saved, record = json.loads(Path("../old.json").read_text()), nshenv.load("../old.json")
    # The field that format 1 lacked has a value here, and yet is no difference.
    assert "cpu_instruction_sets" not in saved["hardware"] and capture().hardware.cpu_instruction_sets
    assert contains(record.model_dump(mode="json"), saved)
    nshenv.save(record, "../again.json")
    assert Path("../again.json").read_bytes() == Path("../old.json").read_bytes()
    result = nshenv.diff("../old.json", ignore="context,numerics")
    assert (result.changes, result.verdict) == ([], "same")
    cli("validate", "--strict", "../old.json")
    assert nshenv.restore("../old.json", "../restored", code_only=True).matches
    assert tree("../restored/code") == tree(repo)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--include", "code,numerics"], ["--only", "hardware"]])
def test_its_lock_passes_and_can_still_fail(repo, old_cli, options):
    old_cli("lock", "../old.lock", *options)
    cli("check", "../old.lock")
    changed = nshenv.EnvironmentConfig.model_validate_json(cli("capture").stdout)
    changed.hardware.gpu_count = 99
    with pytest.raises(nshenv.MismatchError, match="1 significant difference"):
        nshenv.check("../old.lock", changed)


@pytest.mark.slow
def test_its_lock_that_ignores_a_key_with_dots_passes(tmp_path, old_cli):
    venv = Venv(tmp_path / "venv")
    write(venv.folder, {f"conda-meta/{name}-1-0.json": "{}" for name in ("ruamel.yaml", "ruamel.yaml.clib")})
    old_cli("lock", "old.lock", "--python", venv.python, "--ignore", "conda.packages.ruamel.yaml")
    assert "clib" not in Path("old.lock").read_text()
    cli("check", "old.lock", "--python", venv.python)


@pytest.mark.slow
def test_its_lock_and_records_of_a_subclass_judge_as_they_did(old):
    start = """
        import nshenv
        class Lab(nshenv.EnvironmentConfig):
            data: nshenv.GitRepositoryConfig | None = None
            note: str | None = None
        record = Lab.from_current_environment()
    """
    old(f"""{start}
        nshenv.write_lock("old.lock", record, include="code")
        nshenv.save(record, "old.json")
    """)
    judge = f"""{start}
        record.data, record.note = nshenv.GitRepositoryConfig(commit_hash="a" * 40), "x"
        result = nshenv.diff(nshenv.load("old.json", cls=Lab), record, only="data,note")
        print([change.path for change in result.changes])
        try:
            nshenv.check("old.lock", record)
        except nshenv.NshenvError as error:
            print([change.path for change in error.diff.changes])
    """
    assert python(judge) == "['data.commit_hash', 'note']\n['data.commit_hash']"
    assert old(judge).startswith("['data.commit_hash', 'note']\n['data.commit_hash'")


@pytest.mark.slow
def test_its_snapshot_still_runs_and_names_its_code(repo, old_cli):
    write(repo, {"settings.py": "VALUE = 'frozen'"})
    digest = capture().git.changes_sha256
    snapshot = old_cli("snapshot", "../snapshot").strip()
    write(repo, {"settings.py": "VALUE = 'live'"})
    code = "import nshenv, settings; print(settings.VALUE, nshenv.record_run('../run').git.changes_sha256)"
    assert python(code, env={"PYTHONPATH": f"{snapshot}/.nshenv"}) == f"frozen {digest}"
    assert nshenv.restore("../run/environment.json", "../restored", code_only=True).matches


@pytest.mark.slow
def test_a_run_that_it_began_resumes_under_error_and_real_drift_still_stops_it(repo, tmp_path, old):
    code = """
        import logging, sys, nshenv
        logging.basicConfig(stream=sys.stdout)
        nshenv.record_run("../run", on_drift="error", lock="../old.lock", seed=1)
    """
    old("import nshenv; nshenv.write_lock('../old.lock')")
    assert old(code) == python(code) == ""
    assert [nshenv.load(file).schema_version for file in sorted(Path("../run").glob("*.json"))] == [1, 3]
    Path("../run/environment_v1.json").unlink()
    python(code.replace("seed=1", "seed=2"), status=1)


def test_a_fit_that_it_began_resumes_under_error_and_its_checkpoint_opens(old):
    code = """
        import logging, os, sys, tiny
        from nshenv.lightning import EnvironmentDumpCallback
        logging.getLogger("nshenv").addHandler(logging.StreamHandler(sys.stdout))
        resumed = "a.ckpt" if os.path.exists("a.ckpt") else None
        # The model's checkout is this project's, and a patch of it would warn of the tests' made-up passwords.
        callback = EnvironmentDumpCallback(on_drift="error", patch=False)
        trainer = tiny.make_trainer(callback, max_steps=4 if resumed else 2)
        trainer.fit(tiny.Tiny(), ckpt_path=resumed)
        trainer.save_checkpoint("b.ckpt" if resumed else "a.ckpt")
        print(trainer.global_step)
    """
    assert (old(code), python(code, env={"PYTHONPATH": PROJECT / "tests"})) == ("2", "4")
    assert nshenv.load("a.ckpt") == nshenv.load("environment.json")
    assert [nshenv.load(name).schema_version for name in ("a.ckpt", "b.ckpt")] == [1, 3]


@pytest.mark.filterwarnings("ignore")
def test_its_pickled_records_open_whole(repo, old):
    old("""
        import pickle, torch, nshenv
        record = nshenv.EnvironmentConfig.from_current_environment(seed=1)
        nshenv.save(record, "../record.json")
        torch.save({"record": record}, "../record.pt")
        with open("../record.pickle", "wb") as file:
            pickle.dump(record, file)
    """)
    record = pickle.loads(Path("../record.pickle").read_bytes())
    assert record == nshenv.load("../record.json") == nshenv.load("../record.pt")
    assert record == torch.load("../record.pt", weights_only=True)["record"]
    assert (record.hardware.cpu_instruction_sets, record.subclass_fields) == (None, None)
    assert record.model_dump_json() == nshenv.load("../record.json").model_dump_json()


@pytest.mark.slow
def test_the_digest_of_a_tree_that_counts_as_before_is_unchanged_and_its_patch_restores(repo, old_cli):
    commit(repo, {"gone.py": "a", "moved.py": "b", "kept.py": "c", "weights.bin": b"\0", "undone.py": "d"})
    write(repo, {"undone.py": "staged"})
    git(repo, "add", "undone.py")
    git(repo, "mv", "moved.py", "here.py")
    git(repo, "rm", "--cached", "kept.py")
    os.remove("gone.py")
    os.symlink("train.py", "link.py")
    write(
        repo,
        {"undone.py": "d", "weights.bin": b"\1" * (5 << 20), "big.json": b"1" * (2 << 20), ".env": "A=1"},
    )
    write(
        repo,
        {f"results/{number}.json": str(number) for number in range(300)} | {"env.sh": "hf_" + "aB3" * 11},
    )
    old_cli("capture", "-o", "../old.json", "--max-file-size", "3")
    assert nshenv.load("../old.json").git.changes_sha256 == capture().git.changes_sha256
    assert nshenv.restore("../old.json", "../again", code_only=True).matches
