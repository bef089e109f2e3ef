"""On what Hugging Face's Trainer, Accelerate, Lightning and DCP really wrote, whole and cut off."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from nshenv import NshenvError
from nshenv.cluster import resolve_resume_path
from support import PROJECT, run, write

pytestmark = pytest.mark.torch

LOGS = "lightning_logs/version_0/checkpoints"
# Each run's older and newer checkpoint, from its root.
SAVES = {
    "trainer": ("checkpoint-1", "checkpoint-2"),
    "trainer-sharded": ("checkpoint-1", "checkpoint-2"),
    "accelerate": ("checkpoints/checkpoint_9", "checkpoints/checkpoint_10"),
    "accelerate-bin": ("checkpoints/checkpoint_9", "checkpoints/checkpoint_10"),
    "lightning": (f"{LOGS}/epoch=0-step=1.ckpt", f"{LOGS}/epoch=0-step=2.ckpt"),
    "lightning-slash": (f"{LOGS}/epoch=0-val/loss=1.00.ckpt", f"{LOGS}/epoch=0-val/loss=0.50.ckpt"),
    "lightning-slashes": (f"{LOGS}/val/loss=1.00-val/acc=0.5.ckpt", f"{LOGS}/val/loss=0.50-val/acc=0.5.ckpt"),
    "dcp": ("step_1", "step_2"),
    "dcp-per-rank": ("step_1", "step_2"),
}
LAST_FILES = {"trainer_state.json", "random_states_0.pkl", ".metadata", "__0.metadata"}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    env = {"PYTHONPATH": os.pathsep.join([str(PROJECT), str(PROJECT / "tests")])}
    env |= {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1}
    run(sys.executable, Path(__file__).with_name("real_checkpoints.py"), cwd=folder, env=env)
    return folder


def in_order_of_writing(checkpoint):
    """Files may share a tick of the clock, so the one that is known to be last is put last."""
    files = list(checkpoint.iterdir()) if checkpoint.is_dir() else [checkpoint]
    return sorted(files, key=lambda file: (file.stat().st_mtime_ns, file.name in LAST_FILES))


def truncate(file, size):
    """Cut a file short and keep its time, which would give the cut away."""
    stamp = file.stat().st_mtime_ns
    os.truncate(file, size)
    os.utime(file, ns=(stamp, stamp))


@pytest.mark.parametrize("name", SAVES)
def test_the_newest_is_found_from_the_runs_root(written, name, caplog):
    assert resolve_resume_path(written / name, strict=True) == written / name / SAVES[name][1]
    assert caplog.messages == []


@pytest.mark.parametrize("name", SAVES)
def test_a_save_that_is_cut_off_at_any_file_is_skipped(written, name):
    older, newer = (Path(name, save) for save in SAVES[name])
    shutil.copytree(written / name, name)
    for file in reversed(in_order_of_writing(newer)):
        for size in (file.stat().st_size - 2, file.stat().st_size // 2, 1, 0):
            truncate(file, size)
            assert resolve_resume_path(name) == older, (file, size)
        file.unlink()
        assert resolve_resume_path(name) == older, file


@pytest.mark.parametrize("name", ["trainer", "trainer-sharded", "accelerate", "accelerate-bin", "dcp"])
def test_state_that_is_not_whole_is_noticed_though_the_last_file_is_there(written, name):
    older, newer = (Path(name, save) for save in SAVES[name])
    shutil.copytree(written / name, name)
    for file in [file for file in newer.iterdir() if "config" not in file.name]:
        truncate(file, file.stat().st_size - 2)
        assert resolve_resume_path(name) == older, file
        if "model" in file.name or file.suffix == ".distcp":
            file.unlink()
            assert resolve_resume_path(name) == older, file
        shutil.copy2(written / file, file)
    assert resolve_resume_path(name) == newer


def test_state_that_was_removed_from_a_finished_save_is_named(written):
    os.remove(shutil.copytree(written / "trainer", "run") + "/checkpoint-2/scheduler.pt")
    with pytest.raises(NshenvError, match=r"lacks scheduler\.pt, which run/checkpoint-1 has"):
        resolve_resume_path("run")


@pytest.mark.parametrize("name", ["accelerate", "accelerate-bin"])
def test_accelerates_save_without_its_optimizer_is_skipped(written, name):
    older, newer = (Path(name, save) for save in SAVES[name])
    shutil.copytree(written / name, name)
    os.remove(newer / "optimizer.bin")
    assert resolve_resume_path(name) == older


@pytest.mark.parametrize("name", ["trainer", "accelerate", "dcp"])
def test_a_first_save_that_was_stopped_within_a_file_does_not_stop_the_job(written, name):
    first, second = (Path(name, save) for save in SAVES[name])
    shutil.copytree(written / name, name)
    shutil.rmtree(second)
    for file in reversed(in_order_of_writing(first)):
        if file.suffix in (".safetensors", ".distcp") or "optimizer" in file.name:
            truncate(file, file.stat().st_size // 4)
            assert resolve_resume_path(name) is None, file
        file.unlink()
    assert resolve_resume_path(name) is None


def test_a_model_without_its_optimizer_is_not_resumed(written, caplog):
    with pytest.raises(NshenvError, match="none is complete"):
        resolve_resume_path(written / "trainer-model-only", strict=True)
    assert "save_only_model" in caplog.text


@pytest.mark.parametrize(
    "files", [{"checkpoint-is-incomplete.txt": ""}, {"trainer_state.json": '{"global_step": 1}'}]
)
def test_hugging_faces_own_marks_count(written, files):
    write(shutil.copytree(written / "trainer", "run") + "/checkpoint-2", files)
    assert resolve_resume_path("run") == Path("run/checkpoint-1")


def test_the_runs_of_several_frameworks_are_not_chosen_among(written):
    with pytest.raises(NshenvError, match="name the folder of the run"):
        resolve_resume_path(written, strict=True)
