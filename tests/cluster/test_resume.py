"""On checkpoints that torch and Lightning really wrote."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from nshenv import NshenvError
from nshenv.cluster import resolve_resume_path
from support import cli, write
from tiny import Tiny, make_trainer

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.torch]


def save(*folders, **options):
    for folder in folders:
        dcp.save({"weight": torch.ones(2)}, checkpoint_id=folder, **options)


def newest(**options):
    return getattr(resolve_resume_path(".", **options), "name", None)


def test_no_checkpoints_yet_is_quiet(caplog):
    write(".", {"notes1.txt": ""})
    assert (resolve_resume_path("missing", strict=True), newest(strict=True), caplog.messages) == (
        None,
        None,
        [],
    )
    assert cli("resume", ".", status=1).stderr == ""


def test_steps_compare_as_numbers_whatever_their_times():
    save("step_10000", "step_9000")
    assert cli("resume", ".").stdout == "step_10000\n"


def test_a_complete_latest_wins_and_a_dangling_or_unfinished_one_is_skipped(caplog):
    save("step_1", "step_2", "step_3")
    os.symlink("step_1", "latest")
    caplog.clear()
    os.remove("step_3/.metadata")
    assert (newest(), caplog.messages) == ("step_1", [])
    os.remove("step_1/.metadata")
    assert newest() == "step_2"
    shutil.rmtree("step_1")
    assert newest() == "step_2"
    assert [message.split()[2] for message in caplog.messages] == ["step_1:", "step_3:"] * 2
    assert "no .metadata" in caplog.messages[0] and "does not exist" in caplog.messages[2]


def test_when_none_is_usable_that_is_an_error(caplog):
    save("step_1")
    os.remove("step_1/__0_0.distcp")
    assert (newest(strict=False), caplog.records[-1].levelname) == (None, "ERROR")
    with pytest.raises(NshenvError, match="none is complete"):
        newest()
    assert "__0_0.distcp is missing" in cli("resume", ".", status=2).stderr


def test_an_interrupted_overwrite_and_markers_per_rank():
    save("step_1", use_collectives=False)
    save("step_2")
    os.utime("step_2/.metadata", (1, 1))
    assert sorted(os.listdir("step_1")) == ["__0.metadata", "__0_0.distcp"]
    assert newest(strict=False) == "step_1"
    shutil.copy("step_1/__0_0.distcp", "step_1/__1_0.distcp")
    assert newest(strict=False) is None


@pytest.mark.parametrize(("lead", "chosen"), [(0.001, "step_2"), (1.5, "step_2"), (60, "step_1")])
def test_a_shard_may_be_newer_than_its_marker_by_what_clocks_differ(lead, chosen):
    save("step_1", "step_2")
    stamp = os.path.getmtime("step_2/.metadata") + lead
    os.utime("step_2/__0_0.distcp", (stamp, stamp))
    assert newest(strict=False) == chosen


def test_an_overwrite_that_is_interrupted_at_once_is_no_clock_skew(monkeypatch, caplog):
    state, real_save = {"a": torch.ones(2), "b": torch.ones(2)}, torch.save

    def save_one_and_fail(*arguments):
        monkeypatch.setattr(torch, "save", None)
        real_save(*arguments)

    dcp.save(state, checkpoint_id="step_1")
    monkeypatch.setattr(torch, "save", save_one_and_fail)
    with pytest.raises(dcp.CheckpointException):
        dcp.save(state, checkpoint_id="step_1")
    os.utime("step_1/.metadata")
    with pytest.raises(NshenvError, match="none is complete"):
        newest()
    assert "__0_0.distcp is truncated" in caplog.text


def test_every_pipeline_stage_must_be_there_and_finished():
    save("step_1/pp0", "step_1/pp1", "step_2/pp0", "step_2/pp1", "step_3/pp1", "step_4/pp0")
    os.remove("step_2/pp1/.metadata")
    assert (newest(), newest(pipeline_stages=1)) == ("step_1", "step_4")


def test_lightnings_files_are_ordered_by_the_step_inside_and_never_unpickled(monkeypatch, caplog):
    for steps, name in ((2, "epoch=0-step=2.ckpt"), (3, "hpc_ckpt_1.ckpt"), (5, "epoch=1-step=5.ckpt")):
        trainer = make_trainer(max_steps=steps, enable_checkpointing=False)
        trainer.fit(Tiny())
        trainer.save_checkpoint(name)
    os.symlink("epoch=0-step=2.ckpt", "last.ckpt")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    assert newest() == "epoch=1-step=5.ckpt"
    os.truncate("epoch=1-step=5.ckpt", 1000)
    assert newest() == "hpc_ckpt_1.ckpt"
    assert "step=5.ckpt: it is truncated" in caplog.text


def test_lightnings_sharded_folder_needs_its_meta():
    save("a.ckpt", "step=9.ckpt")
    torch.save({"epoch": 0, "global_step": 4}, "a.ckpt/meta.pt")
    assert newest() == "a.ckpt"


def test_a_callers_own_test():
    write(".", {"iter_9/DONE": "", "iter_10/DONE": "", "iter_11/part": ""})
    assert newest(is_complete=lambda path: Path(path, "DONE").exists()) == "iter_10"


def test_a_metric_is_no_step_and_weights_alone_cannot_be_resumed(caplog):
    for steps, name in (
        (1, "epoch=0-loss_step=90.ckpt"),
        (2, "epoch=0-loss_step=50.ckpt"),
        (3, "weights.ckpt"),
    ):
        trainer = make_trainer(max_steps=steps, enable_checkpointing=False)
        trainer.fit(Tiny())
        trainer.save_checkpoint(f"checkpoints/{name}", weights_only=steps == 3)
    assert resolve_resume_path("checkpoints").name == "epoch=0-loss_step=50.ckpt"
    assert "weights only" in caplog.text


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint_100.pt",
        "ckpt_step_9.pth",
        "model-100.pt",
        "last.pt",
        "10/.metadata",
        "checkpoint_1/a",
        "snapshot.pt",
        "iter_1/model.pt",
    ],
)
def test_another_layout_is_not_taken_for_a_first_attempt(name, caplog):
    write(".", dict.fromkeys(["resnet50.pt", "last_hidden_state.pt", "teacher_checkpoint.pth"], ""))
    assert newest(strict=True) is None
    write(".", {name: ""})
    assert (newest(strict=False), caplog.records[-1].levelname) == (None, "ERROR")
    assert "is_complete" in caplog.text and "unknown" in caplog.text and "finish" not in caplog.text
    assert newest(is_complete=lambda path: path.name != "resnet50.pt") == Path(name).parts[0]


def test_a_loss_and_a_rounded_step_in_a_name_are_no_steps():
    write("own", {"ep2_loss0.91.pt": "", "ep10_loss0.25.pt": ""})
    assert resolve_resume_path("own", is_complete=bool).name == "ep10_loss0.25.pt"
    for name, step in (("step_10k.ckpt", 10_000), ("step_500.ckpt", 500)):
        torch.save({"global_step": step}, name)
    assert newest() == "step_10k.ckpt"
