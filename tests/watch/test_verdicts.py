"""A quick part of the experiment in `benchmarks/verdicts.py`."""

import pytest

from benchmarks import verdicts

pytestmark = pytest.mark.torch


def test_the_verdict_agrees_with_the_weights(tmp_path):
    baseline = verdicts.train(tmp_path, "nothing but the folder")
    expected = {
        "a file edited in site-packages, its time kept": (True, "different", ["run.edited_files.augment.py"]),
        "a shared library rebuilt": (True, "different", ["run.libraries.libkernel.so"]),
        "a README commit": (False, "same", []),
    }
    assert {name: verdicts.outcome(tmp_path, baseline, name) for name in expected} == expected
