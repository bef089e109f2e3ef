"""Trains a small model in several ways within one process, and prints a digest of each one's weights and random state.

All are trained bare, before nshenv is imported, and then again, each in a `nshenv.watch` block of its own.
"""

import contextlib
import gc
import hashlib
import sys

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 48), nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(48, 4)

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.head(self.body(x)).float(), labels)}


def batches(shift=0, label=None, turn=0, **_):
    generator = torch.Generator().manual_seed(0)
    rows, labels = (
        torch.randn(20 * 16, 32, generator=generator),
        torch.randint(4, (20 * 16,), generator=generator),
    )
    if label is not None:
        labels[label] = (labels[label] + 1) % 4
    parts = torch.arange(20 * 16).roll(shift).split(16)
    return [{"x": rows[p.roll(turn)], "labels": labels[p.roll(turn)]} for p in parts]


def loop(model, optimizers, data, parts=1, context=contextlib.nullcontext):
    for batch in data:
        for part in range(parts):
            with context():
                model(**{key: value.chunk(parts)[part] for key, value in batch.items()})["loss"].backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def plain(model, data, lr):
    loop(model, [torch.optim.AdamW(model.parameters(), lr)], data)


def accumulation(model, data, lr):
    loop(model, [torch.optim.SGD(model.parameters(), 10 * lr, momentum=0.9)], data, parts=2)


def two_optimizers(model, data, lr):
    loop(
        model,
        [torch.optim.SGD(model.body.parameters(), 0.1), torch.optim.Adam(model.head.parameters(), lr)],
        data,
    )


def autocast(model, data, lr):
    loop(
        model,
        [torch.optim.AdamW(model.parameters(), lr)],
        data,
        2,
        lambda: torch.autocast("cpu", torch.bfloat16),
    )


def ddp(model, data, lr):
    plain(nn.parallel.DistributedDataParallel(model), data, lr)


def fsdp(model, data, lr):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    plain(fully_shard(model, mesh=init_device_mesh("cpu", (2,))), data, lr)


def lightning(model, data, lr):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr)

    module = Module()
    module.net = model
    lightning.Trainer(max_epochs=1, barebones=True).fit(
        module, torch.utils.data.DataLoader(data, batch_size=None)
    )


def trainer(model, data, lr):
    import transformers

    class InOrder(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(data, batch_size=None)

        def log(self, *_, **__):
            pass

    options = {"learning_rate": lr, "num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True}
    InOrder(
        model, transformers.TrainingArguments("../trainer", report_to=[], **options), train_dataset=data
    ).train()


CHANGES = {
    "none": {},
    "again": {},
    "summation": {"turn": 3},
    "seed": {"seed": 1},
    "order": {"shift": 16},
    "dropout": {"dropout": 0.2},
    "rate": {"lr": 2e-3},
    "label": {"label": 9 * 16},
}


def train_all(ways, rank, label, watch):
    for way in ways:
        for name, change in CHANGES.items():
            if way != "plain" and name in ("again", "seed", "dropout"):
                continue  # These show in the same place whichever way the model is trained.
            gc.freeze()  # Accelerate collects garbage in each training.
            with watch(f"runs/{way}/{name}"):
                torch.manual_seed(change.get("seed", 0))
                model = Net(change.get("dropout", 0.0))
                globals()[way](model, batches(**change), change.get("lr", 1e-3))
            state = [getattr(item, "_local_tensor", item).detach() for item in model.parameters()]
            data = b"".join(item.numpy().tobytes() for item in (*state, torch.get_rng_state()))
            if rank == 0:
                print(label, way, name, hashlib.sha256(data).hexdigest(), flush=True)


if __name__ == "__main__":
    ways = sys.argv[1:]
    if "ddp" in ways:
        torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank() if "ddp" in ways else 0
    train_all(ways, rank, "bare", contextlib.nullcontext)

    import nshenv
    from nshenv._observer.observer import Observer

    Observer.add_loaded_modules = lambda _: None  # Each block would check thousands of files.
    options = {"skip": ["python_packages", "git", "hardware"], "patch": False, "rank": rank}
    train_all(ways, rank, "marked", lambda folder: nshenv.watch(folder, **options))
    if "ddp" in ways:
        torch.distributed.destroy_process_group()
