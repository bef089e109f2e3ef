"""Runs that wandb, mlflow and sacred really wrote."""

import json
import os
import shutil
from pathlib import Path

import pytest

import nshenv
from nshenv import EnvironmentConfig
from support import DATA, UV, changed, cli, commit, git, pyproject, run, write

TOOLS = DATA / "tools"
MLFLOW = next(path.parent for path in TOOLS.glob("mlruns/0/*/params"))
COMMIT = "948d544a8d4963a0e0af536dacaf63d5789a7498"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "main_file", "params", "package"),
    [
        ("wandb-0.19", "files/wandb-metadata.json", {"hf_token": "***", "lr": 0.1, "model.width": 8}, "six"),
        ("sacred/1", "run.json", {"lr": 0.2, "model.width": 8, "seed": 402816059, "shape": [1, 2]}, "numpy"),
        (
            MLFLOW,
            "meta.yaml",
            {"flag": True, "layers": [1, 2], "lr": 0.1, "model/width": 8, "name": "small", "none": None},
            "pandas",
        ),
    ],
    ids=["wandb", "sacred", "mlflow"],
)
def test_a_run_is_read_from_its_folder_or_its_main_file(folder, main_file, params, package):
    record = nshenv.load(TOOLS / folder)
    assert record == nshenv.load(TOOLS / folder / main_file)
    assert (record.params, record.python_version, record.git.commit_hash) == (params, "3.11.7", COMMIT)
    assert f"{record.captured_at:%F %H %z}" == "2026-12-26 08 +0000"
    packages = {name: {"version": item.version} for name, item in record.python_packages.items()}
    fields = {
        "schema_version": 2,
        "python_version": "3.11.7 (main)",
        "python_implementation": "CPython",
        "seed": 1,
    }
    fields |= {"linux": {"system": "Linux", "machine": "x86_64", "libc": "glibc 2.36"}, "params": params}
    fields |= {"git": {"commit_hash": COMMIT, "changes_sha256": "a" * 64}, "hardware": {"gpu_count": 1}}
    same = EnvironmentConfig(**fields, python_packages=packages)
    assert changed(nshenv.diff(TOOLS / folder, same)) == {}
    nshenv.check(TOOLS / folder, same)
    other = EnvironmentConfig(**fields, python_packages=packages | {package: {"version": "0.1"}})
    other.params = params | {"lr": 3}
    assert list(changed(nshenv.diff(record, other))) == [f"python_packages.{package}.version", "params.lr"]
    more = EnvironmentConfig(**fields, python_packages=packages | {"late": {"version": "1"}})
    assert bool(nshenv.diff(more, record)) == (package == "six")
    assert COMMIT[:12] in cli("show", ".", cwd=TOOLS / folder).stdout
    cli("diff", ".", TOOLS / folder, cwd=TOOLS / folder)


def test_a_wandb_run_without_metadata_says_so_and_gives_its_packages():
    finished = cli("show", TOOLS / "wandb-0.32", "--format", "json")
    assert "has no wandb-metadata.json" in finished.stderr
    assert json.loads(finished.stdout)["python_packages"]["wandb"]["version"] == "0.32.0"
    assert "params" in str(nshenv.diff(TOOLS / "wandb-0.32", TOOLS / "wandb-0.19").not_compared)


def test_a_wandb_run_with_a_patch_differs_from_a_clean_checkout():
    clean = EnvironmentConfig(schema_version=2, git={"commit_hash": COMMIT, "is_dirty": False})
    assert changed(nshenv.diff(TOOLS / "wandb-0.19", clean, only="code")) == {"git.is_dirty": [True, False]}


def test_mlflow_parameters_that_are_spelled_apart_stay_apart():
    for name in ("1.1", "1.10"):
        write(shutil.copytree(MLFLOW, name), {"params/lr": name})
    assert changed(nshenv.diff("1.1", "1.10")) == {"params.lr": [1.1, "1.10"]}


def test_ls_lists_them_beside_our_own_runs_and_marks_a_failed_one(repo):
    runs = Path(shutil.copytree(TOOLS, "../runs"))
    nshenv.record_run(runs / "ours", params={"lr": 0.5})
    meta = runs / MLFLOW.relative_to(TOOLS) / "meta.yaml"
    meta.write_text(meta.read_text().replace("status: 3", "status: 4"))
    shutil.copytree(runs / "wandb-0.19", runs / "wandb-cut")
    write(runs, {"wandb-cut/files/wandb-metadata.json": '{"os": "Lin'})
    assert [(Path(row["run"]).name, row["status"], row["params.lr"]) for row in nshenv.list_runs(runs)] == [
        (MLFLOW.name, "failed", 0.1),
        ("ours", "recorded", 0.5),
        ("1", "ok", 0.2),
        ("wandb-0.19", "recorded", 0.1),
        ("wandb-0.32", "recorded", None),
        ("wandb-cut", "damaged", None),
        ("wandb-offline", "recorded", 0.01),
    ]


