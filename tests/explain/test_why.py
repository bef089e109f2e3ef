"""Where a file came from: `why`, and the commands that take an output in place of its run."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import nshenv
from support import BIN, UV, Venv, cli, commit, git, run, write

pytestmark = pytest.mark.slow

SCRIPTS = {
    "prepare.py": """
        import os, pathlib, cleaning
        os.makedirs("data", exist_ok=True)
        rows = pathlib.Path("raw.parquet").read_text().split()
        pathlib.Path("data/train.parquet").write_text(" ".join(rows[: cleaning.KEEP]))
    """,
    "train.py": """
        import os, pathlib
        os.makedirs("ckpt", exist_ok=True)
        rows = pathlib.Path("data/train.parquet").read_text().split()
        pathlib.Path("ckpt/model.safetensors").write_text(f"{sum(map(int, rows))}")
    """,
    "eval.py": """
        import json, os, cleaning
        os.makedirs("results", exist_ok=True)
        loss = 1 / int(open("ckpt/model.safetensors").read())
        json.dump({"loss": loss, "cleaning": cleaning.KEEP}, open("results/metrics.json", "w"))
    """,
}
IGNORED = "data\nckpt\nresults\nruns\nraw.parquet\n__pycache__\n"


def run_pipeline(folder, raw="1 2 3 4"):
    """Three steps, each on a commit of its own. The package `cleaning` is upgraded after the first."""
    write(folder, {"raw.parquet": raw, ".gitignore": IGNORED})
    venv = Venv(folder.with_name(f"{folder.name}-venv"))
    for version, (name, script) in enumerate(SCRIPTS.items(), 1):
        if version < 3:
            venv.add("cleaning", f"{version}.0", {"cleaning.py": f"KEEP = {version + 2}" + " " * version})
        commit(folder, {name: script})
        cli("run", "-o", f"runs/{name[:-3]}", "--", venv.python, name, cwd=folder)
    return venv


@pytest.fixture
def pipeline(repo):
    return run_pipeline(repo)


def stale_files():
    result = json.loads(cli("why", "results/metrics.json", "--format", "json", status=None).stdout)
    files = [
        *result["files"],
        *(file for step in result["steps"] for file in step["sources"] + step["inputs"]),
    ]
    return {file["path"] for file in files if file["stale"]}


def test_why_shows_three_steps_and_marks_what_follows_from_a_change(pipeline, repo):
    commit(repo, {"README.md": "A model."})
    lines = [line.partition(": ")[0] for line in cli("why", "results/metrics.json").stdout.splitlines()]
    assert lines == [
        "results/metrics.json",
        "└─ runs/eval",
        "   ├─ eval.py",
        "   └─ ckpt/model.safetensors",
        "      └─ runs/train",
        "         ├─ train.py",
        "         └─ data/train.parquet",
        "            └─ runs/prepare",
        "               ├─ prepare.py",
        "               └─ raw.parquet",
    ]
    following = {"data/train.parquet", "ckpt/model.safetensors", "results/metrics.json"}
    for name in ("raw.parquet", "prepare.py"):
        before = Path(name).read_text()
        Path(name).write_text(before + "\n")
        assert f"{name}  [stale: changed]" in cli("why", "results/metrics.json", status=1).stdout
        assert stale_files() == {name, *following}
        if name == "raw.parquet":
            Path(name).write_text(before)
    # Once the edited step has come to the same bytes, nothing is stale.
    pipeline.add("cleaning", "1.0", {"cleaning.py": "KEEP = 3"})
    cli("run", "--", pipeline.python, "prepare.py")
    assert nshenv.why("results/metrics.json").is_current

    assert "python eval.py" in cli("show", "results/metrics.json").stdout
    assert "python train.py" in cli("show", "ckpt").stdout
    assert "no run is known to have written .gitignore" in cli("why", ".gitignore", status=2).stderr
    os.rename(repo, repo.with_name("moved"))
    assert len(nshenv.why("results/metrics.json").steps) == 3


def shell(name, line, **options):
    cli("run", "-o", name, "--", "sh", "-c", line, **options)


def writers(*files):
    return [step.run.name for step in nshenv.why(*files).steps]


def test_copied_overwritten_edited_and_equal_files(repo, tmp_path):
    shell("../far/away", "mkdir -p out/checkpoint-5; echo one > out/checkpoint-5/model.bin")
    shell("use", "cat out/checkpoint-5/model.bin out/checkpoint-5/model.bin > score.txt")
    shutil.copy("out/checkpoint-5/model.bin", tmp_path / "best.bin")
    assert writers("../best.bin") == writers("out/checkpoint-5") == ["../far/away"]
    assert "written as out/checkpoint-5/model.bin" in str(nshenv.why("../best.bin"))

    shell("later", "echo two > out/checkpoint-5/model.bin")
    assert (writers("out/checkpoint-5/model.bin"), writers("score.txt")) == (
        ["later"],
        ["../far/away", "use"],
    )
    assert "[stale: changed]  (overwritten by later)" in cli("why", "score.txt", status=1).stdout

    shell("twin", "echo two > twin.bin")
    assert (writers("out/checkpoint-5/model.bin"), writers("twin.bin")) == (["later"], ["twin"])
    assert "the same bytes were written by later" in str(nshenv.why("twin.bin"))
    Path("twin.bin").write_text("by hand")
    assert "edited since" in cli("why", "twin.bin", status=1).stdout
    for command in (["diff", "later"], ["pack", "-o", "../twin.zip"], ["rerun", "../twin", "--yes"]):
        assert "edited since twin wrote it" in cli(command[0], "twin.bin", *command[1:], status=2).stderr


def test_a_changed_input_is_packed_only_from_a_copy_of_what_was_read(repo):
    write(".", {"rows.bin": "old", "../backup.bin": "old"})
    shell("copy", "cat rows.bin rows.bin > twice.bin")
    Path("rows.bin").write_text("new")
    refused = cli("pack", "twice.bin", "-o", "../new.zip", "--input", "rows.bin", status=1)
    assert "cannot be rerun without rows.bin" in refused.stderr
    cli("pack", "twice.bin", "-o", "../old.zip", "--input", "../backup.bin")
    assert "The run repeated exactly." in cli("rerun", "../old.zip", "../again", "--yes").stdout
    assert Path("../again/code/rows.bin").read_text() == "old"


@pytest.mark.parametrize("pause", [0, 0.5], ids=["overwritten at once", "hashed in time"])
def test_a_run_that_resumed_from_its_own_output(repo, pause):
    for _ in range(3):
        shell("run", f"step=$(cat last.ckpt 2> /dev/null); sleep {pause}; echo x$step > last.ckpt")
    assert writers("last.ckpt") == ["run", "run/environment_v1.json", "run/environment_v2.json"]
    assert nshenv.why("last.ckpt").is_current


def test_a_data_set_and_a_run_that_has_not_ended_and_one_with_no_repository(tmp_path):
    shell("a", "mkdir rows; for n in $(seq 70); do echo $n > rows/$n; done")
    shell("b", "cat rows/* > all.txt")
    assert writers("all.txt") == ["a", "b"]
    killed = json.loads(Path("b/environment.json").read_text())
    killed["run"].update(ended_at=None, exit_code=None, outputs=None)
    Path("b/environment.json").write_text(json.dumps(killed))
    assert "known by its place and time alone" in str(nshenv.why("all.txt"))


def test_a_checkpoint_from_elsewhere_is_known_by_its_record_or_with_in(repo, tmp_path):
    shell(
        "../other/run",
        "echo weights > model.bin",
        cwd=write(tmp_path / "other", {"x": ""}),
        env={"XDG_STATE_HOME": tmp_path / "s"},
    )
    shutil.copy("../other/model.bin", "copy.bin")
    cli("why", "copy.bin", status=2)
    assert "../other/run" in cli("why", "copy.bin", "--in", "../other").stdout
    write(repo, {"checkpoint-9/model.bin": "unknown"})
    cli("capture", "-o", "checkpoint-9/environment.json")
    assert "known by the record that came with it" in cli("why", "checkpoint-9/model.bin").stdout


def test_diff_of_two_results_names_the_first_cause_two_steps_up(pipeline, repo, tmp_path):
    shutil.copy("results/metrics.json", "../first.json")
    Path("raw.parquet").write_text("5 2 3 4")
    pipeline.add("cleaning", "1.0", {"cleaning.py": "KEEP = 3"})
    for name in SCRIPTS:
        cli("run", "--", pipeline.python, name)
        pipeline.add("cleaning", "2.0", {"cleaning.py": "KEEP = 2 + 2"})
    shown = cli("diff", "../first.json", "results/metrics.json", status=1).stdout
    assert [line.split()[1:] for line in shown.splitlines() if "run.metrics" in line] == [
        ["run.metrics.loss", str(1 / 6), str(1 / 10)]
    ]
    (cause,) = (line for line in shown.splitlines() if "cause is" in line)
    assert cause.startswith("The first cause is 2 steps up, where runs/prepare and runs/")
    assert "[inputs] inputs.raw.parquet.sha256" in cause


def test_a_result_is_packed_and_rerun_with_every_step_that_led_to_it(pipeline, repo, tmp_path):
    assert (
        "cannot be rerun without raw.parquet"
        in cli("pack", "results/metrics.json", "-o", "../small.zip", "--max-input-size", "0", status=1).stderr
    )
    cli("pack", "results/metrics.json", "-o", "../all.zip")
    expected = Path("results/metrics.json").read_text()
    os.chdir(tmp_path)
    shutil.rmtree(repo)
    shutil.rmtree(pipeline.folder)
    env = {
        "HOME": write(tmp_path / "home", {".keep": ""}),
        "UV_FIND_LINKS": tmp_path / "wheels",
        "UV_OFFLINE": 1,
    }
    env["PATH"] = f"{os.environ['PATH']}:{os.path.dirname(UV)}"
    assert "The run repeated" in cli("rerun", "all.zip", "again", "--yes", env=env).stdout
    assert Path("again/step-3/code/results/metrics.json").read_text() == expected
    assert git("again/step-1/code", "ls-files").split() == [".gitignore", "prepare.py", "train.py"]
    assert [len(list(Path().glob(f"again/step-{n}/venv/lib/*/*/cleaning-1.0*"))) for n in (1, 2, 3)] == [
        1,
        0,
        0,
    ]


def test_runs_that_start_at_once_are_all_found_and_damage_is_passed_over(repo, tmp_path):
    """`benchmarks/run.py at_once` starts 64."""
    command = [BIN / "nshenv", "run", "--no-patch", "--", "sh", "-c"]
    jobs = [subprocess.Popen([*command, f"echo {number} > {number}.txt"]) for number in range(8)]
    assert [job.wait() for job in jobs] == [0] * 8
    names = writers(*(f"{number}.txt" for number in range(8)))
    assert len(set(names)) == 8
    Path(names[1], "environment.json").write_text('{"schema_version": 3, "run')
    shutil.rmtree(names[2])
    messages = run(BIN / "nshenv", "why", "0.txt").stderr
    assert f"damaged records: {names[1]}/" in messages and f"records that are gone: {names[2]}/" in messages
