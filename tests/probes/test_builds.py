import shutil
import sys

import pytest

import nshenv
from support import Venv, changed, cli, run, wheel


@pytest.mark.slow
def test_a_build_is_the_same_under_pip_and_uv_and_another_of_the_same_version_differs(tmp_path):
    files = {
        "net/__init__.py": "A = 1",
        "net-1.0.dist-info/entry_points.txt": "[console_scripts]\nnet = net:main",
    }
    by_uv, by_pip = Venv(tmp_path / "uv/venv").add("net", "1.0", files), Venv(tmp_path / "pip/venv")
    built = wheel(tmp_path, "net", "1.0", files)
    run(sys.executable, "-m", "pip", "--python", by_pip.python, "install", "--no-index", built)
    other = Venv(tmp_path / "other/venv").add("net", "1.0", files | {"net/__init__.py": "A = 2"})
    first = by_uv.capture(builds=True)
    assert first.python_packages["net"].build and not nshenv.diff(first, by_pip.capture(builds=True))
    assert list(changed(nshenv.diff(first, other.capture(builds=True)))) == ["python_packages.net.build"]
    unknown = nshenv.diff(first, other.capture())
    assert not unknown and unknown.not_compared == ["python_packages.*.build (record 2)"]
    cli("capture", "--python", by_uv.python, "-o", "record.json")
    assert (
        "python_packages.net.build" in cli("diff", "record.json", "--python", other.python, status=1).stdout
    )
    cli("check", "record.json", "--python", other.python, status=1)
    cli("lock", "env.lock", "--python", by_uv.python)
    cli("check", "env.lock", "--python", by_pip.python)
    cli("check", "env.lock", "--python", other.python, status=1)
    upgraded = other.add("net", "2.0").capture(builds=True)
    assert list(changed(nshenv.diff(first, upgraded))) == ["python_packages.net.version"]


@pytest.mark.slow
def test_two_packages_that_own_one_file_differ_by_who_won(tmp_path):
    records = []
    for order in (("cv", "cv_headless"), ("cv_headless", "cv")):
        venv = Venv(tmp_path / order[0] / "venv")
        for name in order:
            venv.add(name, "1.0", {"cv2/__init__.py": "", "cv2/version.py": name, "tests/__init__.py": name})
        records.append(venv.capture(builds=True))
    assert changed(nshenv.diff(*records)) == {
        "python_packages.cv.overwritten_by": [["cv-headless"], None],
        "python_packages.cv-headless.overwritten_by": [None, ["cv"]],
    }
    cli("lock", "env.lock", "--python", venv.python)
    cli("check", "env.lock", "--python", venv.python, "--files")


@pytest.mark.parametrize(("first", "second"), [("0.12.0", "1.2.0"), ("1.2.0", "0.12.0")])
def test_of_two_dist_infos_in_one_folder_the_one_whose_files_are_there_wins(tmp_path, first, second):
    venvs = [
        Venv(tmp_path / version / "venv").add(
            "toolz", version, {"toolz/core.py": version, f"toolz/{version}.py": ""}
        )
        for version in (first, second)
    ]
    shutil.copytree(venvs[1].site, venvs[0].site, dirs_exist_ok=True)
    package = venvs[0].capture().python_packages["toolz"]
    assert (package.version, package.shadowed) == (second, [f"{first} in {venvs[0].site}"])


@pytest.mark.slow
def test_check_files_finds_an_edited_or_deleted_file(tmp_path):
    venv = Venv(tmp_path / "venv").add("net", "1.0", {"net/a.py": "A = 1", "net/b.py": "", "net/c.py": ""})
    cli("lock", "env.lock", "--python", venv.python)
    cli("check", "env.lock", "--python", venv.python, "--files")
    (venv.site / "net/a.py").write_text("A = 2")
    (venv.site / "net/b.py").unlink()
    cli("check", "env.lock", "--python", venv.python)
    assert (
        '["net/a.py", "net/b.py"]'
        in cli("check", "env.lock", "--python", venv.python, "--files", status=1).stdout
    )
