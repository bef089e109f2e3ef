"""With no option given, "same" is true, and what cannot be known is said."""

import base64
import json
import os
import pickle
import struct
from pathlib import Path

import pytest

import nshenv
from nshenv import EnvironmentConfig
from support import DATA, Venv, capture, changed, cli, commit, dist_info, write

WRITES = """
    import os, pathlib, sys
    out = pathlib.Path(sys.argv[sys.argv.index("--out") + 1])
    out.mkdir(parents=True, exist_ok=True)
    (out / "model.pt").write_bytes(os.urandom(8) if "--noisy" in sys.argv else b"weights")
"""


@pytest.fixture
def venv(repo, tmp_path):
    commit(repo, {"train.py": WRITES, ".gitignore": "out\n"})
    return Venv(tmp_path / "venv")


def train(venv, name, *arguments, python_options=()):
    command = [venv.python, *python_options, "train.py", "--out", f"out/{name}", *arguments]
    cli("run", "-o", f"../{name}", "--", *command)
    return f"../{name}"


@pytest.mark.slow
def test_results_that_differ_are_a_difference_and_get_suspects(venv):
    os.environ.pop("PYTHONHASHSEED", None)
    runs = [train(venv, name, "--noisy") for name in "ab"]
    report = cli("diff", *runs, status=1).stdout
    assert report.startswith("The results differ. 1 significant difference between ../a and ../b.")
    assert "Suspects: PYTHONHASHSEED was unset" in report
    assert list(changed(nshenv.diff(*runs))) == ["run.outputs.model.pt"]
    assert nshenv.diff(*runs, ignore="results").verdict == "same"
    first, second = (nshenv.load(f"{run}/environment.json") for run in runs)
    assert first.fingerprint() == second.fingerprint()
    nshenv.check(first, second, include="code")


@pytest.mark.slow
def test_another_spelling_a_readme_and_an_unused_package_are_the_same(venv, repo):
    first = train(venv, "a", "--lr", "0.001")
    commit(repo, {"README.md": "Hello"})
    second = train(venv.add("plotting", "1.0"), "b", "--lr", "1e-3")
    report = cli("diff", first, second).stdout
    assert report.startswith("The results are equal. No significant differences")
    assert "Not counted, as neither run used it: 1 package (plotting) and a commit." in report
    assert list(changed(nshenv.diff(first, second, include="unused"))) == [
        "python_packages.plotting.version",
        "git.commit_hash",
    ]
    assert list(nshenv.list_runs(first, second)[0]) == ["run", "status", "start", "duration", "commit"]


@pytest.mark.slow
def test_a_blind_watch_cannot_tell_unless_equal_results_make_up_for_it(venv):
    runs = [train(venv, name, python_options=["-I"]) for name in "abcd"]
    for run_folder in runs[:2]:
        record = nshenv.load(run_folder)
        record.run.outputs = {}
        nshenv.save(record, f"{run_folder}/environment.json", overwrite=True)
    report = cli("diff", *runs[:2], status=1).stdout
    assert report.startswith("Cannot tell whether ../a and ../b differ: not all that ../a used was seen, as ")
    assert json.loads(cli("diff", *runs[:2], "--format", "json", status=1).stdout)["verdict"] == "unknown"
    assert nshenv.diff(*runs[:2], only="packages").verdict == "same"
    assert nshenv.diff(*runs[:2], ignore="run.unseen").verdict == "same"
    assert nshenv.diff(*runs[2:]).verdict == "same"


def watched(**run):
    return EnvironmentConfig(schema_version=3, run={"command": ["python"], "exit_code": 0, **run})


