"""`nshenv run` on unedited code that uses real frameworks and launchers."""

import re
import sys
from pathlib import Path

import pytest

import nshenv
from support import BIN, changed, cli, run, skip_for_want_of, wait_for, write
from watching import watched

QUIET = {"HF_HUB_DISABLE_TELEMETRY": 1, "HF_HUB_DISABLE_PROGRESS_BARS": 1, "DO_NOT_TRACK": 1}


@pytest.mark.network
def test_hugging_faces_trainer_and_the_models_revision(repo):
    script = """
        import sys, torch
        from huggingface_hub import try_to_load_from_cache
        from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
        try:
            model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=1)
        except OSError:
            sys.exit(77)
        rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 2
        arguments = TrainingArguments("out", max_steps=1, seed=7, report_to=[], save_strategy="no", optim="sgd")
        Trainer(model, arguments, train_dataset=rows).train()
        print(try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors").split("/")[-2])
    """
    record, finished = watched(script=script, env=QUIET, status=None)
    if finished.returncode == 77:
        skip_for_want_of("distilbert/distilgpt2")
    revision = finished.stdout.split()[-1]
    assert re.fullmatch("[0-9a-f]{40}", revision)
    assert {name: item.revision for name, item in record.inputs.items()} == {
        "hf://distilbert/distilgpt2": revision
    }
    assert {"transformers", "accelerate", "torch"} <= set(
        record.run.packages
    ) and "ruff" not in record.run.packages
    assert (record.run.torch_seed, list(record.run.sources), record.run.edited_files) == (7, ["train.py"], {})
    assert (record.problems, record.run.unseen) == ([], [])


@pytest.mark.slow
def test_a_hydra_app(repo):
    script = """
        import hydra
        @hydra.main(config_path="conf", config_name="main", version_base=None)
        def main(config):
            open("result.txt", "w").write(str(config.model.width))
        main()
    """
    write(repo, {"conf/main.yaml": "defaults: [_self_, {model: small}]\nlr: 1"})
    write(repo, {"conf/model/small.yaml": "width: 1", "conf/model/large.yaml": "width: 2"})
    runs = {"a": "lr=1", "b": "lr=1", "c": "model=large"}
    first, second, third = (
        watched(value, "hydra.job.chdir=true", script=script, folder=f"../{name}")[0]
        for name, value in runs.items()
    )
    assert list(first.inputs) == [
        "conf/main.yaml",
        "conf/model/small.yaml",
    ] and first.run.written_folders == ["outputs"]
    assert not nshenv.diff(first, second)
    assert {"run.arguments.model", "inputs.conf/model/large.yaml.sha256"} <= set(
        changed(nshenv.diff(first, third))
    )


DISTRIBUTED = """
    import os, torch
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 2
        def __getitem__(self, index):
            return len(open(f"rank{rank}-row{index}.txt").read())
    torch.manual_seed(5)
    torch.backends.cudnn.benchmark = True
    rank = os.environ["RANK"]
    list(torch.utils.data.DataLoader(Rows(), num_workers=2, multiprocessing_context="fork"))
"""
REQUEUED = """
    import multiprocessing, os, pathlib, time
    rank = os.environ["SLURM_PROCID"]
    with multiprocessing.get_context("fork").Pool(2) as workers:
        workers.map(pathlib.Path.read_text, [pathlib.Path(f"rank{rank}-row{row}.txt") for row in range(2)])
    if "SLURM_RESTART_COUNT" not in os.environ:
        pathlib.Path(f"../ready{rank}").touch()
        time.sleep(600)
"""
ROWS = [f"rank{rank}-row{row}.txt" for rank in range(2) for row in range(2)]


