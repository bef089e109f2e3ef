"""`rerun`, `restore` and `bisect` claim only what they compared, and run the code that they name."""

import os
import shutil
from pathlib import Path

import pytest

import nshenv
from support import UV, Venv, changed, cli, commit, wheel, write

pytestmark = pytest.mark.slow

TOKEN = "hf_" + "aB3" * 11


@pytest.fixture
def venv(repo, tmp_path):
    os.environ["PATH"] += f"{os.pathsep}{os.path.dirname(UV)}"
    commit(repo, {".gitignore": "*.txt\ndata\n__pycache__\n"})
    return Venv(tmp_path / "venv")


def test_a_run_that_writes_a_random_file_is_not_said_to_have_repeated(venv):
    commit(".", {"train.py": "import os; open('model.bin', 'wb').write(os.urandom(16))"})
    cli("run", "-o", "../run", "--", venv.python, "train.py")
    assert cli("rerun", "../run", "../again", "--yes", status=1).stdout.splitlines() == [
        "The run did not repeat.",
        "  The output model.bin differs",
        "  Suspects: PYTHONHASHSEED was unset, so the order of sets varies; what a watch does not see, such as the "
        "clock, the network or the timing of threads",
        "  Compared: the code, the packages, the exit code, 1 source, 1 output.",
    ]


def test_a_reruns_own_record_equals_the_original(venv, tmp_path):
    script = (
        "import os, sys; os.makedirs(sys.argv[2], exist_ok=True); open(sys.argv[2] + '/w', 'w').write('1')"
    )
    commit(".", {"train.py": script})
    # The script reads neither input, so only their declaration can bring them into a record.
    write(tmp_path, {"project/data/rows.bin": "1", "common/labels.bin": "2"})
    options = ["--input", "data", "--input", "../common/labels.bin", "--output", tmp_path / "out/w"]
    cli("run", "-o", "../run", *options, "--", venv.python, "train.py", "--out", tmp_path / "out")
    shutil.rmtree(tmp_path / "out")
    result = nshenv.rerun("../run", "../again")
    assert str(result).startswith("The run repeated exactly.")
    assert sorted(map(os.path.basename, result.record.inputs)) == ["data", "labels.bin"]
    diff = nshenv.diff("../run", "../again/run")
    assert (changed(diff), diff.verdict, diff.results) == ({}, "same", "equal")


def test_bisect_between_versions_whose_module_has_one_size_and_time(venv, tmp_path):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        UV_FIND_LINKS=str(tmp_path / "wheels"),
        UV_NO_INDEX="1",
        UV_CACHE_DIR=str(tmp_path / "cache"),
        UV_LINK_MODE="hardlink",
    )
    commit(".", {"train.py": "import net; exit(net.VERSION != '1')"})
    for name, version, status in (("good", "1", 0), ("bad", "2", 1)):
        wheel(tmp_path / "wheels", "net", version)
        venv.install(f"net=={version}")
        # Each later install is a link to this same file in uv's cache.
        os.utime(venv.site / "net.py", (1_700_000_000, 1_700_000_000))
        cli("run", "-o", f"../{name}", "--", venv.python, "-B", "train.py", status=status)
    result = nshenv.bisect("../good", "../bad", "python train.py", folder="../trials")
    assert {change.path: change.values for change in result.cause} == {
        "python_packages.net.version": ["1", "2"]
    }


def test_held_back_files_are_named_once_and_a_restore_says_where_it_found_them(venv, repo):
    write(repo, {"train.py": "import hub", "hub.py": f"KEY = '{TOKEN}'"})
    write(repo, {"data/rows.csv": "1", "data/a.txt": TOKEN, "data/b.txt": TOKEN})
    cli("run", "-o", "../run", "--input", "data", "--", venv.python, "train.py")
    warning = cli("pack", "../run", "-o", "../run.zip", status=1).stderr
    assert "leaves out: data/a.txt, data/b.txt, hub.py (each: it holds a credential" in warning
    assert warning.count("holds a credential") == 1

    restored = nshenv.restore("../run.zip", "../again")
    assert restored.matches and restored.notes == [
        f"{name} was not saved with the run, so it was copied from {repo / name}"
        for name in ("data/a.txt", "data/b.txt", "hub.py")
    ]

    os.remove("data/a.txt")
    finished = cli("restore", "../run.zip", "../lacking", "--yes", status=1)
    assert finished.stdout.startswith("Not all that the run needed came back")
    assert "The input data is not in the pack as it was recorded" in finished.stderr
    assert ".unpacked" not in finished.stderr and not Path("../lacking/.unpacked").exists()
