"""The GPU path, through the real ctypes and pynvml, with a compiled stand-in for the driver."""

import importlib.util
import json
import os
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import pytest

import nshenv
from nshenv._system import process
from support import (
    DATA,
    PROJECT,
    Venv,
    capture,
    capture_in_child,
    changed,
    cli_process,
    dist_info,
    problems,
    python,
    run,
    wheel,
    write,
)

STANDINS = PROJECT / "tests" / "standins"
ONLY_GPUS = "skip=['git', 'python_packages', 'linux']"
H100, A100, MIG = (
    f"{prefix}-" + "-".join(byte * count for count in (4, 2, 2, 2, 6))
    for prefix, byte in (("GPU", "a0"), ("GPU", "a1"), ("MIG", "b2"))
)
STARTED = "import torch; torch.cuda.init()"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Where the CUDA toolkit is installed, it is compiled against the real `cuda.h`."""
    path, headers = tmp_path_factory.mktemp("driver") / "driver.so", Path("/usr/local/cuda/include")
    real = ["-DREAL_HEADER", f"-I{headers}"] if (headers / "cuda.h").exists() else []
    run("gcc", "-shared", "-fPIC", *real, "-o", path, STANDINS / "driver.c")
    return path


@pytest.fixture
def site(tmp_path):
    """A CUDA build of torch with its wheels, and no driver."""
    folder = tmp_path / "site"
    shutil.copytree(STANDINS / "torch", folder / "torch")
    write(
        folder,
        {"torch/version.py": "__version__ = '2.4.0+cu121'\ncuda: Optional[str] = '12.1'\nhip = None\n"},
    )
    requires = "Requires-Dist: nvidia-cudnn-cu12==9.1.0.70\nRequires-Dist: nvidia-nccl-cu12==2.21.5\n"
    dist_info(folder, "torch", "2.4.0", requires)
    dist_info(folder, "nvidia-cudnn-cu12", "9.1.0.70")
    dist_info(folder, "nvidia-nccl-cu12", "2.21.5")
    os.environ.update(PYTHONPATH=str(folder), STANDIN_LOG=str(tmp_path / "log"))
    return folder


@pytest.fixture
def driver(site, library, tmp_path):
    folder = tmp_path / "driver"
    folder.mkdir()
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        shutil.copy(library, folder / name)
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(
        filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    )
    return folder


def processes_that(did):
    """The ids of the processes that started CUDA, or that imported torch."""
    log = Path(os.environ["STANDIN_LOG"] + {"started CUDA": "", "imported torch": "-torch"}[did])
    return set(log.read_text().split()) if log.exists() else set()


def read(setup="", timeout=30, **env):
    record = capture_in_child(setup, f"{ONLY_GPUS}, timeout={timeout}", env=env)
    return record.hardware, problems(record)


def gpu_fields(hardware):
    return hardware.model_dump(include={"gpu_count", "gpus", "cuda"})


@pytest.mark.slow
def test_a_capture_imports_no_torch_and_starts_cuda_only_in_a_child(driver):
    hardware, failed = read("import os; open('pid', 'w').write(str(os.getpid()))", CUDA_VISIBLE_DEVICES="1,0")
    assert (failed, processes_that("imported torch")) == ({}, set())
    assert (
        len(processes_that("started CUDA") - {Path("pid").read_text()})
        == len(processes_that("started CUDA"))
        == 1
    )
    assert [(gpu.index, gpu.name) for gpu in hardware.gpus] == [(0, "NVIDIA A100"), (1, "NVIDIA H100")]
    assert hardware.gpus[1] == nshenv.EnvironmentGPUConfig(
        index=1, name="NVIDIA H100", total_memory=79 << 30, major=9, minor=0, multi_processor_count=132,
        uuid=H100, source="cuda",
    )  # fmt: skip
    assert hardware.cuda == nshenv.EnvironmentCUDAConfig(
        is_available=True,
        version="12.1",
        cudnn_version=90100,
        nccl_version="2.21.5",
        driver_version="580.65.06",
    )


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "uuids"), [("1,0", [A100, H100]), (MIG, [MIG])])
def test_the_command_line_and_a_process_that_started_cuda_agree(driver, site, setting, uuids):
    # torch was compiled with another NCCL than the wheel that it loads.
    shutil.rmtree(site / "nvidia_nccl_cu12-2.21.5.dist-info")
    dist_info(site, "nvidia-nccl-cu12", "2.27.3")
    os.environ.update(CUDA_VISIBLE_DEVICES=setting, STANDIN_TORCH="miscount")
    outside = nshenv.EnvironmentConfig.model_validate_json(cli_process("capture").stdout).hardware
    inside, _ = read(STARTED + "; import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''")
    assert gpu_fields(inside) == gpu_fields(outside)
    assert ([gpu.uuid for gpu in inside.gpus], inside.cuda.nccl_version) == (uuids, "2.27.3")


@pytest.mark.slow
def test_a_lock_and_the_values_of_the_first_release_still_hold(driver, site, tmp_path):
    zipfile.ZipFile(DATA / "releases/first.zip").extractall(tmp_path / "first")
    first = f"import sys; sys.path.insert(0, {str(tmp_path / 'first')!r})\n"
    first += "import nshenv; nshenv.write_lock('env.lock', only='accelerator'); assert 'first' in nshenv.__file__\n"
    old = json.loads(
        python(first + "print(nshenv.EnvironmentHardwareConfig.from_current_environment().model_dump_json())")
    )
    cli_process("check", "env.lock")
    new = gpu_fields(read()[0])
    assert [gpu.pop("source") for gpu in (*old["gpus"], *new["gpus"])] == ["torch", "torch", "cuda", "cuda"]
    assert new == {name: old[name] for name in new}


@pytest.mark.slow
@pytest.mark.parametrize(("cudnn", "number"), [("9.1.0.70", 90100), ("8.9.2.26", 8902)])
def test_without_a_driver_no_child_starts_and_build_facts_come_from_files(site, cudnn, number):
    shutil.rmtree(site / "nvidia_cudnn_cu12-9.1.0.70.dist-info")
    dist_info(site, "nvidia-cudnn-cu12", cudnn)
    dist_info(site, "nvidia-cudnn-cu11", "8.5.0.96")
    hardware, failed = read("import os; os.posix_spawnp = None")
    assert (hardware.gpu_count, hardware.gpus, failed) == (0, [], {})
    assert hardware.cuda == nshenv.EnvironmentCUDAConfig(
        is_available=False, version="12.1", cudnn_version=number, nccl_version="2.21.5"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "uuids"),
    [
        ("", []),
        ("1,0", [A100, H100]),
        ("0,-1,1", [H100]),
        ("0,0", []),
        ("GPU-a1", [A100]),
        ("GPU-a", []),
        (MIG, [MIG]),
        (f"MIG-{A100}/5/0", [MIG]),
    ],
)
def test_where_cuda_does_not_start_nvml_gives_the_visible_devices(driver, setting, uuids):
    hardware, failed = read(CUDA_VISIBLE_DEVICES=setting, STANDIN_CUDA="803")
    assert [(gpu.uuid, gpu.source) for gpu in hardware.gpus] == [(uuid, "nvml") for uuid in uuids]
    assert (hardware.gpu_count, hardware.cuda.is_available, failed) == (len(uuids), False, {})


@pytest.mark.slow
def test_without_torch_a_visible_gpu_is_available(driver, site, tmp_path):
    shutil.rmtree(site)
    record = capture_in_child("", f"strict=True, python={str(Venv(tmp_path / 'venv').python)!r}")
    assert (record.torch, record.hardware.gpu_count, record.hardware.cuda.is_available) == (None, 2, True)


@pytest.mark.slow
def test_a_driver_too_old_for_torch_shows_its_gpus_as_not_available(driver):
    hardware, _ = read(STANDIN_GPU="old")
    assert (hardware.gpu_count, hardware.cuda.is_available) == (2, False)


@pytest.mark.slow
@pytest.mark.parametrize("cuda", [{}, {"STANDIN_CUDA": "999"}])
@pytest.mark.parametrize(
    ("mode", "name"), [("lost", "NVIDIA H100"), ("latin", "NVIDIA H\ufffd"), ("unified", "NVIDIA H100")]
)
def test_an_odd_gpu_costs_no_other(driver, cuda, mode, name):
    hardware, failed = read(CUDA_VISIBLE_DEVICES="0", STANDIN_GPU=mode, **cuda)
    assert ([gpu.name for gpu in hardware.gpus], failed) == ([name], {})
    assert (hardware.gpus[0].total_memory is None) is (mode == "unified" and bool(cuda))


@pytest.mark.slow
def test_a_visible_gpu_that_is_lost_is_a_problem_and_not_one_gpu_fewer(driver):
    hardware, failed = read(STANDIN_GPU="lost", STANDIN_CUDA="999")
    assert hardware.gpu_count is None and "GPU 1 cannot be read" in failed["hardware.gpu_count"]


@pytest.mark.slow
def test_a_driver_without_nvml_gives_its_gpus(driver):
    (driver / "libnvidia-ml.so.1").unlink()
    hardware, failed = read()
    assert (hardware.gpu_count, hardware.cuda.driver_version, failed) == (2, None, {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "source", "field"),
    [
        ({"STANDIN_CUDA": "hang"}, "nvml", "is_available"),
        ({"STANDIN_CUDA": "crash"}, "nvml", "is_available"),
        ({"STANDIN_NVML": "hang"}, "cuda", "driver_version"),
        ({"STANDIN_NVML": "18"}, "cuda", "driver_version"),
    ],
)
def test_one_failing_library_costs_one_field(driver, env, source, field):
    hardware, failed = read(timeout=6, **env)
    assert list(failed) == [f"hardware.cuda.{field}"]
    assert [gpu.source for gpu in hardware.gpus] == [source, source]


@pytest.mark.slow
def test_a_crash_names_the_probe_once(driver):
    message = read(STANDIN_CUDA="crash")[1]["hardware.cuda.is_available"]
    assert message.startswith("the GPU probe (cuda, nvml) failed: ")
    assert message.count("GPU probe") == 1


@pytest.mark.slow
def test_a_failed_probe_is_not_the_same_as_no_gpu(driver):
    hardware, failed = read(STANDIN_CUDA="crash", STANDIN_NVML="crash")
    assert (hardware.gpu_count, hardware.gpus) == (None, None)
    assert "failed" in failed["hardware.gpu_count"]


@pytest.mark.slow
def test_libraries_without_a_loaded_driver_are_no_gpu_and_no_problem(driver):
    hardware, failed = read(STANDIN_CUDA="100", STANDIN_NVML="9")
    assert (hardware.gpu_count, failed) == (0, {})


@pytest.mark.slow
@pytest.mark.parametrize("rival", ["site/torch/lib/libcudnn.so.9", "driver/libcudnn.so.9"])
def test_torch_is_asked_for_a_cudnn_that_is_not_the_wheels(driver, site, rival):
    shutil.rmtree(site / "nvidia_cudnn_cu12-9.1.0.70.dist-info")
    dist_info(site, "nvidia-cudnn-cu12", "9.9.0.1")
    write(".", {rival: ""})
    assert read()[0].cuda.cudnn_version == 90100
    hardware, failed = read(STANDIN_TORCH="crash")
    assert (hardware.gpu_count, list(failed)) == (2, ["hardware.cuda.cudnn_version"])


@pytest.mark.slow
def test_a_preloaded_nccl_is_the_one_recorded(driver, tmp_path):
    nccl = tmp_path / "libnccl.so.2"
    run("gcc", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", "-o", nccl, STANDINS / "driver.c")
    assert read(LD_PRELOAD=nccl)[0].cuda.nccl_version == "2.27.3"


@pytest.mark.slow
def test_another_gpu_model_is_reported_alone(driver):
    before, after = capture_in_child(), capture_in_child(env={"STANDIN_GPU": "latin"})
    assert changed(nshenv.diff(before, after)) == {"hardware.gpus.0.name": ["NVIDIA H100", "NVIDIA H\ufffd"]}


def test_a_rocm_build_is_asked_when_the_amd_driver_is_there(site, library):
    write(site, {"torch/version.py": "__version__ = '2.4.0+rocm6.1'\ncuda = None\nhip = '6.1.40091'\n"})
    setup = "import nshenv._probes.gpu as s; s.AMD_FILES = ['/']"
    hardware, failed = read(setup, STANDIN_ROCM=library, STANDIN_TORCH="miscount")
    assert ([gpu.source for gpu in hardware.gpus], failed) == (["torch", "torch"], {})
    assert (hardware.cuda.version, hardware.cuda.hip_version) == (None, "6.1.40091")


@pytest.mark.parametrize(
    ("version", "setup"),
    [
        ("__version__ = '2.8.0'\nxpu: Optional[str] = '20250101'\n", ""),
        (
            "__version__ = '2.8.0'\n",
            "import nshenv._probes.gpu as g, types; g.sys = types.SimpleNamespace(platform='darwin'); "
            "g.platform.machine = 'arm64'.lower",
        ),
    ],
)
def test_intels_and_apples_gpus_are_not_recorded_rather_than_none(site, version, setup):
    write(site, {"torch/version.py": version})
    record = capture_in_child(setup, ONLY_GPUS)
    assert (record.hardware.gpu_count, record.hardware.gpus, problems(record)) == (None, None, {})
    assert {"hardware.gpu_count", "hardware.gpus"} <= {*record.not_recorded}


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


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    ["nshenv.EnvironmentConfig.from_current_environment", "lambda **more: nshenv.record_run('run', **more)"],
)
def test_a_capture_leaves_torchs_one_check_of_cudnn_to_the_job(driver, call):
    write(driver, {"libcudnn.so.9": ""})
    code = f"""
        import nshenv, torch
        torch.cuda.init()
        print(({call})({ONLY_GPUS}).hardware.cuda.cudnn_version)
        try:
            torch.backends.cudnn.version()
        except RuntimeError as error:
            print(error)
    """
    assert python(code, env={"STANDIN_TORCH": "cudnn"}) == "90100\ncuDNN version incompatibility"


@pytest.mark.parametrize("on_disk", ["2.21.5", "2.28.9"])
def test_of_two_wheels_with_one_library_the_one_on_disk_gives_the_version(site, on_disk):
    shutil.rmtree(site / "nvidia_nccl_cu12-2.21.5.dist-info")
    releases = {"nvidia_nccl_cu12": "2.21.5", "nvidia_nccl_cu13": "2.28.9"}
    for name, release in sorted(releases.items(), key=lambda item: item[1] == on_disk):
        with zipfile.ZipFile(wheel(".", name, release, {"nvidia/nccl/lib/libnccl.so.2": release})) as archive:
            archive.extractall(site)
    record = capture(python=sys.executable, builds=True, skip=["git", "linux"])
    assert record.hardware.cuda.nccl_version == on_disk
    lost = [name for name, item in record.python_packages.items() if item.overwritten_by and "nccl" in name]
    assert lost == ["nvidia-nccl-cu13" if on_disk == "2.21.5" else "nvidia-nccl-cu12"]


@pytest.mark.slow
def test_an_old_pynvml_that_gives_bytes_and_knows_no_mig(driver, site):
    old = f"""
        exec(open({importlib.util.find_spec("pynvml").origin!r}).read())
        for name in ("nvmlSystemGetDriverVersion", "nvmlDeviceGetName", "nvmlDeviceGetUUID"):
            globals()[name] = lambda *handle, new=globals()[name]: new(*handle).encode()
        del nvmlDeviceGetMaxMigDeviceCount, nvmlDeviceGetCudaComputeCapability
    """
    write(site, {"pynvml.py": old})
    hardware, failed = read(STANDIN_CUDA="803")
    assert (hardware.cuda.driver_version, failed) == ("580.65.06", {})
    assert (hardware.gpus[0].name, hardware.gpus[0].uuid) == ("NVIDIA H100", H100)
