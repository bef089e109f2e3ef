import os
import platform

import pytest
import yaml
from packaging.pylock import Pylock

import nshenv
from nshenv import EnvironmentConfig
from nshenv._system.toml import loads
from support import UV, Venv, changed, cli, commit, pyproject, write


def export(format="requirements", status=0, **fields):
    nshenv.save(EnvironmentConfig(**fields), "record.json", overwrite=True)
    return cli("export", "record.json", "--format", format, status=status)


@pytest.mark.network
def test_the_requirements_really_install(tmp_path):
    commit(tmp_path / "mono", {"sub/pyproject.toml": pyproject("fromgit", "flit_core"), "sub/fromgit.py": ""})
    first = Venv(tmp_path / "first").install("six==1.16.0", f"git+file://{tmp_path}/mono#subdirectory=sub")
    nshenv.save(first.capture(), "record.json")
    commit(tmp_path / "mono")
    write(".", {"requirements.txt": cli("export", "record.json").stdout})
    second = Venv(tmp_path / "second").install("--no-deps", "-r", "requirements.txt")
    assert changed(nshenv.diff("record.json", second.capture())) == {}


def test_torch_gets_its_index_and_what_cannot_be_installed_is_reported():
    checkout = {
        "root": "/gone",
        "commit_hash": "a" * 40,
        "remote_url": "git@example.invalid:a/b",
        "is_pushed": True,
    }
    packages = {
        "torch": {"version": "2.4.0+cu121"},
        "apex": {"version": "0.1+mine"},
        "odd": {"version": "1.0-custom"},
        "local": {"version": "1", "url": "file:///no/such/folder"},
        "own": {"version": "1", "url": "file:///gone/sub", "editable": True, "git": checkout},
    }
    finished = export(python_packages=packages)
    assert [line for line in finished.stdout.splitlines() if line[0] != "#"] == [
        "--extra-index-url https://download.pytorch.org/whl/cu121",
        "apex==0.1+mine",
        f"own @ git+ssh://git@example.invalid/a/b@{'a' * 40}#subdirectory=sub",
        "torch==2.4.0+cu121",
    ]
    for name in ("apex", "odd", "local"):
        assert f"# {name}: " in finished.stdout and f"nshenv: {name}: " in finished.stderr


@pytest.mark.network
def test_a_conda_environment_file():
    conda = {
        "name": "lab",
        "packages": {"numpy": {"version": "1.26", "build": "py311_0", "channel": "conda-forge/linux-64"}},
    }
    packages = {
        "numpy": {"version": "1.26", "installer": "conda"},
        "six": {"version": "1.16.0", "installer": "pip"},
    }
    assert yaml.safe_load(export("conda", conda=conda, python_packages=packages).stdout) == {
        "name": "lab",
        "channels": ["conda-forge"],
        "dependencies": ["numpy=1.26=py311_0", "pip", {"pip": ["six==1.16.0"]}],
    }


def test_a_records_text_never_becomes_a_requirements_option():
    for package in (
        {"version": "1 --hash=x"},
        {"version": "1", "url": "https://example.invalid/${HF_TOKEN}"},
    ):
        assert export(python_packages={"a": package}, status=2).stdout == ""


def test_only_torchs_own_packages_get_its_index_and_nshenv_is_never_asked_for():
    packages = {
        "torch": {"version": "2.4.0+rocm6.1"},
        "pytorch-triton-rocm": {"version": "3.0.0"},
        "dgl": {"version": "2.1.0+cu121"},
        "python-apt": {"version": "2.6.0", "path": "/usr/lib/python3/dist-packages"},
        "nshenv": {"version": "0.1.0"},
    }
    finished = export(python_packages=packages)
    assert [line for line in finished.stdout.splitlines() if line[0] != "#"] == [
        "--extra-index-url https://download.pytorch.org/whl/rocm6.1",
        "dgl==2.1.0+cu121",
        "pytorch-triton-rocm==3.0.0",
        "torch==2.4.0+rocm6.1",
    ]
    assert all(f"nshenv: {name}: " in finished.stderr for name in ("dgl", "python-apt", "nshenv"))


@pytest.mark.slow
def test_a_pylock_has_files_and_hashes_and_installs_or_else_is_not_written(tmp_path):
    os.environ["PATH"] += f"{os.pathsep}{os.path.dirname(UV)}"
    version = platform.python_version()
    text = export("pylock", python_version=version, python_packages={"six": {"version": "1.16.0"}}).stdout
    (package,) = Pylock.from_dict(loads(text)).packages
    assert (package.name, str(package.version), len(package.wheels[0].hashes["sha256"])) == (
        "six",
        "1.16.0",
        64,
    )
    write(".", {"pylock.toml": text})
    assert (
        Venv(tmp_path / "venv").install("-r", "pylock.toml").capture().python_packages["six"].version
        == "1.16.0"
    )
    for package in ({"version": "0.0.0.404"}, {"version": "1", "url": "file:///gone"}):
        finished = export("pylock", status=2, python_version=version, python_packages={"six": package})
        assert finished.stdout == "" and "no pylock was written" in finished.stderr
