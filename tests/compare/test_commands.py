import os

import pytest

import nshenv
from nshenv import EnvironmentConfig
from nshenv._system.arguments import by_flag
from support import DATA, capture, capture_in_child, changed


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        (
            "a b --lr 0.1 --wd=-1 --shift -2",
            {"#1": "a", "#2": "b", "--lr": "0.1", "--wd": "-1", "--shift": "-2"},
        ),
        ("--sizes 1 2 -v -v --fast", {"--sizes": ["1", "2"], "-v": [True, True], "--fast": True}),
        ("lr=1 +model.depth=2 --set a=1 b=2", {"lr": "1", "+model.depth": "2", "--set": "a=1", "b": "2"}),
    ],
)
def test_arguments_by_flag(line, flags):
    assert by_flag(line.split()) == flags


def differing(first, second, **fields):
    records = [EnvironmentConfig(argv=line.split(), cwd="/project", **fields) for line in (first, second)]
    return {
        path.removeprefix("run.arguments."): values for path, values in changed(nshenv.diff(*records)).items()
    }


def test_the_arguments_of_an_unwatched_run_count():
    assert differing("t.py --lr 0.1", "t.py --lr=0.3 --fast") == {
        "--lr": ["0.1", "0.3"],
        "--fast": [None, True],
    }
    assert differing("t.py -a 1 -b 2", "/project/t.py -b 2 -a=1") == {}
    assert list(differing("t.py --aug --no-aug", "t.py --no-aug --aug")) == ["--no-aug"]
    assert differing("t.py --local_rank=0", "t.py --local_rank=1") == {}


def test_what_is_no_runs_command_and_what_names_its_folder_do_not():
    assert differing("bin/nshenv capture -o a", "bin/nshenv capture -o b") == {}
    assert differing("-m ipykernel_launcher -f /a.json", "-m ipykernel_launcher -f /b.json") == {}
    assert differing("t.py --out runs/a", "t.py --out runs/a/final.pt", base_dir="/project/runs/a") == {}
    assert list(differing("t.py --dropout 1", "t.py --dropout 2", base_dir="/project/1")) == ["--dropout"]


@pytest.mark.torch
def test_caps_threads_and_back_ends_are_rounding():
    before = capture_in_child("import torch; torch.set_num_threads(1)")
    os.environ.update(ATEN_CPU_CAPABILITY="default", OMP_NUM_THREADS="3")
    after = capture_in_child(
        "import torch; torch.set_num_threads(2); torch.backends.mkldnn.enabled = False\n"
        "torch.backends.cuda.enable_flash_sdp(False)"
    )
    result = nshenv.diff(before, after)
    assert not nshenv.diff(before, after, ignore="rounding")
    assert {change.path.rpartition(".")[2] for change in result.changes if change.kind == "rounding"} == {
        "ATEN_CPU_CAPABILITY", "OMP_NUM_THREADS", "num_threads", "mkldnn_enabled", "attention_backends",
    }  # fmt: skip
    assert any("openblas" in name for name in after.hardware.blas)
    old = nshenv.diff(DATA / "formats/record-1.json", capture(), only="rounding")
    assert "environment_variables.ATEN_CPU_CAPABILITY" not in [change.path for change in old.changes]


def test_a_number_that_may_be_a_version_keeps_its_last_zero():
    assert list(differing("t.py --python 3.10", "t.py --python 3.1")) == ["--python"]
    assert differing("t.py --lr 0.10 --scale 2.0", "t.py --lr 1e-1 --scale 2") == {}
