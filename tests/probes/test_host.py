import hashlib
import os
import pwd
import sys
from pathlib import Path

import psutil
import pytest

import nshenv
from nshenv import EnvironmentClassInformationConfig as ClassInformation
from nshenv._probes import hardware as hardware_probe
from support import capture, capture_in_child, problems, run, write


def test_values_agree_with_the_system():
    record = capture()
    assert abs(record.linux.uptime.total_seconds() - float(Path("/proc/uptime").read_text().split()[0])) < 60
    assert record.linux.libc == run("getconf", "GNU_LIBC_VERSION").stdout.strip()
    assert [record.linux.system, record.linux.release, record.linux.machine] == run(
        "uname", "-srm"
    ).stdout.split()
    assert (record.linux.user, record.linux.uid) == (run("id", "-un").stdout.strip(), os.getuid())
    assert record.hardware.ram_total == int(Path("/proc/meminfo").read_text().split()[1]) * 1024
    assert record.hardware.disk_total == int(run("df", "-B1", "--output=size", ".").stdout.split()[1])
    assert (record.python_version, record.python_executable) == (sys.version, Path(sys.executable))


@pytest.mark.slow
def test_affinity_is_the_jobs_share_beside_the_hosts_total():
    hardware = capture_in_child("import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])").hardware
    assert (hardware.cpu_count_available, hardware.cpu_count_logical) == (1, os.cpu_count())


V2 = "30 1 0:26 / {0}/fs rw shared:4 - cgroup2 cgroup2 rw\n"
V1 = "31 1 0:27 {1} {0}/fs rw - cgroup cgroup rw,memory\n32 1 0:28 {1} {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"


@pytest.mark.parametrize(
    ("membership", "mounts", "root", "files", "expected"),
    [
        ("0::/job/step", V2, "/", {"fs/job/step/memory.max": "max", "fs/job/step/cpu.max": "max 100000"}, (None, None)),
        (
            "0::/job/step", V2, "/",
            {"fs/job/memory.max": "1024", "fs/job/step/memory.max": "4096", "fs/job/cpu.max": "150000 100000"},
            (1024, 1.5),
        ),
        (
            "4:memory:/job/step\n2:cpu,cpuacct:/job", V1, "/",
            {
                "fs/job/step/memory.limit_in_bytes": "9223372036854771712", "fs/job/memory.limit_in_bytes": "2048",
                "cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "100000",
            },
            (2048, None),
        ),
        (
            "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc", V1, "/docker/abc",
            {"fs/memory.limit_in_bytes": "512", "cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"},
            (512, 2.0),
        ),
    ],
)  # fmt: skip
def test_the_tightest_cgroup_limit_wins(tmp_path, monkeypatch, membership, mounts, root, files, expected):
    write(tmp_path, {"cgroup": membership, "mountinfo": mounts.format(tmp_path, root), **files})
    monkeypatch.setattr(hardware_probe, "PROC", tmp_path)
    hardware = capture().hardware
    assert (hardware.ram_limit, hardware.cpu_quota) == expected


def test_an_unknown_frequency_is_null(monkeypatch):
    known = type("Frequency", (), {"current": 2400.0, "min": 0.0, "max": 0.0})
    monkeypatch.setattr(psutil, "cpu_freq", known)
    hardware = capture().hardware
    assert (hardware.cpu_frequency_current, hardware.cpu_frequency_min, hardware.cpu_frequency_max) == (
        2400,
        None,
        None,
    )


