"""The callback in Hugging Face's real `Trainer`."""

import argparse
import gc
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
    get_scheduler,
)

import nshenv
from nshenv._probes import hugging_face
from nshenv.cluster import resolve_resume_path
from nshenv.transformers import EnvironmentDumpCallback
from support import BIN, changed, cli, dist_info, problems, run, skip_for_want_of, write

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.torch]

MODEL = "distilbert/distilgpt2"
ROWS = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
QUICK = {"report_to": [], "optim": "sgd", "save_steps": 1, "use_cpu": True, "disable_tqdm": True}


@pytest.fixture(scope="module")
def snapshot():
    """The folder of the model in the Hugging Face cache."""
    from huggingface_hub import constants, try_to_load_from_cache

    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        AutoModelForCausalLM.from_pretrained(MODEL, n_layer=1)
    except OSError:
        skip_for_want_of(MODEL)
    return Path(try_to_load_from_cache(MODEL, "config.json")).parent


def tiny():
    return GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16, n_positions=8))


def train(callback, folder="out", *, model=None, resume=None, rows=ROWS, optimizers=(None, None), **options):
    gc.freeze()  # Accelerate collects garbage in each training.
    arguments = TrainingArguments(folder, **{**QUICK, "max_steps": 1, **options})
    trainer = Trainer(
        model or tiny(), arguments, train_dataset=rows, callbacks=[callback], optimizers=optimizers
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def test_a_fit_records_its_arguments_seed_and_the_models_revision(repo, snapshot, caplog):
    model = AutoModelForCausalLM.from_pretrained(MODEL, n_layer=1)
    before = dict(os.environ)
    train(
        EnvironmentDumpCallback(), "../out", model=model, seed=7, learning_rate=0.25, hub_token="abcd1234efgh"
    )
    record = nshenv.load("../out/environment.json")
    assert (record.seed, record.params["learning_rate"], record.params["model.n_layer"]) == (7, 0.25, 1)
    assert {name: item.revision for name, item in record.inputs.items()} == {f"hf://{MODEL}": snapshot.name}
    assert (record.model.name, record.run.exit_code, record.problems) == ("GPT2LMHeadModel", 0, [])
    assert "transformers" in record.run.packages and "NSHENV_WATCH" not in os.environ.keys() - before.keys()
    assert "abcd1234efgh" not in Path("../out/environment.json").read_text()
    assert nshenv.load("../out/checkpoint-1/environment.json").captured_at == record.captured_at
    assert resolve_resume_path("../out", strict=True).name == "checkpoint-1"
    assert [row["run"] for row in nshenv.list_runs("../out")] == ["../out"]
    assert "revision" not in caplog.text


def test_only_the_arguments_that_matter_differ(tmp_path):
    for folder, rate in {"a": 0.1, "b": 0.1, "c": 0.3}.items():
        train(EnvironmentDumpCallback(), folder, learning_rate=rate, run_name=folder)
    same = nshenv.diff("a", "b", ignore="results")  # The model is built with no seed.
    assert same.verdict == "unknown" and "before training began" in str(same)
    assert changed(nshenv.diff("a/checkpoint-1", "c/checkpoint-1")) == {"params.learning_rate": [0.1, 0.3]}


def test_what_the_trainer_is_given_beside_its_arguments_differs_too():
    def difference(folder, model, rate=0.1, warm_up=0):
        optimizer = torch.optim.SGD(model.parameters(), lr=rate)
        scheduler = get_scheduler("cosine", optimizer, warm_up, 1)
        train(EnvironmentDumpCallback(watch=False), folder, model=model, optimizers=(optimizer, scheduler))
        return changed(nshenv.diff("first", folder))

    assert difference("first", tiny()) == {}
    assert difference("rate", tiny(), rate=0.5) == {"params.optimizer.lr": [[0.1], [0.5]]}
    assert difference("warm", tiny(), warm_up=3) == {"params.scheduler.num_warmup_steps": [None, 3]}
    model = tiny().to(torch.bfloat16)
    model.set_attn_implementation("eager")
    model.transformer.wpe.requires_grad_(False)
    assert difference("model", model) == {
        "params.model.attn_implementation": ["sdpa", "eager"],
        "params.model.dtype": ["float32", "bfloat16"],
        "params.model.frozen": [[], ["transformer.wpe.weight"]],
    }


def test_a_resume_from_the_saved_model_is_no_drift_and_check_takes_the_folders(caplog):
    options = {"max_steps": 3, "optim": "adamw_torch"}
    train(EnvironmentDumpCallback(), **options)
    model = AutoModelForCausalLM.from_pretrained("out/checkpoint-2")
    train(EnvironmentDumpCallback(), model=model, resume="out/checkpoint-2", hub_token="abcd1234", **options)
    assert not nshenv.diff("out/environment.json", "out/environment_v1.json", only="params")
    for folder in ("out", "out/checkpoint-1"):
        with pytest.raises(nshenv.MismatchError, match="python_version"):
            nshenv.check(folder, nshenv.EnvironmentConfig(python_version="3.9.0"), only="python")


def test_the_users_parameters_and_inputs_join_the_trainers(repo):
    write(repo, {"rows.csv": "1"})
    tiny().save_pretrained("base")
    callback = EnvironmentDumpCallback(
        params=argparse.Namespace(split="v2"), inputs="rows.csv", git_root=repo, seed=3
    )
    train(callback, model=AutoModelForCausalLM.from_pretrained("base"))
    record = nshenv.load("out/environment.json")
    assert (record.params["split"], record.params["max_steps"], record.seed) == ("v2", 1, 3)
    assert {"base", "rows.csv"} <= set(record.inputs) and record.inputs["base"].sha256
    assert record.run.unseen == []


def test_the_revision_is_the_one_that_was_loaded_or_is_said_to_be_unknown(tmp_path, monkeypatch, caplog):
    folder = tmp_path / "cache/models--lab--net"
    for letter in "ab":
        tiny().save_pretrained(folder / "snapshots" / (letter * 40))
    write(folder, {"refs/main": "b" * 40})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder.parent))
    options = {"revision": "a" * 40, "cache_dir": folder.parent, "local_files_only": True}
    model = AutoModelForCausalLM.from_pretrained("lab/net", **options)
    train(EnvironmentDumpCallback(watch=False), "known", model=model)
    assert nshenv.load("known/environment.json").inputs["hf://lab/net"].revision == "a" * 40

    # As when nshenv.transformers is imported after the model was loaded.
    monkeypatch.setattr(hugging_face, "_resolved_folders", set())
    train(EnvironmentDumpCallback(watch=False), "unknown", model=model)
    assert "revision" in problems(nshenv.load("unknown/environment.json"))["inputs.hf://lab/net"]
    assert "The revision of lab/net is unknown" in caplog.text
    assert "inputs.hf://lab/net" in str(nshenv.diff("known", "unknown"))
    shutil.rmtree(folder / "snapshots" / ("b" * 40))
    train(EnvironmentDumpCallback(watch=False), "alone", model=model)
    assert not nshenv.diff("known", "alone") and "taken to be the only one" in caplog.text