@pytest.mark.torch
@pytest.mark.parametrize("order", ["around", "within"])
def test_a_two_process_torchrun_with_loader_workers_gives_one_record(repo, order):
    write(repo, dict.fromkeys(ROWS, "1") | {"train.py": DISTRIBUTED})
    torchrun = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=19631"]
    ours = [BIN / "nshenv", "run", "-o", "../run", "--"]
    run(
        *([*ours, *torchrun] if order == "around" else [*torchrun, "--no-python", *ours, sys.executable]),
        "train.py",
    )
    assert sorted(
        path.name for path in Path("../run").iterdir() if path.suffix not in (".patch", ".zip")
    ) == [
        "environment.json",
        "requirements_frozen.txt",
    ]
    record = nshenv.load("../run/environment.json")
    assert (list(record.inputs), record.run.unseen, record.run.arguments) == (
        ROWS,
        [],
        {"program": "train.py"},
    )
    assert (record.run.world_size, record.launcher.rank, record.run.torch_seed) == (2, 0, 5)
    assert record.torch.cudnn_benchmark and record.run.peak_memory > 100 << 20


@pytest.mark.parametrize("command", ["{run} srun {python}", "srun {run} {python}"])
def test_a_two_node_job_that_is_requeued_has_one_record_per_attempt(repo, slurm, command):
    write(repo, dict.fromkeys(ROWS, "1") | {"train.py": REQUEUED})
    line = command.format(run=f"{BIN}/nshenv run -o ../run --on-drift error --", python=sys.executable)
    job = slurm.submit(f"exec {line} train.py", "-N2", "--ntasks=2", "--requeue")
    wait_for(lambda: Path("../ready0").exists() and Path("../ready1").exists())
    run("scontrol", "requeue", job)
    slurm.hurry(job)
    assert "drifted" not in slurm.finish(job)
    first, second = map(nshenv.load, sorted(Path("../run").glob("*.json")))
    assert (first.slurm.restart_count or 0, second.slurm.restart_count) == (0, 1)
    assert first.run.exit_code != 0 and (second.run.exit_code, second.run.world_size, second.run.unseen) == (
        0,
        2,
        [],
    )
    assert list(second.inputs) == ROWS


@pytest.mark.torch
def test_show_says_what_could_keep_a_run_from_repeating(repo):
    record = watched(script="import torch; torch.save(torch.rand(1), '../weights.pt')")[0]
    assert record.run.written_folders == [str(repo.parent)]
    shown = cli("show", "../run").stdout
    assert all(
        text in shown
        for text in ("train.py", "exit 0", "torch was never seeded", "PYTHONHASHSEED", "not pushed")
    )
    assert "run.torch_seed" in record.not_recorded


@pytest.mark.slow
@pytest.mark.parametrize(("early", "late"), ["01", "10"])
def test_ranks_that_never_run_at_one_time_give_one_whole_record(repo, early, late):
    write(repo, {"in0": "0", "in1": "1", "job.sh": "cp in$RANK out$RANK"})
    watch = f"{BIN}/nshenv run -o ../run -- sh job.sh"
    afterwards = f"until [ -e out{early} ]; do sleep 0.1; done; sleep 0.5; RANK={late} {watch}"
    run("sh", "-c", f"RANK={early} {watch} & {afterwards}; wait", env={"WORLD_SIZE": 2})
    record = nshenv.load("../run")
    assert {"in0", "in1"} <= set(record.inputs) and list(record.run.outputs) == ["out0", "out1"]
    assert (record.run.unseen, list(Path("../run").glob(".watch*"))) == ([], [])


@pytest.mark.slow
def test_a_rank_whose_log_was_taken_for_a_leftover_is_said_to_be_missing(repo):
    watch = f"{BIN}/nshenv run -o ../run --"
    second = f"RANK=1 {watch} sh -c 'touch ../began; until [ -e ../go ]; do sleep 0.1; done'"
    ageing = "until [ -e ../began ]; do sleep 0.1; done; touch -d '1 hour ago' ../run/.watch*/.git/*"
    run("sh", "-c", f"{second} & {ageing}; RANK=0 {watch} touch ../go; wait", env={"WORLD_SIZE": 2})
    assert "only 1 of its 2 ranks were watched to their end" in nshenv.load("../run").run.unseen
