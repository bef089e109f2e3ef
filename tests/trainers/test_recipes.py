"""The manual's recipes for Hydra and Accelerate, with the real tools."""

import json
import sys
from pathlib import Path

import pytest

import nshenv
from support import BIN, PROJECT, Venv, changed, cli, commit, run, write

pytestmark = pytest.mark.slow

HYDRA_APP = """
    import pathlib, hydra, nshenv
    from hydra.core.hydra_config import HydraConfig

    @hydra.main(config_path="conf", config_name="main", version_base=None)
    def main(config):
        folder = pathlib.Path(HydraConfig.get().runtime.output_dir)
        with nshenv.watch(folder, params=config, outputs=[folder / "result.txt"]):
            (folder / "result.txt").write_text(str(config.lr * config.width))
            print("trained with", config.lr)

    if __name__ == "__main__":
        main()
"""
FILES = {
    "train.py": HYDRA_APP,
    "conf/main.yaml": "lr: 1\nwidth: 2",
    "conf/wide.yaml": "lr: 1\nwidth: 5\nhydra: {mode: MULTIRUN, sweeper: {params: {lr: '3,4'}}}",
    ".gitignore": "multirun\noutputs\n__pycache__",
}


def jobs():
    return sorted(path.parent for path in Path().rglob("environment.json"))


def test_rerun_repeats_one_job_of_a_sweep(repo, tmp_path):
    venv = Venv(tmp_path / "venv").install("hydra-core", PROJECT)
    commit(repo, FILES)
    run(venv.python, "train.py", "-m", "lr=1,3", "hydra.job.chdir=true")
    first, second = jobs()
    assert nshenv.load(second / "environment.json").argv == ["train.py", "lr=3", "hydra.job.chdir=true"]
    assert nshenv.diff(first, second).results == "different"
    assert changed(nshenv.diff(first, second, ignore="results")) == {
        "params.lr": [1, 3],
        "run.arguments.lr": ["1", "3"],
    }
    again = cli("rerun", second, "../again", "--yes").stdout
    assert again.count("trained with") == 1 and "trained with 3" in again
    assert "The run repeated" in again and "1 output" in again


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        (["lr=7", "--config-name", "main"], 1),
        (["-cn", "wide", "hydra.sweep.subdir=rate_${lr}"], 2),
        (["--multirun", "lr=5,6", "hydra/launcher=submitit_local", "hydra.launcher.timeout_min=5"], 2),
    ],
    ids=["one run", "a sweep that its config asks for", "a launcher"],
)
def test_a_jobs_command_runs_that_job_alone_and_into_its_folder(repo, arguments, count):
    commit(repo, FILES)
    run(sys.executable, "train.py", *arguments)
    assert len(jobs()) == count
    folder = jobs()[-1]
    record, result = nshenv.load(folder / "environment.json"), (folder / "result.txt").read_text()
    (folder / "result.txt").unlink()
    assert run(*record.run.command, cwd=record.run.cwd).stdout == f"trained with {record.params['lr']}\n"
    assert (folder / "result.txt").read_text() == result and len(jobs()) == count


@pytest.mark.torch
def test_accelerate_writes_one_record_and_keeps_it_in_each_checkpoint(repo):
    script = """
        import nshenv, torch
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=True)
        with nshenv.watch("../run", params={"lr": 0.1}, on_drift="error") as record:
            model = accelerator.prepare(torch.nn.Linear(2, 1))
            open(f"rank{accelerator.process_index}.txt").read()
            accelerator.save_state("../run/checkpoint-1")
            if record is not None:
                nshenv.save(record, "../run/checkpoint-1/environment.json")
        accelerator.end_training()
    """
    write(repo, {"train.py": script, "rank0.txt": "", "rank1.txt": ""})
    run(BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=19642", "train.py")
    (row,) = json.loads(cli("ls", "../run", "--format", "json", "--column", "lr,run.world_size").stdout)
    assert (row["status"], row["lr"], row["run.world_size"]) == ("ok", 0.1, 2)
    assert list(nshenv.load("../run/environment.json").inputs) == ["rank0.txt", "rank1.txt"]
    assert nshenv.load("../run/checkpoint-1/environment.json").params == {"lr": 0.1}