def test_two_wandb_runs_differ_by_their_patches_and_gpus():
    shutil.copytree(TOOLS / "wandb-0.19", "other")
    assert not nshenv.diff(TOOLS / "wandb-0.19", "other")
    os.remove("other/files/diff.patch")
    assert list(changed(nshenv.diff(TOOLS / "wandb-0.19", "other"))) == ["git.partial_changes_sha256"]
    metadata = json.loads(Path("other/files/wandb-metadata.json").read_text())
    metadata["gpu_nvidia"] = [{"name": "NVIDIA L4", "memoryTotal": "24152899584"}]
    gpu = nshenv.load(write(".", {"alone.json": json.dumps(metadata)}) / "alone.json").hardware.gpus[0]
    assert (gpu.name, gpu.total_memory) == ("NVIDIA L4", 24152899584)


@pytest.mark.network
def test_restore_takes_a_wandb_run_and_asks_no_index_for_the_project(repo, tmp_path):
    os.environ["PATH"] += os.pathsep + os.path.dirname(UV)
    project = pyproject("idna") + '\n        [tool.setuptools]\n        py-modules = ["net"]'
    script = "import net, six, sys; print(net.x, six.__version__, *sys.argv[1:])"
    head = commit(repo, {"net.py": "x = 1\n", "w.py": script, "pyproject.toml": project})
    files = Path(shutil.copytree(TOOLS / "wandb-0.19", tmp_path / "run")) / "files"
    git(tmp_path, "clone", "--bare", repo, "remote.git")
    metadata = json.loads((files / "wandb-metadata.json").read_text())
    metadata |= {"git": {"commit": head, "remote": str(tmp_path / "remote.git")}}
    metadata |= {"python": EnvironmentConfig.from_current_environment().python_version.split()[0]}
    write(
        files,
        {"wandb-metadata.json": json.dumps(metadata), "requirements.txt": "six==1.16.0\nidna==1.0\nsix==1.0"},
    )
    restored = nshenv.restore("../run", "../back")
    assert restored.matches and "tracked files only" in restored.notes[0]
    assert run(*restored.argv, cwd=restored.cwd).stdout == "2 1.16.0 --lr 0.1\n"
    assert "No module named" in run(restored.venv / "bin/python", "-c", "import idna", status=1).stderr
    assert "-x = 2\n+x = 1" in cli("diff", "--code", "../run", status=1).stdout

    write(files, {"wandb-metadata.json": json.dumps(metadata).replace("w.py", "untracked.py")})
    assert (
        "untracked.py was not tracked"
        in cli("restore", "../run", "../b", "-y", "--code-only", status=1).stderr
    )
    shutil.rmtree(files / "code")
    os.remove(files / "diff.patch")
    assert (
        "may have had uncommitted" in cli("restore", "../run", "../c", "-y", "--code-only", status=1).stderr
    )


def test_an_older_wandb_names_one_gpu_and_counts_them():
    metadata = json.loads((TOOLS / "wandb-0.19/files/wandb-metadata.json").read_text())
    for name in ("TITAN RTX", "Tesla T4"):
        write(name, {"wandb-metadata.json": json.dumps(metadata | {"gpu": name, "gpu_count": 4})})
    assert nshenv.load("TITAN RTX").hardware.gpu_count == 4
    assert changed(nshenv.diff("TITAN RTX", "Tesla T4")) == {
        "hardware.gpus.0.name": ["TITAN RTX", "Tesla T4"]
    }


def test_wandbs_numbers_without_a_point_are_numbers():
    config = 'lr: {value: 1e-05}\nsteps: {value: [1e+06]}\ntext: {value: "1e-05"}\nid: {value: 12e45678}\n'
    write(shutil.copytree(TOOLS / "wandb-0.19", "run"), {"files/config.yaml": config})
    assert nshenv.load("run").params == {"lr": 1e-5, "steps": [1e6], "text": "1e-05", "id": "12e45678"}


def test_a_wandb_run_that_ended_before_its_metadata_gives_its_config():
    write("run", {"run-a.wandb": "", "files/config.yaml": "lr: {value: 0.1}"})
    assert nshenv.load("run").params == {"lr": 0.1}


def test_a_run_whose_main_file_was_left_empty_is_listed_as_damaged():
    write(shutil.copytree(MLFLOW, "mlflow"), {"meta.yaml": ""})
    write(shutil.copytree(TOOLS / "sacred/1", "sacred"), {"run.json": "", "cout.txt": ""})
    assert [row["status"] for row in nshenv.list_runs(".")] == ["damaged", "damaged"]