def test_a_resume_is_measured_against_its_checkpoint_wherever_that_lies(tmp_path, monkeypatch, caplog):
    train(EnvironmentDumpCallback())
    shutil.move("out/checkpoint-1", "moved")
    options = {"resume": "moved", "max_steps": 2, "restore_callback_states_from_checkpoint": True}
    train(EnvironmentDumpCallback(on_drift="error", ignore="params.max_steps"), "same", **options)
    assert "drifted" not in caplog.text
    monkeypatch.syspath_prepend(dist_info(tmp_path / "site", "late", "1.0").parent)
    with pytest.raises(nshenv.MismatchError, match=r"python_packages\.late\.version"):
        train(EnvironmentDumpCallback(on_drift="error"), "refused", **options)
    assert Path("refused/environment.refused").exists() and not Path("refused/checkpoint-2").exists()
    train(EnvironmentDumpCallback(), "warned", **options)
    assert "python_packages.late.version: (none) -> 1.0" in caplog.text
    with pytest.raises(
        nshenv.MismatchError, match=r"1 significant difference.*\n.*params\.max_steps: 2 -> 3"
    ):
        train(EnvironmentDumpCallback(on_drift="error"), "warned", resume=True, max_steps=3)


def test_a_checkpoint_without_a_record_is_said_to_be_so(caplog):
    Trainer(tiny(), TrainingArguments("out", max_steps=1, **QUICK), train_dataset=ROWS).train()
    train(EnvironmentDumpCallback(on_drift="error"), resume=True, max_steps=2)
    assert "Drift cannot be measured" in caplog.text and Path("out/checkpoint-2/environment.json").exists()


