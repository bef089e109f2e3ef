"""A job goes on from its newest whole checkpoint, or is told why not. It starts over only if nothing is lost."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from nshenv import NshenvError
from nshenv.cluster import resolve_resume_path
from support import cli, write

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]

SAFETENSORS = (2).to_bytes(8, "little") + b"{}"


def save(name, value, **more):
    """Save a model and an optimizer, whose own count of steps is not the run's."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    optimizer = {"state": {0: {"step": 7, "mean": torch.zeros(1)}}, "param_groups": []}
    torch.save({"model": {"weight": torch.tensor(value)}, "optimizer": optimizer, **more}, name)


def save_shards(folder):
    dcp.save({"weight": torch.ones(2)}, checkpoint_id=folder)


def newest(folder="run"):
    return str(resolve_resume_path(folder).relative_to(folder))


def refusal(folder="run"):
    with pytest.raises(NshenvError) as raised:
        resolve_resume_path(folder)
    return str(raised.value)


def set_times(*oldest_first):
    for time, name in enumerate(oldest_first, 1):
        os.utime(Path("run", name), (time, time))


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("ckpt_900.pt", "ckpt_900.pt"),
        ("saves/12/model/shard.safetensors", "shard.safetensors"),
        ("logs/exp/version_0/checkpoints/step=900.ckpt", "logs/exp/version_0/checkpoints"),
        ("a/b/c/d/e/f/g/step_900.pt", "a/b/c/d/e/f/g"),
        ("agent.pt", "agent.pt"),
        ("cp_hifigan/do_00005000", "do_00005000"),
        ("training_states/5000.state", "5000.state"),
        ("agent_5000.dat", "agent_5000.dat"),
        ("saves/12/policy/arrays.npz", "arrays.npz"),
        ("checkpoints/forest.joblib", "checkpoints"),
    ],
)
def test_a_job_does_not_start_over_above_a_checkpoint(name, named):
    write("run", {"train.log": "", "config.yaml": ""})
    torch.save(torch.ones(2), "run/dataset.pt")
    assert resolve_resume_path("run") is None
    if name.endswith((".safetensors", ".npz", ".joblib")):
        write("run", {name: SAFETENSORS})
    else:
        save(f"run/{name}", 900)
    assert named in refusal()


def test_a_save_of_stable_baselines_is_known_by_its_content():
    for name, member in (("rows.zip", "rows.csv"), ("ppo_cartpole.zip", "data")):
        assert resolve_resume_path(".") is None
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr(member, "{}")
    assert "ppo_cartpole.zip" in refusal(".")


def test_a_newer_save_with_no_suffix_is_not_passed_over():
    save("run/step_100.pt", 100)
    save("run/emergency", 150)
    assert "run/emergency may be newer" in refusal()


def test_folders_of_an_unknown_layout_are_not_called_incomplete():
    save("run/step_100/model.pt", 100)
    assert "for the unknown layout of step_100, pass is_complete" in refusal()


def test_the_command_tells_nothing_from_an_error_and_from_a_checkpoint():
    cli("resume", "run", status=1)
    save("run/step_100.pt", 100)
    assert cli("resume", "run").stdout == "run/step_100.pt\n"
    save("run/last.pt", 900)
    finished = cli("resume", "run", status=2)
    assert finished.stdout == "" and "run/last.pt may be newer" in finished.stderr


@pytest.mark.parametrize("name", ["step=1e+03.ckpt", "step=1,000.ckpt", "step=1000.0.ckpt", "step_1.0k.ckpt"])
@pytest.mark.parametrize("inside", [{}, {"global_step": 1000}], ids=["by name", "by content"])
def test_a_step_counts_however_it_is_written(name, inside):
    save(f"run/{name}", 1000, **inside)
    save("run/step=900.ckpt", 900)
    assert newest() == name


def test_a_rounded_step_yields_to_the_one_inside():
    save("run/step=1200.ckpt", 1200)
    torch.save({"global_step": 1400}, "run/step=1e+03.ckpt")
    assert newest() == "step=1e+03.ckpt"