def test_ordinary_failures_cost_their_own_fields(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_freq", lambda: open("/no/such/cpufreq"))  # noqa: SIM115
    monkeypatch.setattr(os, "getuid", lambda: max(user.pw_uid for user in pwd.getpwall()) + 1)
    os.environ.update(PL_GLOBAL_SEED="abc", PL_SEED_WORKERS="1")
    record = capture(strict=False)
    assert set(problems(record)) == {
        "seed",
        *(f"hardware.cpu_frequency_{n}" for n in ("current", "min", "max")),
    }
    assert (record.linux.user, record.seed, record.seed_workers) == (None, None, True)
    with pytest.raises(nshenv.NshenvError, match=r"cannot read hardware\.cpu_frequency_current"):
        capture()


def test_a_deleted_working_directory(tmp_path):
    os.chdir(write(tmp_path / "gone", {"x": ""}))
    run("rm", "-r", tmp_path / "gone")
    record = capture(strict=False)
    assert "cwd" in problems(record)
    assert record.python_packages["pydantic"].version


def test_containers_modules_and_nshrunners_snapshot():
    os.environ.update(APPTAINER_CONTAINER="/images/a.sif", LOADEDMODULES="gcc/12:cuda/12.1")
    os.environ.update(NSHRUNNER_SNAPSHOT_DIR="/snapshots/1", NSHRUNNER_SNAPSHOT_MODULES="a,b")
    record = capture()
    assert record.linux.container.model_dump(exclude_none=True) == {
        "kind": "apptainer",
        "image": "/images/a.sif",
    }
    assert record.linux.loaded_modules == ["gcc/12", "cuda/12.1"]
    assert record.snapshot.model_dump() == {"snapshot_dir": Path("/snapshots/1"), "modules": ["a", "b"]}


def test_a_class_with_a_source_file():
    import json.decoder

    file = Path(json.decoder.__file__)
    assert ClassInformation.from_instance(json.JSONDecoder()) == ClassInformation(
        name="JSONDecoder",
        module="json.decoder",
        full_name="json.decoder.JSONDecoder",
        file_path=file,
        source_file_path=file,
        source_sha256=hashlib.sha256(file.read_bytes()).hexdigest(),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "name", "module"),
    [
        ("class Net: pass", "Net", "__main__"),
        ("space = {'__name__': 'json'}; exec('class Net: pass', space); Net = space['Net']", "Net", "json"),
        ("from collections import deque as Net", "deque", "collections"),
    ],
)
def test_a_class_without_a_source_file_has_null_paths(setup, name, module):
    model = capture_in_child(setup, "model=Net(), strict=True").model
    assert model == ClassInformation(name=name, module=module, full_name=f"{module}.{name}")


def test_given_nothing_it_describes_the_main_program(tmp_path):
    code = (
        "import nshenv; print(nshenv.EnvironmentClassInformationConfig.from_current_environment().file_path)"
    )
    assert run(sys.executable, write(tmp_path, {"go.py": code}) / "go.py").stdout.strip() == str(
        tmp_path / "go.py"
    )


def test_bytes_that_are_not_utf8_save_and_load(repo):
    odd = os.fsdecode(b"caf\xe9")
    os.chdir(write(repo / odd, {f"{odd}.py": "x"}))
    os.environ[f"NCCL_{odd}"] = odd
    record = capture()
    assert (record.cwd.name, record.environment_variables["NCCL_caf\\xe9"]) == ("caf\\xe9", "caf\\xe9")
    nshenv.save(record, "record.json")
    assert nshenv.load("record.json") == record == type(record).model_validate_json(record.model_dump_json())
    nshenv.save(nshenv.EnvironmentConfig(argv=[odd]), "assigned.json")
    assert nshenv.load("assigned.json").argv == ["caf\\xe9"]


@pytest.mark.torch
def test_torchs_switches_are_recorded_only_once_it_is_imported():
    before = capture_in_child(options="strict=True")
    assert before.torch.version == before.python_packages["torch"].version or "+cu" in before.torch.version
    assert "torch.cudnn_benchmark" in before.not_recorded
    mixed = """
        import torch
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("medium")
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        torch.backends.cudnn.conv.fp32_precision = "ieee"
    """
    after = capture_in_child(mixed)
    assert set(problems(after)) <= {"torch.float32_matmul_precision"}
    assert (after.torch.matmul_allow_tf32, after.torch.cudnn_allow_tf32) == (False, False)
    assert (after.torch.cudnn_benchmark, after.torch.default_dtype) == (True, "torch.float32")


@pytest.mark.torch
def test_torchs_wrappers_are_seen_through():
    import torch

    class Net(torch.nn.Linear):
        pass

    wrapped = torch.compile(torch.nn.DataParallel(Net(1, 1)), backend="eager")
    assert capture(model=wrapped).model.name == "Net"
