import os

import pytest

import nshenv
from nshenv import EnvironmentConfig
from nshenv._model.arguments import by_flag
from support import DATA, capture, capture_in_child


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


def headline(first, second, **options):
    records = [EnvironmentConfig(argv=line.split()) for line in (first, second)]
    return (
        str(nshenv.diff(*records, **options))
        .splitlines()[0]
        .removeprefix("No significant differences between ")
    )


def test_the_headline_never_calls_two_commands_the_same():
    expected = "record 1 and record 2, but the commands differ: --lr 0.1 -> 0.3, --fast (none) -> (given)."
    assert headline("t.py --lr 0.1", "t.py --lr=0.3 --fast") == expected
    assert headline("t.py --lr 0.1", "t.py --lr=0.3 --fast", ignore="context") == expected
    assert headline("t.py -a 1 -b 2", "./t.py -b 2 -a=1") == "record 1 and record 2."
    assert "--no-aug" in headline("t.py --aug --no-aug", "t.py --no-aug --aug")
    assert headline("bin/nshenv capture -o a", "bin/nshenv capture -o b") == "record 1 and record 2."


@pytest.mark.torch
def test_caps_threads_and_back_ends_are_rounding():
    before = capture_in_child("import torch; torch.set_num_threads(1)")
    os.environ.update(ATEN_CPU_CAPABILITY="default", OMP_NUM_THREADS="3")
    after = capture_in_child(
        "import torch; torch.set_num_threads(2); torch.backends.mkldnn.enabled = False\n"
        "torch.backends.cuda.enable_flash_sdp(False)"
    )
    result = nshenv.diff(before, after)
    assert not result and before.fingerprint() == after.fingerprint()
    assert {change.path.rpartition(".")[2] for change in result.changes if change.kind == "rounding"} == {
        "ATEN_CPU_CAPABILITY", "OMP_NUM_THREADS", "num_threads", "mkldnn_enabled", "attention_backends",
    }  # fmt: skip
    assert any("openblas" in name for name in after.hardware.blas)
    old = nshenv.diff(DATA / "formats/record-1.json", capture(), only="rounding")
    assert "environment_variables.ATEN_CPU_CAPABILITY" not in [change.path for change in old.changes]
