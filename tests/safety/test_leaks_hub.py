"""What `Trainer.push_to_hub` uploads of a recorded training."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

import nshenv
from leak_search import found_in
from support import cli, commit, dist_info, git, tree, write

pytestmark = [pytest.mark.torch, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ADDRESS = "author@lab.invalid"


def train_and_push(folder, hub):
    """Train with the real `Trainer`. What it uploads, checkpoints too, is copied into the folder `hub`."""
    import torch
    from huggingface_hub import HfApi
    from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    from nshenv.transformers import EnvironmentDumpCallback

    def upload_folder(_, *, folder_path, path_in_repo="", ignore_patterns=None, **options):
        files = tree(folder_path, skip=())
        names = filter_repo_objects(
            files, ignore_patterns=[*(ignore_patterns or ()), *DEFAULT_IGNORE_PATTERNS]
        )
        write(Path(hub, path_in_repo), {name: files[name][0] for name in names})
        return mock.Mock()

    arguments = TrainingArguments(
        folder,
        max_steps=1,
        save_steps=1,
        report_to=[],
        use_cpu=True,
        push_to_hub=True,
        hub_model_id="lab/model",
        hub_strategy="checkpoint",
    )
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16, n_positions=8))
    rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
    create_repo = mock.Mock(return_value=mock.Mock(repo_id="lab/model"))
    with mock.patch.multiple(HfApi, upload_folder=upload_folder, create_repo=create_repo):
        trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[EnvironmentDumpCallback()])
        trainer.train()
        trainer.push_to_hub()


def test_the_hub_gets_no_code_and_no_address_and_the_run_still_restores(repo, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.syspath_prepend(dist_info(tmp_path / "site", "own", "1", f"Author-email: {ADDRESS}").parent)
    commit(repo, {"old.py": "a deleted idea"})
    os.remove("old.py")
    commit(repo, {"model.py": "an unpushed idea"})
    author = f"Test <{ADDRESS}>"
    git(repo, "commit", "--amend", "--author", author, "-m", f"A message\n\nSigned-off-by: {author}")
    write(repo, {"train.py": "an uncommitted idea", "same.py": "an untracked idea"})
    train_and_push("../first", "../hub")
    write(repo, {"train.py": "another uncommitted idea"})
    cli("run", "-o", "../out", "--", "false", status=1)  # It ends before any training, and leaves its patch.
    Path("../out/environment.json").write_text(Path("../first/environment.json").read_text())
    train_and_push("../out", "../hub")
    with nshenv.watch("../out"):
        train_and_push("../out", "../hub")
    assert {"environment.json", "environment_v1.json", "last-checkpoint/environment.json"} < set(
        tree("../hub")
    )
    assert "enclosing watch" not in caplog.text and "time limit" not in caplog.text
    assert found_in([" idea", ADDRESS], "../hub") == []
    assert [
        name for name in tree("../hub", skip=()) if name.startswith(".")
    ] == []  # Such as the watch's logs.
    differences = cli("diff", "../first", "../out/environment_v1.json", status=1).stdout
    assert "train.py" in differences and "same.py" not in differences
    files = tree(repo)
    os.chdir(tmp_path)
    shutil.rmtree(repo)
    assert tree(nshenv.restore("out", "again", code_only=True).code) == files
