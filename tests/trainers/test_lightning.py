import copy
import dataclasses
import errno
import json
import os
import pickle
import pickletools
import re
import signal
import sys
import threading
import zipfile
from pathlib import Path
from typing import Annotated

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

import nshenv
import nshenv.lightning
from nshenv._storage.attempts import NewRun
from nshenv.lightning import EnvironmentDumpCallback
from support import BIN, PROJECT, cli, dist_info, git, python, run, write
from tiny import Tiny, make_trainer

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.torch]


def checkpoint():
    return next(Path().rglob("*.ckpt"))


def fit(*callbacks, model=None, ckpt_path=None, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(model or Tiny(), ckpt_path=ckpt_path)
    return trainer


@dataclasses.dataclass
class Settings:
    width: int = 2


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return self.trainer.lightning_module.train_dataloader()


def test_a_fit_is_recorded_in_the_folder_the_checkpoint_and_the_loggers(repo):
    lightning.seed_everything(7, workers=True)
    model, callback = Tiny(), EnvironmentDumpCallback(git_root=repo)
    model.config = Settings()
    trainer = make_trainer(
        callback, default_root_dir="run", logger=[CSVLogger("csv"), TensorBoardLogger("tb")]
    )
    trainer.validate(model, [1], verbose=False)
    assert not os.path.exists("run")
    trainer.fit(model, datamodule=Data())
    record = nshenv.load("run/environment.json")
    assert (record.model.name, record.datamodule.name, record.config.name) == ("Tiny", "Data", "Settings")
    assert (record.seed, record.seed_workers, record.problems) == (7, True, [])
    assert (record.base_dir, record.log_dir) == (repo / "run", repo / "csv/lightning_logs/version_0")
    assert record.checkpoint_dir == checkpoint().parent.absolute()
    assert nshenv.load(checkpoint()) == record
    logged = (record.log_dir / "hparams.yaml").read_text()
    assert git(repo, "rev-parse", "HEAD") in logged and record.fingerprint() in logged
    assert any(record.fingerprint().encode() in path.read_bytes() for path in Path("tb").rglob("events*"))
    assert isinstance(pickle.loads(pickle.dumps(copy.deepcopy(callback))), EnvironmentDumpCallback)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_loads_without_nshenv_and_serves_as_a_record_without_torch(repo, weights_only):
    write(repo, {"train.py": "edited"})
    saver = ModelCheckpoint(save_weights_only=weights_only)
    fit(EnvironmentDumpCallback(git_root=repo), saver, default_root_dir="../run")
    path = saver.best_model_path
    assert torch.load(path, weights_only=True)["global_step"] == 2
    with zipfile.ZipFile(path) as archive:
        (pickled,) = (archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    imported = {name for opcode, name, _ in pickletools.genops(pickled) if opcode.name == "GLOBAL"}
    assert {re.split("[. ]", name)[0] for name in imported} == {"collections", "torch"}
    assert (
        python("import sys, nshenv; print(nshenv.load(sys.argv[1]).model.name, 'torch' in sys.modules)", path)
        == "Tiny False"
    )
    for command in (
        ["show", path],
        ["diff", path],
        ["check", path],
        ["restore", path, "../again", "--yes", "--code-only"],
    ):
        cli(*command)
    assert Path("../again/code/train.py").read_text() == "edited"


def test_a_path_among_the_hyperparameters_does_not_hide_the_record():
    model = Tiny()
    model._set_hparams({"data": Path("/data")})
    fit(EnvironmentDumpCallback(), model=model)
    assert b"pathlib" in checkpoint().read_bytes()
    assert nshenv.load(checkpoint()).model.name == "Tiny"


def test_drift_is_measured_against_the_checkpoint_not_the_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.syspath_prepend(tmp_path / "site")
    fit(EnvironmentDumpCallback())
    first, resumed = Path("environment.json").read_bytes(), checkpoint()
    fit(EnvironmentDumpCallback(on_drift="error"), ckpt_path=resumed, max_steps=3, enable_checkpointing=False)
    dist_info(tmp_path / "site", "late", "1.0")
    fit(EnvironmentDumpCallback(on_drift="error"), enable_checkpointing=False)
    assert "drifted" not in caplog.text
    assert fit(EnvironmentDumpCallback(), ckpt_path=resumed, max_steps=3).global_step == 3
    assert "python_packages.late.version: (none) -> 1.0 (added)" in caplog.text
    assert (Path("environment.json").read_bytes(), len(list(Path().glob("*.json")))) == (first, 4)


def test_the_write_does_not_delay_training_and_finishes_though_training_fails(monkeypatch):
    trained, add = threading.Event(), NewRun.write
    monkeypatch.setattr(NewRun, "write", lambda *arguments: trained.wait(60) and add(*arguments))

    class Failing(lightning.Callback):
        def on_train_batch_end(self, *_):
            assert not os.path.exists("environment.json")
            trained.set()
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(EnvironmentDumpCallback(), Failing())
    assert nshenv.load("environment.json").model.name == "Tiny"


def test_a_write_that_hangs_is_given_up(monkeypatch, caplog):
    released = threading.Event()
    monkeypatch.setattr(NewRun, "write", lambda *_: released.wait(600))
    fit(EnvironmentDumpCallback(timeout=1))
    released.set()
    assert "without its environment record: there was no answer within" in caplog.text


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_is_a_warning(monkeypatch, caplog, number):
    def fail(_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fail)
    assert fit(EnvironmentDumpCallback(async_dump=False), enable_checkpointing=False).global_step == 2
    assert (os.strerror(number) in caplog.text, os.listdir()) == (True, [])


def test_a_broken_lock_stops_the_fit(tmp_path, monkeypatch):
    nshenv.write_lock("env.lock")
    monkeypatch.syspath_prepend(dist_info(tmp_path / "site", "late", "1.0").parent)
    with pytest.raises(nshenv.NshenvError, match="late"):
        fit(EnvironmentDumpCallback(lock="env.lock", on_drift="ignore"))
    assert os.path.exists("environment.refused")


SCRIPT = """
    import json, os, pathlib, sys, nshenv
    from lightning.pytorch.strategies import ModelParallelStrategy
    from nshenv.lightning import EnvironmentDumpCallback
    from tiny import Tiny, make_trainer
    if __name__ == "__main__":
        sys.path.append(os.environ.get("SLURMD_NODENAME", "site"))
        options = json.loads(sys.argv[1])
        resumed, workers = options.pop("resume", None), options.pop("workers", 0)
        if options["strategy"] == "sharded":
            options["strategy"] = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        callback = EnvironmentDumpCallback(on_drift="error", ignore="run.arguments")
        trainer = make_trainer(callback, default_root_dir="run", **options)
        try:
            trainer.fit(Tiny(workers), ckpt_path=resumed)
        except nshenv.NshenvError as error:
            batches = trainer.lightning_module.batches_seen
            pathlib.Path(f"stopped{trainer.global_rank}").write_text(f"{batches} {error}")
"""


@pytest.fixture
def script():
    os.environ["PYTHONPATH"] = str(PROJECT / "tests")
    return write(".", {"fit.py": SCRIPT}) / "fit.py"


def test_two_sharded_ranks_write_one_record_and_drift_stops_both_before_a_step(script):
    options = {"strategy": "sharded", "devices": 2}
    run(sys.executable, script, json.dumps(options))
    assert [path.name for path in Path("run").glob("*.json")] == ["environment.json"]
    resumed = nshenv.cluster.resolve_resume_path("run/checkpoints")
    assert resumed.is_dir() and nshenv.load(resumed) == nshenv.load("run/environment.json")
    dist_info("site", "late", "1.0")
    options |= {"max_steps": 4, "resume": str(resumed)}
    run(BIN / "torchrun", "--nproc-per-node=2", "--master-port=19612", script, json.dumps(options))
    for rank in range(2):
        assert Path(f"stopped{rank}").read_text().startswith("0 The run's environment has drifted")


def test_ddp_spawn_with_spawned_loader_workers(script):
    run(sys.executable, script, '{"strategy": "ddp_spawn", "devices": 2, "workers": 1}')
    (record,) = Path("run").glob("*.json")
    assert nshenv.load(checkpoint()) == nshenv.load(record)


def test_on_several_nodes_it_warns_when_they_differ_and_one_nodes_drift_stops_all(script, slurm):
    dist_info("127.0.0.2", "late", "1.0")
    options = '{"strategy": "ddp", "devices": 1, "num_nodes": 2}'
    output = slurm.batch(f"srun {sys.executable} {script} '{options}'", "-N2", "--ntasks-per-node=1")
    assert "The nodes of this run differ. 1 significant difference between 127.0.0.1 and 127.0.0.2" in output
    assert len(list(Path("run").glob("*.json"))) == 1
    options = json.dumps(json.loads(options) | {"max_steps": 4, "resume": str(checkpoint())})
    slurm.batch(f"srun {sys.executable} {script} '{options}'", "-N2", "--ntasks-per-node=1")
    for rank in range(2):
        assert re.match(r"0 .* the attempt before and node 1\.\n.*late", Path(f"stopped{rank}").read_text())


def test_under_lightnings_older_name():
    code = """
        import pytorch_lightning
        from nshenv.lightning import EnvironmentDumpCallback
        print(isinstance(EnvironmentDumpCallback(), pytorch_lightning.Callback))
    """
    assert python(code) == "True"


def test_a_wrong_option_fails_at_once_and_a_failing_property_costs_only_its_field():
    class Unready(Tiny):
        config = property(lambda self: 1 / 0)

    with pytest.raises(nshenv.NshenvError, match="unknown option sed"):
        EnvironmentDumpCallback(sed=1)
    fit(EnvironmentDumpCallback(), model=Unready())
    assert nshenv.load("environment.json").model.name == "Unready"


class Lab(nshenv.EnvironmentConfig):
    dataset: Annotated[str | None, nshenv.Kind.INPUTS, nshenv.ReadBy(lambda: os.environ["REVISION"])] = None


def test_a_subclass_is_recorded_and_its_drift_stops_a_resume(caplog):
    os.environ["REVISION"] = "v1"
    fit(EnvironmentDumpCallback(cls=Lab))
    assert (
        nshenv.load(checkpoint(), cls=Lab).dataset == nshenv.load("environment.json", cls=Lab).dataset == "v1"
    )
    os.environ["REVISION"] = "v2"
    resume = {"ckpt_path": checkpoint(), "max_steps": 3, "enable_checkpointing": False}
    with pytest.raises(nshenv.MismatchError, match="dataset: v1 -> v2"):
        fit(EnvironmentDumpCallback(cls=Lab, on_drift="error"), **resume)
    assert fit(EnvironmentDumpCallback(cls=Lab), **resume).global_step == 3
    assert "dataset: v1 -> v2" in caplog.text


def test_the_callback_tells_its_filename_and_async_dump():
    callback = EnvironmentDumpCallback("run.json", False)
    assert (callback.filename, callback.async_dump) == ("run.json", False)


def test_a_guarded_resume_from_a_checkpoint_without_a_record_says_so(caplog):
    fit()
    fit(EnvironmentDumpCallback(on_drift="error"), ckpt_path=checkpoint(), max_steps=3)
    assert "Drift cannot be measured" in caplog.text


def test_a_signal_handlers_exception_during_the_callbacks_work_stops_the_fit():
    class Interrupted(Tiny):
        @property
        def config(self):
            os.kill(os.getpid(), signal.SIGUSR2)
            threading.Event().wait(0.2)

    def handler(number, frame):
        raise TimeoutError("preempted")

    before = signal.signal(signal.SIGUSR2, handler)
    try:
        with pytest.raises(TimeoutError, match="preempted"):
            make_trainer(EnvironmentDumpCallback()).fit(Interrupted())
    finally:
        signal.signal(signal.SIGUSR2, before)
