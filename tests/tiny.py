"""The smallest model that Lightning will train."""

import lightning
import torch
from torch.distributed.fsdp import fully_shard


class Tiny(lightning.LightningModule):
    def __init__(self, workers=0):
        super().__init__()
        self.layer, self.workers, self.batches_seen = torch.nn.Linear(2, 1), workers, 0

    def configure_model(self):
        if mesh := self.device_mesh:
            fully_shard(self.layer, mesh=mesh["data_parallel"])

    def training_step(self, batch):
        self.batches_seen += 1
        return self.layer(batch).sum()

    def validation_step(self, batch):
        return None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        workers = self.workers if self.global_rank == 0 else 0
        context = "spawn" if workers else None
        return torch.utils.data.DataLoader(Rows(self), num_workers=workers, multiprocessing_context=context)


class Rows(torch.utils.data.Dataset):
    def __init__(self, model):
        # Spawned workers then get the callbacks, as they do from a data set that refers to its trainer.
        self.callbacks = model.trainer.callbacks

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.ones(2)


def make_trainer(*callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return lightning.Trainer(
        callbacks=list(callbacks), **{"accelerator": "cpu", "max_steps": 2, **quiet, **options}
    )
