import json

import pytest

import nshenv
from nshenv import EnvironmentConfig
from support import DATA, changed, cli, write

FOREIGN = sorted((DATA / "foreign").iterdir())
VERSIONS = {
    "lightning": "2.6.6", "nshconfig": "0.56.0", "numpy": "2.4.6", "psutil": "7.2.2", "pydantic": "2.14.4",
    "torch": "2.13.0+cpu", "typing-extensions": "4.16.0",
}  # fmt: skip


def ours(**versions):
    """The environment of the samples, as nshenv would have recorded it."""
    return EnvironmentConfig(
        schema_version=1,
        python_version="3.11.7 (another build)",
        python_implementation="CPython",
        python_packages={name: {"version": version} for name, version in (VERSIONS | versions).items()},
        linux={"system": "Linux", "machine": "x86_64", "libc": "glibc 2.36"},
        hardware={"gpu_count": 0, "gpus": [], "cuda": {"is_available": False}},
        torch={"version": "2.13.0+cpu", "git_version": "abc", "matmul_allow_tf32": False},
        git={"commit_hash": "2923322510214bc683e381ce672f7d87f6fbfdfd"},
        seed=7,
        seed_workers=True,
    )


def edited(name, **fields):
    document = json.loads((DATA / "foreign" / name).read_text()) | fields
    return write(".", {"edited.json": json.dumps(document)}) / "edited.json"


@pytest.mark.parametrize("path", FOREIGN, ids=lambda path: path.stem)
def test_what_a_format_never_held_is_no_difference_and_a_real_one_shows(path):
    nshenv.save(nshenv.load(path), "converted.json")
    for source in (path, "converted.json"):
        assert changed(nshenv.diff(source, ours())) == {}
        assert changed(nshenv.diff(source, ours(numpy="2.5.0"))) == {
            "python_packages.numpy.version": ["2.4.6", "2.5.0"]
        }
        nshenv.check(source, ours())
        with pytest.raises(nshenv.NshenvError, match=r"python_packages\.extra\.version"):
            nshenv.check(source, ours(extra="1.0"))
    assert "3.11.7" in cli("show", path).stdout


def test_the_formats_agree_with_each_other():
    assert not nshenv.diff(*FOREIGN)


def test_nshtrainers_quirks():
    path = DATA / "foreign/nshtrainer-environment.json"
    record = nshenv.load(path)
    assert (record.linux.uptime, record.hardware.cpu_frequency_max) == (None, None)
    assert not nshenv.diff(EnvironmentConfig.model_validate_json(path.read_text()), ours(nshconfig="0.56rc1"))
    assert list(changed(nshenv.diff(path, ours(), ours(torch="2.13.0+cu130")))) == [
        "python_packages.torch.version"
    ]


def test_stable_pretrainings_quirks():
    name = "stable-pretraining-environment.json"
    assert not nshenv.diff(DATA / "foreign" / name, ours(pip="25.0", setuptools="80.0"))
    failed = edited(
        name, packages={"pip_freeze": "Error: pip timed out", "key_packages": {"torch": "2.12.0"}}
    )
    assert list(changed(nshenv.diff(failed, ours()))) == ["python_packages.torch.version"]
    cuda = {"nvidia_smi_output": "NVIDIA H100, 580.1, 81559 MiB\n" * 2, "driver_version": "580.1"}
    record = nshenv.load(edited(name, cuda=cuda, slurm={"SLURM_JOB_ID": "9"}))
    assert (record.hardware.gpu_count, record.hardware.gpus[1].total_memory) == (2, 81559 << 20)
    assert (record.hardware.cuda.driver_version, record.slurm.job_id) == ("580.1", "9")


def test_the_training_locks_quirks():
    name = "training-environment-lock.json"
    assert nshenv.load(DATA / "foreign" / name).hardware.cuda.version is None
    assert nshenv.load(edited(name, torch=None)).torch is None
    device = {"index": 0, "name": "H100", "capability": [9, 0], "total_memory": 8}
    gpu = nshenv.load(edited(name, torch={"version": "2", "devices": [device]})).hardware.gpus[0]
    assert (gpu.name, gpu.major, gpu.minor) == ("H100", 9, 0)