@pytest.mark.parametrize(
    "name", ["last.pt", "phase2/step_900.pt", "phase2/last.pt", "ckpt_900.pt", "model_900.pth", "last.ckpt"]
)
@pytest.mark.parametrize("is_copy", [False, True], ids=["true times", "wrong times"])
def test_an_older_one_is_not_chosen_beside_what_may_be_newer(name, is_copy):
    save("run/step_100.pt", 100)
    save(f"run/{name}", 900)
    set_times(*([name, "step_100.pt"] if is_copy else ["step_100.pt", name]))
    assert f"run/{name} may be newer" in refusal()


@pytest.mark.parametrize(("step", "chosen"), [(900, "last.pt"), (100, "step_100.pt"), (50, "step_100.pt")])
def test_a_last_file_is_ranked_by_the_step_inside(step, chosen):
    save("run/step_100.pt", 100, step=100)
    save("run/last.pt", step, step=step)
    assert newest() == chosen


def test_copies_exports_and_unfinished_files_beside_the_newest_stop_nothing():
    for name in ("step_100.pt", "last.pt"):
        save(f"run/{name}", 100)
    save("run/phase2/step_900.pt", 900)
    os.truncate("run/phase2/step_900.pt", 100)
    torch.save(torch.nn.Linear(1, 1).state_dict(), "run/best.pt")
    torch.save(torch.ones(2), "run/predictions_step_150.pt")
    write("run", {"model.safetensors": SAFETENSORS})
    assert newest() == "step_100.pt"


def test_archives_without_checksums_are_not_taken_for_copies():
    torch.serialization.set_crc32_options(False)
    try:
        save("run/step_100.pt", 100)
        save("run/last.pt", 900)
    finally:
        torch.serialization.set_crc32_options(True)
    assert "last.pt may be newer" in refusal()


def test_the_times_of_copies_do_not_decide():
    save("run/last.ckpt", 100)
    save("run/last-v1.ckpt", 900)
    set_times("last-v1.ckpt", "last.ckpt")
    assert "last-v1.ckpt may be newer" in refusal()
    for name, step in (("last.ckpt", 100), ("last-v1.ckpt", 900)):
        torch.save({"global_step": step}, f"run/{name}")
    set_times("last-v1.ckpt", "last.ckpt")
    assert newest() == "last-v1.ckpt"


def test_copied_shards_that_are_newer_than_their_marker_are_not_passed_over():
    save_shards("run/step_1")
    save_shards("run/step_2")
    set_times("step_2/.metadata")
    assert "touch " in refusal()
    Path("run/step_2/.metadata").touch()
    assert newest() == "step_2"


def test_a_later_folder_of_another_layout_is_not_passed_over():
    save_shards("run/step_1")
    save("run/step_2/state.pt", 2)
    assert "run/step_2 may be newer" in refusal()


def test_an_accelerate_checkpoint_that_lost_its_optimizer_is_not_resumed():
    for number in (1, 2):
        folder = write(f"run/checkpoint_{number}", {"model.safetensors": SAFETENSORS})
        for name in ("optimizer.bin", "random_states_0.pkl"):
            torch.save({}, folder / name)
    os.remove("run/checkpoint_2/optimizer.bin")
    assert newest() == "checkpoint_1"
    shutil.rmtree("run/checkpoint_1")
    assert "none is complete" in refusal()


def test_a_job_that_was_stopped_in_its_first_save_starts_over_only_if_that_is_certain(caplog):
    save_shards("run/checkpoints/step_1")
    marker = Path("run/checkpoints/step_1/.metadata")
    # A copy that left out hidden files looks the same.
    marker.rename("marker")
    assert "to start over, move them away" in refusal()

    os.truncate(marker.with_name("__0_0.distcp"), 100)
    assert resolve_resume_path("run") is None
    assert "Starting over" in caplog.messages[-1]

    for sign_of_more in ("run/last.pt", "run/checkpoints/latest", "run/checkpoints/best/model.pt", marker):
        write(".", {str(sign_of_more): Path("marker").read_bytes()})
        assert "none is complete" in refusal()
        os.remove(sign_of_more)


def test_a_single_truncated_file_may_have_been_whole():
    save("run/last.ckpt", 900)
    os.truncate("run/last.ckpt", 100)
    assert "none is complete" in refusal()
