"""The GPU path, in real child processes, with a stand-in torch and NVML."""

import _ctypes
import os
import re
import shutil
import signal
from pathlib import Path

import pynvml
import pytest

import nshenv
from nshenv._probes import gpu_probe, gpu_sources
from nshenv._system import process
from support import PROJECT, Venv, capture, capture_in_child, changed, dist_info, problems, python, write

STANDINS = PROJECT / "tests" / "standins"


@pytest.fixture
def site(tmp_path):
    folder = tmp_path / "site"
    shutil.copytree(STANDINS, folder)
    write(
        folder,
        {"torch/version.py": "__version__ = '2.4.0+cu121'\ncuda: Optional[str] = '12.1'\nhip = None\n"},
    )
    os.environ.update(PYTHONPATH=str(folder), STANDIN_LOG=str(tmp_path / "initialised"))
    return folder


@pytest.fixture
def driver(site):
    """Any shared library, under NVML's name, is a driver to the loader."""
    maps = Path("/proc/self/maps").read_text()
    shutil.copy(
        getattr(_ctypes, "__file__", None) or re.search(r"/\S*libm\.so\S*", maps)[0],
        site / "libnvidia-ml.so.1",
    )
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(
        filter(None, [str(site), os.environ.get("LD_LIBRARY_PATH")])
    )


def initialisers():
    log = Path(os.environ["STANDIN_LOG"])
    return set(log.read_text().split()) if log.exists() else set()


NOTE_PID = "import os; open('pid', 'w').write(str(os.getpid()))\n"


@pytest.mark.parametrize(
    ("setup", "in_process"), [("", False), ("import torch", False), ("import torch; torch.cuda.init()", True)]
)
def test_torch_is_asked_in_process_only_once_cuda_is_initialised(driver, setup, in_process):
    hardware = capture_in_child(NOTE_PID + setup, "strict=True", env={"CUDA_VISIBLE_DEVICES": "1,0"}).hardware
    assert len(initialisers()) == 1
    assert (Path("pid").read_text() in initialisers()) is in_process
    assert [(gpu.index, gpu.name) for gpu in hardware.gpus] == [(0, "NVIDIA A100"), (1, "NVIDIA H100")]
    assert hardware.gpus[1] == nshenv.EnvironmentGPUConfig(
        index=1, name="NVIDIA H100", total_memory=79 << 30, major=9, minor=0, multi_processor_count=132,
        uuid="GPU-aa01", source="torch",
    )  # fmt: skip
    assert hardware.cuda == nshenv.EnvironmentCUDAConfig(
        is_available=True,
        version="12.1",
        cudnn_version=90100,
        nccl_version="2.21.5",
        driver_version="580.65.06",
    )


@pytest.mark.parametrize(("cudnn", "number"), [("9.1.0.70", 90100), ("8.9.2.26", 8902)])
def test_without_a_driver_no_child_starts_and_build_facts_come_from_files(site, cudnn, number):
    dist_info(site, "nvidia-cudnn-cu12", cudnn)
    dist_info(site, "nvidia-cudnn-cu11", "8.5.0.96")
    dist_info(site, "nvidia-nccl-cu12", "2.20.5")
    forbid = "import subprocess; subprocess.Popen = None"
    hardware = capture_in_child(forbid, "strict=True, skip=['git', 'python_packages']").hardware
    assert (hardware.gpu_count, hardware.gpus) == (0, [])
    assert hardware.cuda == nshenv.EnvironmentCUDAConfig(
        is_available=False, version="12.1", cudnn_version=number, nccl_version="2.20.5"
    )


@pytest.mark.parametrize(
    ("setting", "uuids"),
    [
        (None, ["GPU-aa01", "GPU-aa11"]),
        ("", []),
        ("1,0", ["GPU-aa11", "GPU-aa01"]),
        ("0,-1,1", ["GPU-aa01"]),
        ("1,7,0", ["GPU-aa11"]),
        ("0,0", []),
        ("GPU-aa1", ["GPU-aa11"]),
        ("GPU-aa", []),
        ("MIG-bb21", ["MIG-bb21"]),
        ("MIG-GPU-aa11/5/0", ["MIG-bb21"]),
    ],
)
def test_without_torch_nvml_gives_the_visible_devices_in_order(driver, tmp_path, setting, uuids):
    shutil.rmtree(tmp_path / "site" / "torch")
    env = {} if setting is None else {"CUDA_VISIBLE_DEVICES": setting}
    record = capture_in_child("", f"strict=True, python={str(Venv(tmp_path / 'venv').python)!r}", env=env)
    assert record.torch is None
    assert [(gpu.uuid, gpu.source, gpu.multi_processor_count) for gpu in record.hardware.gpus] == [
        (uuid, "nvml", None) for uuid in uuids
    ]
    assert (record.hardware.gpu_count, record.hardware.cuda.is_available) == (len(uuids), bool(uuids))


