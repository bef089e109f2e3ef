"""Where the plain choice may be the wrong one: it is put right, or is an error."""

import errno
import io
import os
import zipfile
from pathlib import Path

import pytest
import torch

from nshenv import NshenvError
from nshenv.cluster import resolve_resume_path
from nshenv.cluster._resume import search
from support import write

pytestmark = pytest.mark.torch

LOGS = "lightning_logs/version_0/checkpoints"


def saved(legacy=False, **content):
    torch.save(content, buffer := io.BytesIO(), _use_new_zipfile_serialization=not legacy)
    return buffer.getvalue()


PT = saved()
DCP = {"__0_0.distcp": "", ".metadata": "N."}


def write_in_order(files):
    for time, (name, content) in enumerate(files.items(), 1):
        write(".", {name: content})
        os.utime(name, (time, time))


def newest(folder=".", **options):
    return str(resolve_resume_path(folder, **options))


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("hpc_ckpt_1.ckpt", f"{LOGS}/epoch=0-step=50.ckpt"),
        (f"{LOGS}/epoch=0-step=5.ckpt", "hpc_ckpt_1.ckpt"),
        ("step_5.pt", "checkpoints/step_50.pt"),
        ("best/step=5.ckpt", "step=50.ckpt"),
    ],
)
def test_the_higher_step_of_one_run_wins_at_either_level(older, newer, caplog):
    write_in_order({older: saved(global_step=5), newer: saved(global_step=50)})
    assert (newest(), caplog.messages) == (newer, [])


@pytest.mark.parametrize(
    "others",
    [
        ["best/step=50.ckpt"],
        ["checkpoints/last.pt"],
        ["checkpoints/step_50.pt"],
        ["checkpoints/step=2.ckpt"],
        ["version_0/checkpoints/step=50.ckpt", "version_1/checkpoints/step=60.ckpt"],
    ],
)
def test_what_may_be_newer_and_is_not_plainly_the_same_run_is_named(others, caplog):
    write_in_order({name: saved(name=name) for name in ["step=5.ckpt", *others]})
    with pytest.raises(NshenvError, match=f"{', '.join(others)} may be newer"):
        newest()
    assert newest(strict=False) == "step=5.ckpt"
    assert f"{', '.join(others)} may be newer" in caplog.text


def test_a_later_export_is_named_and_stops_nothing(caplog):
    write_in_order({"step=5.ckpt": PT, "best/model.pt": saved(weight=1)})
    assert newest() == "step=5.ckpt"
    assert "best/model.pt may be newer" in caplog.text


def test_a_truncated_nested_one_leaves_the_upper_one_chosen_and_a_latest_is_not_overruled():
    write(".", {"step_5.pt": PT, "checkpoints/step_50.pt": PT[:-30]})
    assert newest() == "step_5.pt"
    write(".", {"latest": "step_5.pt", "checkpoints/step_50.pt": PT})
    with pytest.raises(NshenvError, match=r"checkpoints/step_50\.pt may be newer"):
        newest()


def test_runs_that_link_to_each_other_are_searched_once():
    write(".", {"a/step_5.pt": PT, "b/step_5.pt": PT})
    for name in ("one", "two"):
        os.symlink("../b", f"a/{name}")
        os.symlink("../a", f"b/{name}")
    assert newest("a") == "a/step_5.pt"


def test_the_search_does_not_enter_checkpoints(monkeypatch):
    for step in range(20):
        write(f"step_{step}", DCP)
    monkeypatch.setattr(search, "Folder", None)
    assert newest() == "step_19"
    write(".", {"own_20/model.pt": PT, "own_21/model.pt": PT})
    assert resolve_resume_path(".", is_complete=Path.is_dir) == Path("own_21")


def test_an_archive_named_latest_is_resumed_quietly(caplog):
    write(".", {"latest": PT})
    assert (newest(), caplog.messages) == ("latest", [])


def test_a_stalled_link_to_data_costs_no_checkpoint_and_hides_none(dead_mount, monkeypatch, caplog):
    monkeypatch.setattr(search, "PATIENCE_WITH_LINK", 0.5)
    write("run", {"step_5.pt": PT})
    os.symlink(dead_mount / "x", "run/data")
    assert newest("run") == "run/step_5.pt"
    assert "run/data gives no answer" in caplog.text
    write("run/phase2", {"step_900.pt": PT})
    with pytest.raises(NshenvError, match=r"phase2/step_900\.pt may be newer"):
        newest("run")
    os.rename("run/data", "run/outputs")
    with pytest.raises(NshenvError, match="outputs gives no answer"):
        newest("run")


