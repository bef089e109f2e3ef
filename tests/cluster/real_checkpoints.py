"""Has the frameworks write an older and a newer checkpoint each, in a folder per framework."""

import gc

import accelerate
import torch
import torch.distributed.checkpoint as dcp
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from tiny import Tiny, make_trainer


def with_hugging_face(folder, shard_size="1GB", **options):
    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    save = model.save_pretrained
    model.save_pretrained = lambda *given, **named: save(*given, **named, max_shard_size=shard_size)
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, save_steps=1, report_to=[], use_cpu=True, disable_tqdm=True, **options
    )
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}] * 2
    gc.freeze()  # Accelerate collects garbage in each training.
    transformers.Trainer(model, arguments, train_dataset=rows).train()


def with_accelerate(folder, **options):
    project = accelerate.utils.ProjectConfiguration(folder, automatic_checkpoint_naming=True, iteration=9)
    accelerator = accelerate.Accelerator(cpu=True, project_config=project)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    accelerator.save_state(**options)
    accelerator.save_state(**options)


class Logging(Tiny):
    def training_step(self, batch):
        self.log_dict({"val/loss": 1 / (1 + self.global_step), "val/acc": 0.5})
        return super().training_step(batch)


def with_lightning(folder, filename=None):
    saver = ModelCheckpoint(filename=filename, every_n_train_steps=1, save_top_k=-1)
    make_trainer(saver, logger=CSVLogger(folder)).fit(Logging())


def with_dcp(folder, **options):
    for step in (1, 2):
        writer = dcp.FileSystemWriter(f"{folder}/step_{step}", thread_count=2, sync_files=False)
        dcp.save({name: torch.ones(2) for name in "abcd"}, storage_writer=writer, **options)


if __name__ == "__main__":
    with_hugging_face("trainer")
    with_hugging_face("trainer-sharded", shard_size=600)
    with_hugging_face("trainer-model-only", save_only_model=True)
    with_accelerate("accelerate")
    with_accelerate("accelerate-bin", safe_serialization=False)
    with_lightning("lightning")
    with_lightning("lightning-slash", "{epoch}-{val/loss:.2f}")
    with_lightning("lightning-slashes", "{val/loss:.2f}-{val/acc:.1f}")
    with_dcp("dcp")
    with_dcp("dcp-per-rank", use_collectives=False)