@pytest.mark.parametrize(
    ("first", "second", "results"),
    [
        ({"out/a/model.pt": "1"}, {"out/b/model.pt": "1"}, "equal"),
        ({"a/x/m.pt": "1", "a/y/m.pt": "2"}, {"b/x/m.pt": "1", "b/y/m.pt": "2"}, "equal"),
        ({"a/x/m.pt": "1", "a/y/m.pt": "2"}, {"b/x/m.pt": "2", "b/y/m.pt": "1"}, "different"),
        ({"model-a.pt": "1", "a.json": "3"}, {"model-b.pt": "2", "b.json": "3"}, "different"),
        ({"out/a": "1"}, {"out/b": "1"}, "equal"),
        ({"model.pt": "1"}, {"model.pt": "missing"}, "different"),
        ({"model.pt": "missing"}, {"model.pt": "missing"}, None),
        ({"model.pt": "inexact:1"}, {"model.pt": "inexact:1"}, None),
        ({"model.pt": "1"}, {}, None),
        ({"model.pt": "1"}, {"loss.txt": "2"}, None),
        ({"model.txt": "1"}, {"loss.txt": "2"}, None),
        ({"given.pt": "1"}, {"named.pt": "2"}, "different"),
    ],
)
def test_outputs_are_matched_by_role(first, second, results):
    command = ["python", "--out", "given.pt", "--copy=named"]
    result = nshenv.diff(watched(outputs=first, command=command), watched(outputs=second, command=command))
    assert (result.results, bool(result)) == (results, results == "different")


def test_a_run_that_failed_is_not_the_same_and_is_not_blamed_for_what_it_never_reached():
    result = nshenv.diff(
        watched(sources={"a.py": "1", "b.py": "2"}), watched(exit_code=1, sources={"a.py": "1"})
    )
    assert changed(result) == {"run.exit_code": [0, 1]}


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("0.001", "1e-3", True),
        ("100", "1E2", True),
        (".5", "0.50", True),
        ("7", "007", False),
        ("0.1", "-0.1", False),
    ],
)
def test_numbers_compare_by_value(first, second, is_same):
    records = [watched(arguments={"--lr": text}) for text in (first, second)]
    assert (not nshenv.diff(*records), records[0].fingerprint() == records[1].fingerprint()) == (
        is_same,
        is_same,
    )


def test_versions_compare_as_pep_440_says(tmp_path):
    venv = Venv(tmp_path / "venv")
    dist_info(venv.site, "idna", "3.7")
    for pin, status in (("3.7.0", 0), ("3.7.1", 1), ("3.7.post0", 1)):
        write(".", {"pins.txt": f"idna=={pin}\n"})
        cli("diff", "pins.txt", "--python", venv.python, status=status)
        cli("check", "pins.txt", "--python", venv.python, status=status)


def large_file(path):
    """Over the budget for hashing. It is sparse, so it takes no room."""
    with open(path, "wb") as file:
        file.truncate(2049 << 20)


def edit_in_place(path, offset):
    times = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"1")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns + 1_000_000))


@pytest.mark.parametrize(
    ("given", "edit"), [("data/rows.bin", ("rows.bin", 1 << 30)), ("data", ("labels.txt", 0))]
)
def test_an_edit_that_samples_miss_is_never_the_same(given, edit):
    large_file(write("data", {"labels.txt": "0"}) / "rows.bin")
    before = capture(inputs=given)
    nshenv.write_lock("data.lock", before, only="inputs")
    assert nshenv.diff(before).verdict == "same"
    nshenv.check("data.lock")
    edit_in_place(f"data/{edit[0]}", edit[1])
    result = nshenv.diff(before)
    assert (result.verdict, f"inputs.{given}.sha256 of" in str(result)) == ("unknown", True)
    with pytest.raises(nshenv.MismatchError, match="Cannot tell"):
        nshenv.check("data.lock")