@pytest.mark.parametrize("folder", [".", "checkpoints"])
def test_an_unreadable_folder_may_hold_a_newer_one_unless_it_is_another_users(folder, monkeypatch, caplog):
    write(".", {f"{folder}/step_5.pt": PT, "phase2/step_900.pt": PT})
    scandir = os.scandir

    def failing(path):  # No permission stops root.
        if Path(path).name == "phase2":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", failing)
    with pytest.raises(NshenvError, match="phase2 cannot be read, and may hold newer ones"):
        newest()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert Path(newest()) == Path(folder, "step_5.pt") and "phase2 cannot be read" in caplog.text


@pytest.mark.parametrize("newer", ["phase2/step_900.pt", "phase2/checkpoints/step_900.pt"])
def test_a_large_folder_of_samples_hides_no_newer_one(monkeypatch, newer):
    monkeypatch.setattr(search, "MOST_ENTRIES", 3)
    write(".", {"step_5.pt": PT, **{f"images/{name}/a.png": "" for name in "abcd"}})
    assert newest() == "step_5.pt"
    write(".", {newer: PT})
    with pytest.raises(NshenvError, match=f"{newer} may be newer"):
        newest()


def test_files_without_a_step_are_ordered_by_epoch_and_a_later_last_still_wins():
    write_in_order(dict.fromkeys(["epoch_2.ckpt", "epoch_10.ckpt", "epoch_9.ckpt"], PT))
    assert newest() == "epoch_10.ckpt"
    write(".", {"last.ckpt": PT})
    assert newest() == "last.ckpt"


@pytest.mark.parametrize(
    ("ranks", "chosen", "said"),
    [([1, 2], 5, "ZeRO's rank 0"), ([0, 2], 5, "ZeRO's rank 1"), ([0, 1], 9, "lacks zero_pp_rank_2_")],
)
def test_zeros_ranks_without_latest(ranks, chosen, said, caplog):
    for step, present in ((5, range(3)), (9, ranks)):
        names = [f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in present]
        write(f"global_step{step}", dict.fromkeys([*names, "mp_rank_00_model_states.pt"], PT))
    assert newest(strict=False) == f"global_step{chosen}"
    assert said in caplog.text


def test_a_finished_save_with_fewer_random_states_is_resumed_with_a_warning(caplog):
    for step in (1, 2):
        state = f'{{"global_step": {step}}}'
        write(
            f"checkpoint-{step}", {"pytorch_model.bin": PT, "optimizer.pt": PT, "trainer_state.json": state}
        )
    write("checkpoint-1", {"rng_state_1.pth": PT})
    assert newest() == "checkpoint-2"
    assert caplog.messages == [
        "Resuming from checkpoint-2, though it lacks rng_state_1.pth, which checkpoint-1 has"
    ]


@pytest.mark.parametrize("folder", [".", "checkpoints", "checkpoints/run"])
def test_a_dangling_link_is_not_a_first_attempt(folder):
    os.symlink("gone", "latest-run")
    assert resolve_resume_path(folder, strict=True) is None
    os.symlink("unmounted", "checkpoints")
    with pytest.raises(NshenvError, match="checkpoints is a link to something that does not exist"):
        newest(folder)


@pytest.mark.parametrize(
    "name",
    ["checkpoint", "model.th", "checkpoint_epoch_00010.pyth", "ppo_1000_steps.zip", "model.chkpt", "weights.torch",
     "sub/model.sav"],
)  # fmt: skip
def test_state_under_another_suffix_is_not_a_first_attempt(name):
    write(".", {name: PT})
    with pytest.raises(NshenvError, match=r"layout"):
        newest()


def test_a_zip_archive_counts_by_what_it_holds():
    write(".", {"dataset.pt": PT, "checkpoint.sh": "true"})
    with zipfile.ZipFile("model_code.zip", "w") as file:
        file.writestr("model.py", "")
    assert resolve_resume_path(".", strict=True) is None
    with zipfile.ZipFile("ppo_1000_steps.zip", "w") as file:
        file.writestr("data", "{}")
    with pytest.raises(NshenvError, match="layout"):
        newest()


@pytest.mark.parametrize("name", ["step_1", "checkpoint_1", "step_1.pt"])
def test_a_checkpoint_itself_is_told_from_its_folder(name, caplog):
    write("step_1", DCP)
    write(".", {"checkpoint_1/model.bin": PT, "checkpoint_1/random_states_0.pkl": PT, "step_1.pt": PT})
    with pytest.raises(NshenvError) as raised:
        newest(name)
    assert str(raised.value) == f"{name} is itself a checkpoint; give its parent folder, {Path.cwd()}"
    assert caplog.messages == []


def test_the_legacy_format_is_not_called_truncated(caplog):
    write(".", {"step_5.pt": PT, "step_10.pt": saved(legacy=True)})
    with pytest.raises(NshenvError, match="legacy format, whose completeness cannot be checked"):
        newest()
    assert "truncated" not in caplog.text
