"""On layouts that are built here as their frameworks' sources write them, and on what lies beneath a root."""

import io
import os
import pickle
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nshenv import NshenvError
from nshenv.cluster import resolve_resume_path
from support import write


def archive(**content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr("archive/data.pkl", pickle.dumps(content, protocol=2))
    return buffer.getvalue()


def inside(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


PT = archive()
SAFETENSORS = (2).to_bytes(8, "little") + b"{}"
DCP = {"__0_0.distcp": "", ".metadata": "N."}
MEGATRON = {**DCP, "common.pt": PT, "metadata.json": "{}"}
TRACKER = "latest_checkpointed_iteration.txt"
MODEL_STATES, ZERO_STATES = "mp_rank_00_model_states.pt", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"
ZERO = {MODEL_STATES: PT, ZERO_STATES: PT}
COMMITTED = {"_CHECKPOINT_METADATA": '{"commit_timestamp_nsecs": 1}', "default/_METADATA": "{}"}
DIFFUSERS = {"unet/diffusion_pytorch_model.safetensors": SAFETENSORS, "random_states_0.pkl": PT}
TITAN = {"model_0.pt": PT, "metadata.pkl": pickle.dumps({})}
NEMO = "gpt--val_loss=0.50-step={}-consumed_samples=8.0"

# A name for a step, a complete save, and changes that each leave step 10 unusable. None removes a file.
LAYOUTS = {
    "diffusers": (
        "checkpoint-{}",
        DIFFUSERS,
        [{"{}/random_states_0.pkl": None}, {"{}/unet/diffusion_pytorch_model.safetensors": SAFETENSORS[:-1]}],
    ),
    "Accelerate with FSDP": (
        "epoch_{}",
        {**inside("pytorch_model_fsdp_0", DCP), **inside("optimizer_0", DCP), "random_states_0.pkl": PT},
        [{"{}/optimizer_0/.metadata": None}],
    ),
    "Hugging Face with DeepSpeed": (
        "checkpoint-{}",
        {
            **inside("global_step1", ZERO),
            "latest": "global_step1",
            "training_args.bin": PT,
            "trainer_state.json": '{"global_step": STEP}',
        },
        [{f"{{}}/global_step1/{ZERO_STATES}": ""}, {"{}/trainer_state.json": None}],
    ),
    "DeepSpeed": (
        "global_step{}",
        ZERO,
        [{f"{{}}/{ZERO_STATES}": ""}, {f"{{}}/{ZERO_STATES}": None}, {"latest": "global_step9"}],
    ),
    "Lightning with DeepSpeed": (
        "epoch=0-step={}.ckpt",
        {**inside("checkpoint", ZERO), "latest": "checkpoint", "zero_to_fp32.py": ""},
        [{"{}/latest": None}, {f"{{}}/checkpoint/{MODEL_STATES}": PT[:-9]}],
    ),
    "Megatron": ("iter_{:07}", MEGATRON, [{TRACKER: "9"}, {"{}/metadata.json": None}]),
    "NeMo, a file": (NEMO + ".ckpt", None, [{NEMO.format(10) + "-unfinished": ""}]),
    "NeMo, a folder": (
        NEMO + "-last",
        {**inside("weights", MEGATRON), "context/io.json": "{}"},
        [{"{}-unfinished": ""}, {"{}/weights/.metadata": None}],
    ),
    "torchtitan": (
        "step-{}",
        TITAN,
        [{"{}/metadata.pkl": None}, {"{}/metadata.pkl": TITAN["metadata.pkl"][:-1]}],
    ),
    "torchtitan with DCP": ("checkpoint/step-{}", DCP, [{"{}/.metadata": None}, {"{}/.metadata.tmp": ""}]),
    "Composer, a file": ("ep0-ba{}-rank0.pt", None, [{"{}": PT[:-9]}]),
    "Composer, a folder": ("ep0-ba{}", DCP, [{"{}/.metadata": None}]),
    "Orbax": ("{}", COMMITTED, [{"{}/_CHECKPOINT_METADATA": '{"commit_timestamp_nsecs": null}'}]),
}


def save(root, name, files, step):
    """Write a checkpoint, which is one file if `files` is None, and return its path."""
    path = Path(root, name.format(step))
    if files is None:
        return write(path.parent, {path.name: PT}) / path.name
    texts = {name: text.replace("STEP", str(step)) for name, text in files.items() if isinstance(text, str)}
    return write(path, files | texts)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_complete_save_is_resumed_and_an_unfinished_one_is_skipped(layout):
    name, files, changes = LAYOUTS[layout]
    for number, change in enumerate(changes):
        root = Path(f"run{number}")
        newer, older = save(root, name, files, 10), save(root, name, files, 9)
        assert resolve_resume_path(root, strict=True) == newer
        for pattern, content in change.items():
            changed = pattern.format(name.format(10))
            (root / changed).unlink() if content is None else write(root, {changed: content})
        assert resolve_resume_path(root, strict=True) == older, change


def test_megatrons_folders_per_rank_count_once_the_tracker_has_reached_them():
    write(".", {f"iter_0000{step}/mp_rank_00/model_optim_rng.pt": PT for step in (100, 200)})
    with pytest.raises(NshenvError, match="none is complete"):
        resolve_resume_path(".")
    for step in (100, 200):
        write(".", {TRACKER: f"{step}\n"})
        assert resolve_resume_path(".") == Path(f"iter_0000{step}")


def test_deepspeed_does_not_go_past_a_damaged_latest():
    for step in (1, 2, 3):
        save(".", "global_step{}", ZERO, step)
    write(".", {"latest": "global_step2", f"global_step2/{MODEL_STATES}": ""})
    assert resolve_resume_path(".") == Path("global_step1")


def test_lightnings_last_with_deepspeed_is_ranked_by_the_step_inside():
    for name, step in (("last.ckpt", 7), ("step=5.ckpt", 5)):
        states = archive(module=list(range(100)), global_step=step)
        write(name, {f"checkpoint/{MODEL_STATES}": states, "latest": "checkpoint"})
    assert resolve_resume_path(".") == Path("last.ckpt")


@pytest.mark.parametrize(
    ("name", "secondary"),
    [
        ("a--step=1.ckpt", "a--step=1-EMA.ckpt"),
        ("ep0-ba1-rank0.pt", "ep0-ba1-rank1.pt"),
        ("ep0-ba1-rank0.pt", "latest-rank0.pt"),
    ],
)
def test_a_secondary_file_is_neither_resumed_nor_taken_for_nothing(name, secondary):
    write(".", {name: PT, secondary: PT})
    assert resolve_resume_path(".") == Path(name)
    os.remove(name)
    with pytest.raises(NshenvError, match="none is complete"):
        resolve_resume_path(".", strict=True)


def test_orbaxs_temporary_folder_is_skipped():
    write(".", inside("1", COMMITTED) | inside("2.orbax-checkpoint-tmp", COMMITTED))
    assert resolve_resume_path(".") == Path("1")


@pytest.mark.parametrize("home", ["checkpoints", "version_0/checkpoints"])
def test_one_runs_checkpoints_are_found_from_its_root(home):
    write(".", {f"{home}/step_1.pt": PT, "version_0/model.pt": PT, "samples/step_5/a.png": ""})
    assert resolve_resume_path(".", strict=True) == Path(home, "step_1.pt")


def test_a_callers_own_test_applies_beneath_the_root_and_links_are_followed():
    write("scratch", {"model-9.pt": "", "model-10.pt": ""})
    os.mkdir("run")
    os.symlink("../scratch", "run/checkpoints")
    os.symlink("..", "run/up")
    assert resolve_resume_path("run", is_complete=Path.is_file) == Path("run/checkpoints/model-10.pt")


@pytest.mark.parametrize(
    "names",
    [
        ["version_0/checkpoints/last.ckpt", "version_1/checkpoints/last.ckpt"],
        ["another_run/checkpoints/last.ckpt"],
        ["lr=0.1/epoch=0-step=1.ckpt", "lr=0.2/epoch=0-step=2.ckpt"],
        ["train/last.ckpt"],
    ],
)
def test_no_run_is_guessed_at(names):
    write(".", dict.fromkeys(names, PT))
    with pytest.raises(NshenvError, match="name the folder of the run") as raised:
        resolve_resume_path(".", strict=True)
    assert all(os.path.dirname(name) in str(raised.value) for name in names)


def test_a_search_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr("nshenv.cluster._resume.search.MOST_ENTRIES", 3)
    write(".", {f"data/{name}/a.png": "" for name in "abcd"})
    with pytest.raises(NshenvError, match="too large to search"):
        resolve_resume_path(".", strict=True)


def test_a_stalled_mount_beneath_the_root_is_refused(dead_mount, monkeypatch):
    monkeypatch.setattr("nshenv.cluster._resume.PATIENCE", 0.1)
    os.symlink(dead_mount / "x", "checkpoints")
    with pytest.raises(NshenvError, match="cannot look for checkpoints"):
        resolve_resume_path(".")


FOLDERS = [
    "checkpoints",
    "version_0",
    "lightning_logs",
    "0",
    "100",
    "run_1",
    "base",
    "val",
    "epoch=0-val",
    "lr=0.1",
    ".hidden",
    "wandb",
]
OTHER_FILES = [
    "environment.json",
    "environment_v1.json",
    "environment.patch",
    "environment.code.zip",
    "requirements_frozen.txt",
    "config.yaml",
    "model.yaml",
    "checkpoint.py",
    "train.log",
    "step_100.log",
    "slurm-12.out",
    "metrics.csv",
    "12_0_result.pkl",
    "12_submitted.pkl",
    "events.out.tfevents.1.node.2.0",
]
CHECKPOINT_FILES = [
    "last.ckpt",
    "loss=0.5.ckpt",
    "a-EMA.ckpt",
    "last.pt",
    "best.pth",
    "model.pt",
    "step_1.pt",
    "checkpoint.pth.tar",
    "G_1000.pth",
    "vit_base_epoch3.pt",
    "model.safetensors",
    "pytorch_model.bin",
    "optimizer.pt",
    ".metadata",
    "__0_0.distcp",
    "a.nemo",
    "trainer_state.json",
    "random_states_0.pkl",
    "mp_rank_00_model_states.pt",
    "ep0-ba1-rank0.pt",
    "_CHECKPOINT_METADATA",
    "model.weights.h5",
    "ckpt-1.index",
    "checkpoint-5/config.json",
]


def paths_of(names):
    folders = st.lists(st.sampled_from(FOLDERS), max_size=3)
    return st.builds(lambda parts, name: os.path.join(*parts, name), folders, st.sampled_from(names))


@pytest.mark.slow
@given(st.lists(paths_of(OTHER_FILES), max_size=4), paths_of(CHECKPOINT_FILES), st.sampled_from([b"", PT]))
def test_only_a_folder_with_nothing_like_a_checkpoint_is_nothing_to_resume(others, checkpoint, content):
    root = write(tempfile.mkdtemp(dir="."), dict.fromkeys(others, ""))
    assert resolve_resume_path(root, strict=True) is None
    write(root, {checkpoint: content})
    try:
        found = resolve_resume_path(root, strict=True)
    except NshenvError:
        return
    assert (found, content) == (root / checkpoint, PT)