def test_a_gpu_that_torch_cannot_use_is_listed_and_marked(driver):
    hardware = capture_in_child("", "strict=True", env={"STANDIN_TORCH": "no devices"}).hardware
    assert (hardware.gpu_count, hardware.gpus[0].source, hardware.cuda.is_available) == (2, "nvml", False)


def test_another_gpu_model_is_reported_alone(driver):
    write("site", {"torch/version.py": "__version__ = '2.4.0+cpu'\n"})
    before, after = capture_in_child(), capture_in_child(env={"STANDIN_GPU": "NVIDIA H200"})
    assert changed(nshenv.diff(before, after)) == {"hardware.gpus.0.name": ["NVIDIA H100", "NVIDIA H200"]}
    assert not initialisers()


def test_a_rocm_build_is_asked_when_the_amd_driver_is_there(site):
    write(site, {"torch/version.py": "__version__ = '2.4.0+rocm6.1'\ncuda = None\nhip = '6.1.40091'\n"})
    hardware = capture_in_child(
        "import nshenv._probes.gpu_sources as s; s.AMD_FILES = ['/']", "strict=True"
    ).hardware
    cuda = hardware.cuda
    assert (hardware.gpu_count, cuda.version, cuda.hip_version, cuda.driver_version) == (
        2,
        None,
        "6.1.40091",
        None,
    )


@pytest.mark.parametrize(("fault", "message"), [("hang", "time limit"), ("crash", "failed")])
def test_a_failed_probe_is_not_the_same_as_no_gpu(driver, repo, fault, message):
    record = capture_in_child("", "timeout=6", env={"STANDIN_TORCH": fault}, timeout=100)
    assert (record.hardware.gpu_count, record.hardware.gpus) == (None, None)
    assert message in problems(record)["hardware.gpu_count"]
    assert all(field.startswith(("hardware.gpu", "hardware.cuda")) for field in problems(record))
    assert record.hardware.cuda.driver_version == "580.65.06"
    assert record.git.is_dirty is False


@pytest.mark.parametrize(
    ("env", "field"),
    [
        ({"STANDIN_TORCH": "cudnn"}, "cudnn_version"),
        ({"STANDIN_NVML": "18"}, "driver_version"),
        ({"STANDIN_NVML": "hang"}, "driver_version"),
    ],
)
def test_one_failing_library_costs_one_field(driver, env, field):
    record = capture_in_child("", "timeout=8", env=env, timeout=100)
    assert list(problems(record)) == [f"hardware.cuda.{field}"]
    assert (record.hardware.gpu_count, getattr(record.hardware.cuda, field)) == (2, None)


def test_a_library_without_a_loaded_driver_is_no_gpu_and_no_problem(driver):
    assert capture_in_child("", "strict=True", env={"STANDIN_NVML": "9"}).hardware.gpu_count == 0
    assert not initialisers()


def test_a_single_gpu_can_be_read_by_its_index(driver):
    code = "from nshenv import EnvironmentGPUConfig as G; print([G.from_current_environment(i).name for i in (1, 2)])"
    assert python(code) == "['NVIDIA A100', None]"


def test_a_child_that_cannot_be_killed_is_not_waited_for(monkeypatch):
    stuck = []
    monkeypatch.setattr(os, "killpg", lambda child, _: stuck.append(child))
    with pytest.raises(nshenv.NshenvError, match="time limit"):
        process.run(["sleep", "600"], process.deadline_in(0.1))
    os.kill(stuck[0], signal.SIGKILL)
    assert os.waitpid(stuck[0], 0)[1] == signal.SIGKILL


def test_the_real_nvml_binding_has_what_the_probe_calls(monkeypatch):
    names = set(re.findall(r"nvml\.(\w+)", Path(gpu_probe.__file__).read_text()))
    assert len(names) > 10
    assert not {name for name in names if not hasattr(pynvml, name)}
    monkeypatch.setattr(gpu_sources, "NVIDIA_FILES", ["/"])
    assert capture().hardware.gpu_count is not None