def test_ls_and_diff_agree_on_types_and_on_formats():
    for number, value in enumerate((1, True, 1.0)):
        nshenv.save(
            EnvironmentConfig(schema_version=3, params={"flag": value}), f"types/{number}/environment.json"
        )
    assert repr([row["params.flag"] for row in nshenv.list_runs("types")]) == "[1, True, 1.0]"
    assert repr(changed(nshenv.diff("types"))) == "{'params.flag': [1, True, 1.0]}"

    record = nshenv.load(DATA / "formats/record-1.json")
    nshenv.save(record, "formats/old/environment.json")
    record.schema_version, record.hardware.cpu_instruction_sets = 2, ["avx2"]
    nshenv.save(record, "formats/new/environment.json")
    assert list(nshenv.list_runs("formats")[0]) == ["run", "status", "start", "duration", "commit"]
    assert nshenv.diff("formats").verdict == "same"


def test_other_files_in_a_runs_folder_are_ignored_in_silence():
    others = {
        "metrics.json": '{"loss": 1}\n{"loss": 2}\n',
        "config.json": '{"python": 1}',
        "trainer_state.json": "",
    }
    for name in "ab":
        nshenv.save(capture(), write(f"runs/{name}", others) / "environment.json")
    for command in (["diff", "runs/a", "runs/b"], ["validate", "runs/a"], ["show", "runs/a"], ["ls", "runs"]):
        assert cli(*command).stderr == ""


def test_every_command_finds_the_same_runs():
    for seed in range(5):
        nshenv.save(EnvironmentConfig(schema_version=3, seed=seed), f"out/{seed}/environment.json")
    write("out", {"plots/loss.png": ""})
    listed = [row["run"] for row in nshenv.list_runs("out")]
    assert listed == [f"out/{seed}" for seed in range(5)]
    for paths in (["out"], sorted(Path("out").iterdir())):
        result = json.loads(cli("diff", *paths, "--format", "json", status=1).stdout)
        assert result["changes"][0]["values"] == [0, 1, 2, 3, 4]
    assert nshenv.diff("out").labels == listed
    assert len(cli("validate", "out").stdout.splitlines()) == 5
    assert "holds 5 runs" in cli("check", "out", status=2).stderr
    # With one run left, passing over the folder would compare that run with this environment.
    assert "out/plots: the folder holds no record" in cli("diff", "out/0", "out/plots", status=2).stderr


def test_a_lock_holds_builds_and_fails_where_they_were_not_read(tmp_path):
    venv = Venv(tmp_path / "venv").add("thing", "1.0")
    cli("lock", "env.lock", "--python", venv.python)
    with pytest.raises(nshenv.MismatchError, match="capture with builds=True") as error:
        nshenv.check("env.lock", venv.capture())
    assert pickle.loads(pickle.dumps(error.value)).diff.verdict == "unknown"
    venv.add("thing", "1.0", {"thing.py": "OTHER = 1"}).install("--reinstall", *tmp_path.glob("wheels/*.whl"))
    assert "python_packages.thing.build" in cli("check", "env.lock", "--python", venv.python, status=1).stdout


def test_a_fields_description_is_its_docstring():
    description = EnvironmentConfig.model_fields["seed"].description
    assert description == "The global random seed: as given, else `PL_GLOBAL_SEED`."


def test_one_optimizers_rounding_does_not_hide_anothers_real_change():
    def track(gradient_at_2, weight_at_4):
        def packed(value):
            return base64.b64encode(struct.pack("<4f", *[value] * 4)).decode()

        values = {"1": (1.0, 0.5), "2": (0.9, gradient_at_2), "4": (weight_at_4, 0.5)}
        marks = {step: {"weights": packed(w), "gradients": packed(g)} for step, (w, g) in values.items()}
        return {
            "tensors": ["w"],
            "sizes": [4],
            "dtype": "float32",
            "precision": "float32",
            "start": 0,
            "marks": marks,
        }

    steps = [track(0.5, 0.7), track(0.5, 0.7)], [track(0.5000001, 0.7), track(0.5000001, 0.6)]
    records = (nshenv.EnvironmentConfig(schema_version=3, run={"steps": tracks}) for tracks in steps)
    found = nshenv.diff(*records).divergence
    assert (found.step, found.optimizer, found.is_rounding) == (4, 1, False)
