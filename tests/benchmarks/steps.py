"""Do the marks tell rounding from a real change? `python tests/benchmarks/steps.py [--held-out]` prints the table.

Each of three small models is trained for 32 steps under a watch, once as it is and once after each single change. The
thresholds were set on `TUNED`; `HELD_OUT` was written at the same time and run only afterwards. Which changes are
rounding is model-labelled.
"""

import contextlib
import logging
import sys
import tempfile
from collections import Counter

import torch
from torch import nn

import nshenv


class Transformer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed = nn.Embedding(50, 64)
        layer = nn.TransformerEncoderLayer(64, 4, 128, dropout, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(64, 10)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)).mean(1))


def build(kind, dropout):
    if kind == "transformer":
        return Transformer(dropout), torch.randint(50, (2048, 24))
    if kind == "mlp":
        layers = [nn.Linear(200, 300), nn.ReLU(), nn.Dropout(dropout), nn.Linear(300, 100), nn.GELU()]
        return nn.Sequential(*layers, nn.Linear(100, 10)), torch.randn(2048, 200)
    layers = [
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3),
        nn.ReLU(),
        nn.Flatten(),
    ]
    return nn.Sequential(*layers, nn.Dropout(dropout), nn.Linear(1024, 10)), torch.randn(2048, 3, 12, 12)


def train(folder, kind, **given):
    settings = {
        "seed": 0,
        "lr": 1e-3,
        "decay": 0.01,
        "dropout": 0.0,
        "threads": 1,
        "batch": 64,
        "mkldnn": True,
    }
    settings |= {
        "optimizer": torch.optim.AdamW,
        "options": {},
        "smoothing": 0.0,
        "scale": 1,
        "clip": None,
    } | given
    torch.set_num_threads(settings["threads"])
    torch.backends.mkldnn.enabled = settings["mkldnn"]
    with nshenv.watch(folder, skip=["python_packages", "git", "hardware"], on_drift="ignore", patch=False):
        torch.manual_seed(0)
        rows = build(kind, 0)[1]
        labels = torch.randint(10, (2048,))
        torch.manual_seed(settings["seed"])
        model = build(kind, settings["dropout"])[0].to(settings.get("dtype", torch.float32))
        if rows.is_floating_point():
            rows = (rows * settings.get("gain", 1)).to(settings.get("dtype", torch.float32))
        if settings.get("channels_last") and kind == "cnn":
            model, rows = (item.to(memory_format=torch.channels_last) for item in (model, rows))
        if "label" in settings:
            labels[settings["label"]] = (labels[settings["label"]] + 1) % 10
        if settings.get("freeze"):
            next(model.parameters()).register_hook(torch.zeros_like)
        optimizer = settings["optimizer"](
            model.parameters(), lr=settings["lr"], weight_decay=settings["decay"], **settings["options"]
        )
        batches = torch.arange(2048).roll(settings.get("shift", 0)).split(settings["batch"])
        for step, batch in enumerate(batches[:32], 1):
            optimizer.param_groups[0]["lr"] = settings["lr"] * settings.get("schedule", lambda _: 1)(step)
            optimizer.zero_grad()
            batch = settings.get("within", lambda batch: batch)(batch)
            autocast = (
                torch.autocast("cpu", torch.bfloat16)
                if settings.get("autocast")
                else contextlib.nullcontext()
            )
            for part in batch.chunk(settings.get("parts", 1)):
                with autocast:
                    loss = nn.functional.cross_entropy(
                        model(rows[part]), labels[part], label_smoothing=settings["smoothing"]
                    )
                (loss * settings["scale"] * len(part) / len(batch)).backward()
            for parameter in model.parameters() if settings["scale"] != 1 else ():
                parameter.grad /= settings["scale"]
            if settings["clip"]:
                nn.utils.clip_grad_norm_(model.parameters(), settings["clip"])
            optimizer.step()
    return nshenv.load(folder)


