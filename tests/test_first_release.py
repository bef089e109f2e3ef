"""The two promises, checked against the first release's own code.

`data/releases/first.zip` is `git archive --format=zip b14f1fb nshenv`. It runs in this virtualenv, from
PYTHONPATH, so the two releases see one environment.
"""

import compileall
import inspect
import json
import os
import pickle
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import nshenv
from nshenv.lightning import EnvironmentDumpCallback
from support import (
    DATA,
    PROJECT,
    Venv,
    capture,
    cli,
    commit,
    contains,
    dist_info,
    git,
    python,
    run,
    tree,
    write,
)
from tiny import Tiny, make_trainer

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
    assert (result.changes, result.not_compared) == ([], [])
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


def test_the_fingerprint_is_unchanged(repo, old):
    write(repo, {"train.py": "edited"})
    code = """
        import torch, nshenv
        class Lab(nshenv.EnvironmentConfig):
            dataset: str | None = None
            data: nshenv.GitRepositoryConfig | None = None
        record = Lab.from_current_environment(model=torch.nn.Linear, seed=1)
        record.dataset, record.data = "v1", record.git
        print(record.fingerprint(), record.fingerprint(only="hardware"), record.fingerprint(ignore="code"))
    """
    assert old(code) == python(code)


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
    assert [nshenv.load(file).schema_version for file in sorted(Path("../run").glob("*.json"))] == [1, 2]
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
    assert [nshenv.load(name).schema_version for name in ("a.ckpt", "b.ckpt")] == [1, 2]


@pytest.mark.filterwarnings("ignore")
def test_its_pickles_open_whole(repo, old):
    old("""
        import pickle, torch, nshenv, nshenv.lightning
        record = nshenv.EnvironmentConfig.from_current_environment(seed=1)
        nshenv.save(record, "../record.json")
        nshenv.write_lock("../old.lock")
        torch.save({"record": record}, "../record.pt")
        callback = nshenv.lightning.EnvironmentDumpCallback("run.json", lock="../old.lock", ignore="seed")
        changes = nshenv.diff(record, record.model_copy(update={"seed": 2}))
        with open("../all.pickle", "wb") as file:
            pickle.dump((record, changes, callback), file)
    """)
    record, changes, callback = pickle.loads(Path("../all.pickle").read_bytes())
    assert record == nshenv.load("../record.json") == nshenv.load("../record.pt")
    assert record == torch.load("../record.pt", weights_only=True)["record"]
    assert (record.hardware.cpu_instruction_sets, record.subclass_fields) == (None, None)
    assert record.model_dump_json() == nshenv.load("../record.json").model_dump_json()
    assert "[numerics] seed: 1 -> 2" in str(changes)
    assert isinstance(callback, EnvironmentDumpCallback)
    make_trainer(callback, default_root_dir="../run").fit(Tiny())
    assert nshenv.load("../run/run.json").model.name == "Tiny"


@pytest.mark.slow
def test_a_submitit_job_that_it_queued_runs_and_is_still_guarded(repo, tmp_path, old):
    old("""
        import operator, submitit, nshenv.submitit
        assert nshenv.submitit.submit(submitit.LocalExecutor("../logs"), operator.mul, 6, 7).result() == 42
    """)
    (submitted,) = Path("../logs").glob("*_submitted.pkl")
    code = f"import pickle; print(pickle.load(open({str(submitted)!r}, 'rb')).result())"
    job = {"SUBMITIT_EXECUTOR": "local", "SUBMITIT_LOCAL_JOB_ID": submitted.name.partition("_")[0]}
    assert python(code, env=job) == "42"
    job["PYTHONPATH"] = dist_info(tmp_path / "site", "late", "1.0").parent
    assert "python_packages.late.version" in run(sys.executable, "-c", code, env=job, status=1).stderr


SURFACE = """
    import importlib, inspect, json, pydantic, typer, nshenv
    try:
        from nshenv._cli.app import app
    except ImportError:
        from nshenv._cli.commands import app
    from nshenv._compare.changes import Change, Diff
    from nshenv._reproduce.restore import Restored

    def parameters(function):
        found = list(inspect.signature(function).parameters.values())
        return {
            item.name: [item.kind.name, None if item.kind >= item.KEYWORD_ONLY else index, repr(item.default)]
            for index, item in enumerate(found)
        }

    things = {cls.__name__: cls for cls in (Change, Diff, Restored)}
    for name in ("nshenv", "nshenv.cluster", "nshenv.lightning", "nshenv.submitit"):
        module = importlib.import_module(name)
        things |= {f"{name}.{item}": getattr(module, item) for item in module.__all__}
    surface = {}
    for name, thing in things.items():
        if isinstance(thing, type) and issubclass(thing, pydantic.BaseModel):
            surface[name] = {field: repr(info.default) for field, info in thing.model_fields.items()}
        else:
            surface[name] = {} if isinstance(thing, type) and issubclass(thing, Exception) else parameters(thing)
        for member in dir(thing) if isinstance(thing, type) else ():
            value = getattr(thing, member, None)
            if member[0] != "_" and isinstance(value, property):
                surface[f"{name}.{member}"] = {}
            elif member[0] != "_" and str(getattr(value, "__module__", "")).startswith("nsh") and callable(value):
                surface[f"{name}.{member}"] = parameters(value)
    for name, command in typer.main.get_command(app).commands.items():
        spellings = [(text, item) for item in command.params for text in (*item.opts, *item.secondary_opts)]
        surface[f"nshenv {name}"] = {text: [str(item.default), item.nargs, item.required] for text, item in spellings}
    print(json.dumps(surface))
"""


@pytest.mark.slow
def test_every_name_argument_and_flag_that_it_offered_is_there(old):
    before, now = json.loads(old(SURFACE)), json.loads(python(SURFACE))
    assert "--max-patch-size" in before["nshenv capture"] and "--strict" not in before["nshenv validate"]
    assert "git_root" in before["nshenv.EnvironmentConfig.from_current_environment"]
    for name, parts in before.items():
        assert {part: now[name].get(part) for part in parts} == parts, name
        added = [value for part, value in now[name].items() if part not in parts]
        assert not [value for value in added if value[-1] in (True, repr(inspect.Parameter.empty))], name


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