def test_a_training_after_one_that_failed_is_an_attempt_of_its_own():
    with pytest.raises(IndexError):
        train(
            EnvironmentDumpCallback(), rows=[{"input_ids": torch.tensor([99]), "labels": torch.tensor([99])}]
        )
    train(EnvironmentDumpCallback())
    first, second = map(nshenv.load, ("out/environment.json", "out/environment_v1.json"))
    assert (first.run.exit_code, second.run.exit_code) == (None, 0)


SCRIPT = """
    import os, pathlib, sys, torch
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
    from nshenv.transformers import EnvironmentDumpCallback

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 8
        def __getitem__(self, index):
            pathlib.Path(f"rank{os.environ.get('RANK', 0)}.txt").read_text()
            return {"input_ids": torch.arange(8), "labels": torch.arange(8)}

    def train(steps):
        small = {"n_layer": 1, "n_embd": 12, "vocab_size": 16, "ignore_mismatched_sizes": True}
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", local_files_only=True, **small)
        arguments = TrainingArguments(
            "../out", max_steps=steps, save_steps=1, report_to=[], optim="sgd", use_cpu=True,
            per_device_train_batch_size=1,
        )
        callback = EnvironmentDumpCallback(on_drift="error")
        Trainer(model, arguments, train_dataset=Rows(), callbacks=[callback]).train(steps > 1)

    train(1)
    sys.path.append(os.path.abspath("../site"))
    try:
        train(2)
    except Exception as error:
        pathlib.Path(f"../stopped{os.environ['RANK']}").write_text(f"{type(error).__name__}: {error}")
"""


def test_two_processes_write_one_record_and_stop_together(repo, tmp_path, snapshot):
    write(repo, {"train.py": SCRIPT, "rank0.txt": "", "rank1.txt": ""})
    dist_info(tmp_path / "site", "late", "1.0")
    run(BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=19641", "train.py")
    written = sorted(path.name for path in Path("../out").glob("environment*"))
    assert written == ["environment.json", "environment_v1.json", "environment_v1.refused"]
    record = nshenv.load("../out/environment.json")
    assert (record.run.world_size, record.run.exit_code, len(record.run.unseen)) == (2, 0, 1)
    assert list(record.inputs) == [f"hf://{MODEL}", "rank0.txt", "rank1.txt"]
    for rank in range(2):
        message = Path(f"../stopped{rank}").read_text()
        assert message.startswith("MismatchError") and "python_packages.late.version" in message
    assert not Path("../out/checkpoint-2").exists()


def test_an_exception_that_ends_the_program_is_in_the_record(repo, snapshot):
    write(repo, {"train.py": SCRIPT})
    run(sys.executable, "train.py", status=1)
    record = json.loads(cli("show", "../out", "--format", "json").stdout)
    assert (record["run"]["exit_code"], record["run"]["error"][:17]) == (1, "FileNotFoundError")
    assert not [path for path in Path("../out").iterdir() if path.name.startswith(".")]