SGD = {"optimizer": torch.optim.SGD, "lr": 0.05, "options": {"momentum": 0.9}}
BF16 = {"autocast": True}
DOUBLE = {"dtype": torch.float64}
HALF = {"dtype": torch.bfloat16}
FLIPPED = {"within": lambda batch: batch.flip(0)}
# Each is what both runs have, the change, and whether that is rounding.
TUNED = {
    "threads": ({}, {"threads": 2}, True),
    "order within a batch": ({}, FLIPPED, True),
    "fused optimizer": ({}, {"options": {"fused": True}}, True),
    "order within a batch, bfloat16 autocast": (BF16, FLIPPED, True),
    "order within a batch, SGD": (SGD, FLIPPED, True),
    "seed": ({}, {"seed": 1}, False),
    "order of the data": ({}, {"shift": 64}, False),
    "dropout": ({}, {"dropout": 0.1}, False),
    "learning rate": ({}, {"lr": 2e-3}, False),
    "weight decay": ({}, {"decay": 0.1}, False),
    "one label in batch 10": ({}, {"label": 600}, False),
    "learning rate, bfloat16 autocast": (BF16, {"lr": 2e-3}, False),
    "dropout, bfloat16 autocast": (BF16, {"dropout": 0.1}, False),
    "learning rate, and another order of summation": ({}, {"lr": 2e-3, **FLIPPED}, False),
}
HELD_OUT = {
    "oneDNN off": ({}, {"mkldnn": False}, True),
    "channels last": ({}, {"channels_last": True}, True),
    "loss scaled by 1000 and back": ({}, {"scale": 1000}, True),
    "fused SGD": (SGD, {"options": {"momentum": 0.9, "fused": True}}, True),
    "threads, bfloat16 autocast": (BF16, {"threads": 2}, True),
    "order within a batch, float64": (DOUBLE, FLIPPED, True),
    "order within a batch, bfloat16 weights": (HALF, FLIPPED, True),
    "batch rotated": ({}, {"within": lambda batch: batch.roll(7)}, True),
    "learning rate by 1%": ({}, {"lr": 1.01e-3}, False),
    "beta2": ({}, {"options": {"betas": (0.9, 0.99)}}, False),
    "epsilon": ({}, {"options": {"eps": 1e-6}}, False),
    "momentum": (SGD, {"options": {"momentum": 0.8}}, False),
    "Adam for AdamW": ({}, {"optimizer": torch.optim.Adam}, False),
    "label smoothing": ({}, {"smoothing": 0.01}, False),
    "clipping": ({}, {"clip": 0.1}, False),
    "batch size": ({}, {"batch": 63}, False),
    "a frozen layer": ({}, {"freeze": True}, False),
    "decay from step 20": ({}, {"schedule": lambda step: 1 - 0.1 * (step >= 20)}, False),
    "one label in batch 1": ({}, {"label": 3}, False),
    "one label in batch 3, bfloat16 autocast": (BF16, {"label": 130}, False),
    "label smoothing, bfloat16 autocast": (BF16, {"smoothing": 0.1}, False),
    "learning rate, bfloat16 weights": (HALF, {"lr": 2e-3}, False),
    "learning rate by 0.01%, float64": (DOUBLE, {"lr": 1.0001e-3}, False),
    "autocast turned on": ({}, BF16, False),
}


def main(changes, scratch):
    counts = Counter()
    for kind in ("mlp", "cnn", "transformer"):
        baselines = {}
        for number, (name, (shared, change, is_rounding)) in enumerate(changes.items()):
            if id(shared) not in baselines and (shared or "plain" not in baselines):
                baselines[id(shared) if shared else "plain"] = train(
                    f"{scratch}/{kind}-base{number}", kind, **shared
                )
            base = baselines[id(shared) if shared else "plain"]
            found = nshenv.diff(base, train(f"{scratch}/{kind}-{number}", kind, **shared | change)).divergence
            is_right = found.is_rounding == is_rounding if found else None
            outcome = {True: "right", False: "WRONG", None: "no difference" if is_rounding else "UNSEEN"}[
                is_right
            ]
            counts["rounding" if is_rounding else "real", outcome] += 1
            where = f"step {found.step}, {found.part}, {found.size:.0e}" if found else ""
            print(f"{outcome:14}{kind:12}{name}: {where}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        main(HELD_OUT if "--held-out" in sys.argv else TUNED, temporary)
