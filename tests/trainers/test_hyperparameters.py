"""A filled record among a model's hyperparameters. Checkpoints load in a new process, as they do for users."""

import os
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.cli import LightningCLI

import nshenv
from support import Venv, capture, python, run, write
from tiny import Tiny

pytestmark = pytest.mark.torch

MODEL = """
    import lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self, environment: "nshenv.EnvironmentConfig | None" = None, width: int = 1):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(2, width)
        def training_step(self, batch):
            return self.layer(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)
        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(4, 2))
"""
FIT = """
    import importlib.util, typing, lightning, nshenv
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
    from model import Model
    record = nshenv.EnvironmentConfig.from_current_environment()
    record.python_packages = {name: record.python_packages[name] for name in ("torch", "lightning")}
    nshenv.save(record, "record.json")
    trainer = lightning.Trainer(max_steps=1, logger=[CSVLogger("csv"), TensorBoardLogger("tb")])
    trainer.fit(Model(record))
    trainer.save_checkpoint("a.ckpt")
    print("omegaconf:", importlib.util.find_spec("omegaconf") is not None)
"""
LOAD = """
    loaded = Model.load_from_checkpoint("a.ckpt", weights_only=True).hparams.environment
    print(loaded == nshenv.load("record.json"))
"""


def interpreter_without(package, folder):
    """An interpreter with links to all of this one's packages but one."""
    venv = Venv(folder)
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(package) and not (venv.site / entry.name).exists():
            (venv.site / entry.name).symlink_to(entry)
    return [venv.python]


@pytest.mark.parametrize(
    ("has_omegaconf", "imports"),
    [(True, "import nshenv; from model import Model"), (False, "from model import Model; import nshenv")],
)
def test_save_hyperparameters_survives_fit_and_load(tmp_path, has_omegaconf, imports):
    interpreter = [sys.executable] if has_omegaconf else interpreter_without("omegaconf", tmp_path / "site")
    write(".", {"model.py": MODEL, "fit.py": FIT, "load.py": f"\n    {imports}{LOAD}"})
    assert run(*interpreter, "fit.py").stdout.endswith(f"omegaconf: {has_omegaconf}\n")
    assert run(*interpreter, "load.py").stdout == "True\n"
    files = ["a.ckpt", *Path().glob("*/lightning_logs/version_0/hparams.yaml")]
    assert [nshenv.load(file) for file in files] == [nshenv.load("record.json")] * 3


def test_a_subclass_loads_with_weights_only_and_nothing_else_is_let_in():
    code = """
        import enum, fractions, pickle, typing, nshenv
        Split = enum.Enum("Split", "train test")
        class Lab(nshenv.EnvironmentConfig):
            dataset: typing.Annotated[str | None, nshenv.Kind.INPUTS, nshenv.ReadBy(lambda: "v1")] = None
            split: Split = Split.train
        import torch
        record = Lab.model_validate_json(Lab.from_current_environment().model_dump_json())
        torch.save(record, "lab.pt")
        torch.save(fractions.Fraction(1), "other.pt")
        print(torch.load("lab.pt", weights_only=True) == record)
        try:
            torch.load("other.pt", weights_only=True)
        except pickle.UnpicklingError:
            print("refused")
    """
    assert python(code) == "True\nrefused"


NSHTRAINER = """
    import sys, nshconfig, nshenv, nshtrainer, torch

    class Hyperparameters(nshconfig.Config):
        environment: nshenv.EnvironmentConfig = nshenv.EnvironmentConfig.empty()

    class Model(nshtrainer.LightningModuleBase[Hyperparameters]):
        @classmethod
        def hparams_cls(cls):
            return Hyperparameters
        def __init__(self, hparams):
            super().__init__(hparams)
            self.layer = torch.nn.Linear(2, 1)
        def training_step(self, batch):
            return self.layer(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    if sys.argv[1] == "fit":
        record = nshenv.EnvironmentConfig.from_current_environment(seed=7)
        nshenv.save(record, "record.json")
        config = nshtrainer.TrainerConfig(id="a", max_steps=1, environment=record.to_nshtrainer())
        theirs = config.environment
        assert (theirs.seed, theirs.linux.uptime, theirs.cwd) == (7, record.linux.uptime, record.cwd)
        assert theirs.python_packages["torch"].version == torch.__version__
        trainer = nshtrainer.Trainer(config)
        trainer.fit(Model(Hyperparameters(environment=record)), torch.utils.data.DataLoader(torch.ones(4, 2)))
        trainer.save_checkpoint("a.ckpt")
    else:
        print(Model.from_checkpoint("a.ckpt").hparams.environment == nshenv.load("record.json"))
"""


def test_nshtrainer_takes_a_record_in_its_config_and_in_a_models_hparams():
    write(".", {"main.py": NSHTRAINER})
    run(sys.executable, "main.py", "fit")
    assert run(sys.executable, "main.py", "load").stdout == "True\n"
    assert nshenv.load("a.ckpt") == nshenv.load("record.json")


class WithRecord(Tiny):
    def __init__(self, environment: nshenv.EnvironmentConfig | None = None):
        super().__init__()
        self.save_hyperparameters()


@pytest.mark.filterwarnings("ignore")
def test_lightning_cli_reads_back_the_config_that_it_wrote(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    os.environ["MY_SETTING"] = "1"
    record = capture(skip="linux.version")
    record.python_packages = {"torch": record.python_packages["torch"]}
    callback = {
        "class_path": "nshenv.lightning.EnvironmentDumpCallback",
        "init_args": {"variables": ["MY_SETTING"]},
    }
    config = {
        "model": {"environment": record.model_dump(mode="json")},
        "trainer": {"max_steps": 1, "callbacks": [callback]},
    }
    write(".", {"first.yaml": yaml.dump(config)})
    for file in ("first.yaml", "lightning_logs/version_0/config.yaml"):
        LightningCLI(WithRecord, args=["fit", "--config", file])
    assert nshenv.load("lightning_logs/version_1/config.yaml") == record
    assert nshenv.load("environment_v1.json").environment_variables["MY_SETTING"] == "1"
