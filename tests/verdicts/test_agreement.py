"""`diff`, `check`, drift, `ls` and `fingerprint` give one verdict on any pair of records."""

import copy
import shutil
from typing import ClassVar

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nshenv
from nshenv import EnvironmentConfig

EVERY_KIND = "python,packages,platform,accelerator,code,numerics,params,inputs,builds,rounding"
BASE = {
    "schema_version": 3,
    "captured_at": "2026-01-02T03:04:05Z",
    "cwd": "/work",
    "argv": ["train.py", "--lr", "0.001"],
    "python_version": "3.11.7 (a)",
    "git": {"commit_hash": "a" * 40, "branch": "main"},
    "linux": {"libc": "glibc 2.36", "hostname": "a"},
    "hardware": {"gpu_count": 0, "gpus": [], "cpu_instruction_sets": ["avx2"]},
    "environment_variables": {"PATH": "/bin"},
    "python_packages": {"idna": {"version": "3.7", "build": "1"}, "six": {"version": "1", "build": "1"}},
    "params": {"flag": 1},
    "inputs": {"data.csv": {"sha256": "1", "size": 1}},
    "not_recorded": [],
}
# The keys that lead to a value, and what it may become. Some of these only spell the same in another way.
EDITS = {
    ("argv",): [["train.py", "--lr", "1e-3"], ["./train.py", "--lr=0.3"], ["train.py"]],
    ("python_version",): ["3.11.7 (b)", "3.12.0"],
    ("git", "commit_hash"): ["b" * 40],
    ("git", "changes_sha256"): ["c" * 64],
    ("git", "branch"): ["other"],
    ("linux", "libc"): ["glibc 2.17", None],
    ("linux", "hostname"): ["b"],
    ("hardware", "gpus"): [[{"name": "A100"}], [{"uuid": "1"}]],
    ("hardware", "cpu_instruction_sets"): [["sse"]],
    ("hardware", "ram_available"): [1],
    ("environment_variables", "PATH"): ["/usr/bin"],
    ("environment_variables", "MKL_CBWR"): ["", "AVX2"],
    ("environment_variables", "TZ"): ["UTC"],
    ("python_packages", "idna", "version"): ["3.7.0", "3.10"],
    ("python_packages", "six", "build"): ["2"],
    ("python_packages", "late"): [{"version": "1"}],
    ("params", "flag"): [True, 1.0, "1"],
    ("inputs", "data.csv", "sha256"): ["2"],
    ("inputs", "data.csv", "size"): [2],
    ("seed",): [0, 1],
}
SOME_EDITS = st.lists(st.sampled_from([(keys, value) for keys in EDITS for value in EDITS[keys]]), max_size=2)
SKIPPED = st.sets(st.sampled_from(["seed", "git", "hardware", "python_packages.*.build"]), max_size=1)


class Given(EnvironmentConfig):
    """Stands in for a machine, so that an attempt can have any record."""

    next_record: ClassVar[dict] = {}

    @classmethod
    def from_current_environment(cls, *arguments, **options):
        return cls.model_validate(cls.next_record)


def edited(edits, skipped):
    fields = copy.deepcopy(BASE) | {"not_recorded": sorted(skipped)}
    for keys, value in edits:
        place = fields
        for key in keys[:-1]:
            place = place[key]
        place[keys[-1]] = copy.deepcopy(value)
    return fields


def is_refused(call):
    try:
        call()
    except nshenv.MismatchError:
        return True
    return False


@pytest.mark.slow
@settings(max_examples=25)
@given(SOME_EDITS, SOME_EDITS, SKIPPED)
def test_every_judge_agrees_with_diff(first_edits, second_edits, skipped):
    shutil.rmtree("runs", ignore_errors=True)
    first, second = (
        EnvironmentConfig.model_validate(edited(e, skipped)) for e in (first_edits, second_edits)
    )
    nshenv.save(first, "runs/a/environment.json")
    nshenv.save(second, "runs/b/environment.json")
    differences = nshenv.diff("runs/a", "runs/b").significant

    assert (first.fingerprint() != second.fingerprint()) == bool(differences)

    rows = nshenv.list_runs("runs")
    columns = {name for name in rows[0] if rows[0][name] != rows[1][name] or name.startswith("params.")} - {
        "run"
    }
    if "git" in skipped:
        columns.discard("commit")
    assert {"git.commit_hash" if name == "commit" else name for name in columns} == {
        c.path for c in differences
    }

    # A lock is checked before the run, and so holds no arguments.
    nshenv.write_lock("runs/a.lock", first, only=EVERY_KIND)
    is_locked_out = is_refused(lambda: nshenv.check("runs/a.lock", second))
    assert is_locked_out == any(not change.path.startswith("run.") for change in differences)

    # Another processor is no reason to stop a job.
    Given.next_record = edited(second_edits, skipped)
    has_drifted = is_refused(lambda: nshenv.record_run("runs/a", cls=Given, on_drift="error", patch=False))
    assert has_drifted == any(change.kind != "rounding" for change in differences)
