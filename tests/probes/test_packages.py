import json
import os
import sys
import zipfile

import pytest
from packaging.utils import canonicalize_name

import nshenv
from support import Venv, capture, capture_in_child, cli, commit, dist_info, problems, pyproject, run, write


@pytest.fixture
def venv(tmp_path):
    return Venv(tmp_path / "venv")


@pytest.mark.slow
def test_the_list_agrees_with_pip_and_the_record_is_small():
    listed = json.loads(run(sys.executable, "-m", "pip", "list", "--format=json").stdout)
    record = capture(strict=False)
    assert record.problems == []
    assert {name: package.version for name, package in record.python_packages.items()} == {
        canonicalize_name(item["name"]): item["version"] for item in listed
    }
    assert {"torch", "lightning"} <= record.python_packages.keys()
    nshenv.save(record, "record.json")
    # Half of nshtrainer's 98 kB for 112 packages.
    assert os.path.getsize("record.json") / len(listed) < 49_000 / 112


@pytest.mark.parametrize("version", ["2.4.0+cu121", "0.67b2", "1.0-custom"])
def test_a_version_is_kept_exactly_and_pip_is_not_needed(venv, version):
    dist_info(venv.site, "Some.Thing", version)
    packages = venv.capture().python_packages
    assert [(key, item.name, item.version, item.path) for key, item in packages.items()] == [
        ("some-thing", "Some.Thing", version, venv.site)
    ]


def test_odd_metadata_is_read_and_a_broken_package_is_a_problem(venv, tmp_path):
    write(
        venv.site,
        {
            "broken-1.0.dist-info/RECORD": "",
            "~orch-1.0.dist-info/METADATA": "Name: torch\nVersion: 1.0\n",
            "latin-1.0.dist-info/METADATA": b"Name: latin\r\nVersion: 1.0\r\nAuthor: Caf\xe9\r\n\r\nVersion: 9",
            "egg-2.0.egg-info/PKG-INFO": "Name: egg\nVersion: 2.0\nLicense: UNKNOWN\n",
            "egg-2.0.egg-info/requires.txt": "six\n[test]\npytest\n[:os_name=='nt']\ncolorama\n",
            "flat-3.0.egg-info": "Name: flat\nVersion: 3.0\n",
        },
    )
    (venv.site / "pipe-1.0.dist-info").mkdir()
    os.mkfifo(venv.site / "pipe-1.0.dist-info" / "METADATA")
    with zipfile.ZipFile("bundle.zip", "w") as archive:
        archive.writestr("zipped-4.0.dist-info/METADATA", "Name: zipped\nVersion: 4.0\n")
    os.environ["PYTHONPATH"] = str(tmp_path / "bundle.zip")
    record = venv.capture(strict=False)
    packages = record.python_packages
    assert {name: item.version for name, item in packages.items()} == {
        "egg": "2.0", "flat": "3.0", "latin": "1.0", "zipped": "4.0",
    }  # fmt: skip
    assert (packages["latin"].author, packages["egg"].license) == ("Caf\ufffd", None)
    assert packages["egg"].requires == ["six", "colorama; os_name=='nt'"]
    assert set(problems(record)) == {"python_packages.broken", "python_packages.pipe"}


def test_a_damaged_origin_costs_only_the_origin(venv):
    write(dist_info(venv.site, "thing", "1.0"), {"direct_url.json": "{"})
    record = venv.capture(strict=False)
    assert record.python_packages["thing"].version == "1.0"
    assert "python_packages.thing.commit" in problems(record)


def test_the_copy_that_python_would_import_wins(venv, tmp_path):
    dist_info(venv.site, "twice", "1.0")
    os.environ["PYTHONPATH"] = str(dist_info(tmp_path / "first", "twice", "2.0").parent)
    package = venv.capture().python_packages["twice"]
    assert (package.version, package.shadowed) == ("2.0", [f"1.0 in {venv.site}"])


def test_an_unreadable_record_among_two_copies_costs_no_package(venv):
    (dist_info(venv.site, "twice", "1.0") / "RECORD").mkdir()
    dist_info(venv.site, "twice", "2.0")
    dist_info(venv.site, "other", "1.0")
    record = venv.capture(strict=False)
    assert (set(record.python_packages), problems(record)) == ({"twice", "other"}, {})


@pytest.mark.slow
def test_importing_setuptools_changes_nothing():
    setup = "import setuptools, sys; assert any(entry.endswith('_vendor') for entry in sys.path)"
    assert capture_in_child(setup).python_packages == capture_in_child().python_packages


@pytest.mark.network
def test_real_vcs_local_and_editable_installs_keep_their_origin(venv, tmp_path):
    head = commit(
        tmp_path / "mono", {"sub/pyproject.toml": pyproject("fromgit", "flit_core"), "sub/fromgit.py": ""}
    )
    write(tmp_path / "local", {"pyproject.toml": pyproject("local", "flit_core"), "local.py": ""})
    edited = commit(tmp_path / "ed it", {"pyproject.toml": pyproject("edited"), "src/edited/__init__.py": ""})
    venv.install(f"git+file://{tmp_path}/mono#subdirectory=sub", tmp_path / "local", "-e", tmp_path / "ed it")
    packages = venv.capture().python_packages
    origins = {
        name: (item.url, item.commit, item.subdirectory, item.editable) for name, item in packages.items()
    }
    assert origins == {
        "fromgit": (f"file://{tmp_path}/mono", head, "sub", False),
        "local": (f"file://{tmp_path}/local", None, None, False),
        "edited": (f"file://{tmp_path}/ed%20it", None, None, True),
    }
    # The egg-info that the build left in `src` is no second copy.
    assert (packages["edited"].git.commit_hash, packages["edited"].shadowed) == (edited, None)


def test_setup_py_develop_is_an_editable_install(venv, tmp_path):
    head = commit(tmp_path / "old", {"setup.py": "", "old.egg-info/PKG-INFO": "Name: old\nVersion: 0.1\n"})
    write(venv.site, {"old.egg-link": f"{tmp_path}/old\n.", "easy-install.pth": f"{tmp_path}/old\n"})
    package = venv.capture().python_packages["old"]
    assert (package.editable, package.git.commit_hash) == (True, head)
    os.environ["PYTHONPATH"] = str(tmp_path / "old")
    assert venv.capture().python_packages["old"] == package


@pytest.mark.slow
def test_an_editable_install_that_git_ignores_has_no_commit_and_a_lock_holds_its_sources(venv, repo):
    head = commit(repo, {".gitignore": "vendor", "vendor/hidden/setup.py": "", "libs/seen/setup.py": ""})
    for name, folder in (("hidden", "vendor/hidden"), ("seen", "libs/seen")):
        origin = {"url": (repo / folder).as_uri(), "dir_info": {"editable": True}}
        dist_info(venv.site, name, "1.0", direct_url=origin)
    record = venv.capture()
    assert (record.python_packages["hidden"].git, record.python_packages["seen"].git.commit_hash) == (
        None,
        head,
    )
    with nshenv.CodeSnapshot("../frozen", include="vendor"):
        assert not nshenv.diff(record, venv.capture())
    nshenv.save(record, "../record.json")
    plan = cli("restore", "../record.json", "../again", "--dry-run").stdout
    assert f"hidden @ {(repo / 'vendor/hidden').as_uri()}" in plan and "again/code/libs/seen" in plan
    nshenv.write_lock("../code.lock", record, include="code")
    cli("check", "../code.lock", "--python", venv.python)
    write(repo, {"vendor/hidden/setup.py": "edited"})
    refusal = cli("check", "../code.lock", "--python", venv.python, status=1)
    assert "python_packages.hidden.source_sha256" in refusal.stdout


def test_a_conda_environment_and_its_build_paths(venv):
    dist_info(
        venv.site,
        "six",
        "1.16.0",
        direct_url={"url": "file:///tmp/build/six", "dir_info": {}},
        installer="conda",
    )
    channel = "https://conda.example.invalid/main/linux-64"
    write(venv.folder, {"conda-meta/ca-certs.x-2024.2-h06_0.json": json.dumps({"channel": channel})})
    record = venv.capture()
    assert record.python_packages["six"].url is None
    assert record.conda.model_dump() == {
        "prefix": venv.folder,
        "name": "venv",
        "packages": {"ca-certs.x": {"version": "2024.2", "build": "h06_0", "channel": channel}},
    }
    assert capture(python=Venv("plain").python).conda is None


def test_long_licences_and_requirements_for_extras_are_left_out(venv):
    headers = "License: BSD 3-Clause\n" + "        \n        Text of the licence.\n" * 500
    headers += "Requires-Dist: numpy>=1; os_name == 'posix'\n" + "Requires-Dist: x ; extra == 'dev'\n" * 300
    dist_info(venv.site, "long", "1", headers)
    dist_info(venv.site, "spdx", "1", "License: text\nLicense-Expression: MIT OR Apache-2.0\n")
    packages = venv.capture().python_packages
    assert (packages["long"].license, packages["spdx"].license) == ("BSD 3-Clause", "MIT OR Apache-2.0")
    assert packages["long"].requires == ["numpy>=1; os_name == 'posix'"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_folded_requirement_is_whole(venv, newline):
    lines = [
        "Name: a",
        "Version: 1",
        "License: MIT",
        "  Name: not a header",
        "Requires-Dist: six>=1,",
        "\t<2;",
    ]
    lines += [
        "  os_name == 'nt'",
        "Requires-Dist: pytest;",
        " extra == 'test'",
        "Requires-Dist: idna",
        "",
        " x",
    ]
    write(venv.site, {"a-1.dist-info/METADATA": newline.join(lines).encode()})
    package = venv.capture().python_packages["a"]
    assert (package.requires, package.license) == (["six>=1, <2; os_name == 'nt'", "idna"], "MIT")
