"""Drift stops a job for every change that can move its results, and never for being resumed."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nshenv
from support import BIN, Venv, changed, cli, commit, run, write

pytestmark = pytest.mark.slow

TRAINING = """
    import os, pathlib, sys, local, net
    print("started", flush=True)
    pathlib.Path("data.csv").read_text()
    pathlib.Path("loss.txt").write_text(os.environ.get("SCALE", "1") + os.urandom(4).hex())
"""
RESUMABLE = """
    import os, pathlib, signal, sys
    pathlib.Path("work/data.csv").read_text()
    state = pathlib.Path(sys.argv[sys.argv.index("--output_dir") + 1], "state.txt")
    if "--resume" in sys.argv or os.environ.get("RESUME"):
        state.read_text()
        import loading
    else:
        pathlib.Path("initial.txt").read_text()
    state.parent.mkdir(exist_ok=True)
    state.write_text(os.urandom(4).hex())
    if os.path.exists("../preempt"):
        os.kill(os.getppid(), signal.SIGKILL)
"""
LOOP = """
    import nshenv, model, sys
    nshenv.record_run(sys.argv[1], on_drift="error")
    print("started")
"""


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    return Venv(tmp_path_factory.mktemp("drift") / "venv").add("net", "1.0")


def attempt(*command, options=(), **more):
    return cli("run", "-o", "../run", "--on-drift", "error", *options, "--", *command, **more)


def refusal(*command, **more):
    finished = attempt(*command, status=1, **more)
    assert finished.stdout == "" and "did not end" not in finished.stderr
    assert finished.stderr.endswith(
        "The job was not started. To accept the change, run once with --on-drift warn.\n"
    )
    return finished.stderr


def test_another_argument_variable_data_file_module_or_build_stops_the_job(repo, tmp_path):
    venv = Venv(tmp_path / "venv").add("net", "1.0")
    commit(
        repo,
        {"train.py": TRAINING, ".gitignore": "local.py\n*.csv\n*.txt\n", "local.py": "", "data.csv": "1"},
    )
    train = [venv.python, "train.py"]
    os.environ["SCALE"] = "1"
    attempt(*train, "--lr", "0.001")

    assert "run.arguments.--lr: 0.001 -> 0.3" in refusal(*train, "--lr", "0.3")
    assert "run.arguments.--lr: 0.001 -> (none)" in refusal(*train)
    train += ["--lr", "1e-3"]
    assert "run.variables.SCALE: 1 -> 2" in refusal(*train, env={"SCALE": 2})
    write(repo, {"data.csv": "2"})
    assert "inputs.data.csv" in refusal(*train)
    write(repo, {"data.csv": "1", "local.py": "width = 2"})
    assert "run.sources.local.py" in refusal(*train)
    write(repo, {"local.py": ""})
    assert attempt(*train).stderr == ""

    shutil.rmtree(next(venv.site.glob("net-*")))
    venv.add("net", "1.0", {"net.py": "FAST = True"})
    assert "python_packages.net.build" in refusal(*train)
    assert "drifted" in cli("run", "-o", "../run", "--on-drift", "warn", "--", *train).stderr
    assert attempt(*train).stderr == ""


def test_a_scripts_steps_are_compared_with_the_same_steps(repo, venv):
    job = f"{venv.python} prepare.py --shards $SHARDS && {venv.python} train.py --lr $LR $MORE"
    files = {"train.py": TRAINING, "prepare.py": "", "local.py": "", "data.csv": "1", "job.sh": job}
    commit(repo, files | {".gitignore": "*.txt\n"})
    os.environ.update(SHARDS="1", LR="0.1")
    attempt("sh", "job.sh")
    assert attempt("sh", "job.sh", env={"MORE": "--resume"}).stderr == ""
    assert "--shards: 1 -> 2" in refusal("sh", "job.sh", env={"SHARDS": 2})

    late = attempt("sh", "job.sh", env={"LR": 0.3}, status=1)
    assert late.stdout == "started\n" and "--lr: 0.1 -> 0.3" in late.stderr and "not stopped" in late.stderr


def test_a_new_input_stops_nothing_midway_and_fails_the_run_at_its_end(repo, venv):
    script = "import glob\nprint(len([open(name).read() for name in glob.glob('../data/*')]))"
    commit(repo, {"train.py": script, "../data/a.csv": "1"})
    attempt(venv.python, "train.py")
    write(repo, {"../data/b.csv": "2"})
    finished = attempt(venv.python, "train.py", status=1)
    assert finished.stdout == "2\n" and "b.csv" in finished.stderr
    assert nshenv.load("../run/environment_v1.json").run.exit_code == 0


@pytest.mark.parametrize("lacks", ["a repository", "git"])
def test_changed_code_stops_a_loop_without_git(tmp_path, lacks):
    folder = write(tmp_path / "project", {"train.py": LOOP, "model.py": "width = 1"})
    options = {"cwd": folder}
    if lacks == "git":
        commit(folder)
        options["env"] = {"PATH": "/nonexistent"}
    run(sys.executable, "train.py", "../run", **options)
    write(folder, {"model.py": "width = 22"})
    finished = run(sys.executable, "train.py", "../run", status=1, **options)
    assert finished.stdout == "" and "loaded_sources.model.py" in finished.stderr
    assert 'The job was not started. To accept the change, run once with on_drift="warn".' in finished.stderr


def test_two_loops_with_another_learning_rate_differ(repo):
    commit(repo, {"train.py": LOOP.replace("sys.argv[1]", "sys.argv[2]"), "model.py": ""})
    for rate in ("0.1", "0.3"):
        run(sys.executable, "train.py", "--out", f"../{rate}", "--lr", rate)
    first, second = (nshenv.load(f"../{rate}/environment.json") for rate in ("0.1", "0.3"))
    assert changed(nshenv.diff(first, second)) == {"run.arguments.--lr": ["0.1", "0.3"]}
    assert first.fingerprint() != second.fingerprint()


@pytest.mark.torch
def test_two_lightning_fits_with_other_hyperparameters_differ():
    from nshenv.lightning import EnvironmentDumpCallback
    from tiny import Tiny, make_trainer

    class Wide(Tiny):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters()

    for width in (2, 5):
        make_trainer(EnvironmentDumpCallback(), default_root_dir=f"run{width}").fit(Wide(width))
    first, second = nshenv.load("run2/environment.json"), nshenv.load("run5/environment.json")
    assert changed(nshenv.diff(first, second)) == {"params.width": [2, 5]}
    assert first.fingerprint() != second.fingerprint()


def test_a_lock_behind_a_replaced_pythonpath_does_not_pass_unchecked(repo, venv):
    write(repo, {"job.sh": f"PYTHONPATH=. {venv.python} train.py"})
    cli("lock", "../env.lock")
    finished = cli("run", "-o", "../run", "--lock", "../env.lock", "--", "sh", "job.sh", status=1)
    assert "env.lock was not checked" in finished.stderr or "does not match" in finished.stderr


@pytest.fixture
def train(repo, venv):
    files = {"train.py": RESUMABLE, "loading.py": "", "work/data.csv": "1", "initial.txt": ""}
    commit(repo, files | {".gitignore": "work/\nckpt/\n"})
    return [venv.python, "train.py", "--output_dir"]


def test_a_resumed_run_differs_from_an_unbroken_one_in_its_checkpoint(train):
    cli("run", "-o", "../unbroken", "--", *train, "ckpt")
    cli("run", "-o", "../resumed", "--", *train, "ckpt", env={"RESUME": 1})
    report = cli("diff", "../unbroken", "../resumed", status=1).stdout
    assert "inputs.ckpt/state.txt" in report and "--output_dir" not in report


@pytest.mark.parametrize(("folder", "is_killed"), [("../run", False), ("work", False), ("work", True)])
def test_resuming_from_the_runs_own_checkpoint_is_no_drift_but_other_data_beside_it_is(
    train, folder, is_killed
):
    if is_killed:
        write("..", {"preempt": ""})
        command = [BIN / "nshenv", "run", "-o", "../run", "--", *train, folder]
        assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
        os.remove("../preempt")
    else:
        attempt(*train, folder)
    assert attempt(*train, folder, "--resume").stderr == ""
    assert attempt(*train, folder, env={"RESUME": 1}).stderr == ""
    write(".", {"work/data.csv": "2"})
    message = refusal(*train, folder, "--resume")
    assert "work/data.csv" in message and "state.txt" not in message


def test_a_cache_that_the_run_left_in_its_data_set_is_no_drift(repo, venv):
    script = """
        import glob, os
        [open(name).read() for name in glob.glob("../data/*")]
        if not os.path.exists("../data/index.json"):
            open("../data/index.json", "w").write("{}")
    """
    commit(repo, {"train.py": script} | {f"../data/{number}.txt": "" for number in range(70)})
    assert [attempt(venv.python, "train.py").stderr for _ in range(2)] == ["", ""]
    write(repo, {"../data/7.txt": "another label"})
    assert "/data" in refusal(venv.python, "train.py")


def test_a_watched_block_warns_at_its_end_of_what_it_could_not_know_at_its_start(caplog):
    for steps in (1, 2):
        with nshenv.watch("run", on_drift="error", skip=["python_packages", "torch"]):
            nshenv.declare(params={"steps": steps})
            assert "drifted" not in caplog.text
    assert "params.steps: 1 -> 2" in caplog.text and "not stopped" in caplog.text


def test_other_results_are_no_drift(repo, venv):
    commit(repo, {"train.py": "import os; open('../loss.txt', 'w').write(os.urandom(4).hex())"})
    for _ in range(2):
        assert attempt(venv.python, "train.py", options=["--output", "../loss.txt"]).stderr == ""
    assert nshenv.diff(*sorted(Path("../run").glob("*.json"))).results == "different"


def test_rounding_only_warns_unless_it_is_included(caplog):
    options = {"on_drift": "error", "skip": ["python_packages", "torch"]}
    for threads in ("1", "2"):
        os.environ["OMP_NUM_THREADS"] = threads
        nshenv.record_run("run", **options)
    assert "OMP_NUM_THREADS: 1 -> 2" in caplog.text and 'include="rounding"' in caplog.text
    os.environ["OMP_NUM_THREADS"] = "3"
    with pytest.raises(nshenv.MismatchError, match="OMP_NUM_THREADS: 2 -> 3"):
        nshenv.record_run("run", include="rounding", **options)


def test_a_parameter_that_asks_to_resume_is_no_drift_and_one_that_only_sounds_so_is(caplog):
    options = {"on_drift": "error", "skip": ["python_packages", "torch"]}
    params = {
        "trainer": {"resume_from_checkpoint": None},
        "init": None,
        "resume_lr": 0.1,
        "warm_restart": False,
    }
    nshenv.record_run("run", params=params, **options)
    params |= {"trainer": {"resume_from_checkpoint": True}, "init": "run/step_9.pt"}
    nshenv.record_run("run", params=params, **options)
    assert "drifted" not in caplog.text
    params |= {"init": "pretrained/base.pt", "resume_lr": 0.3, "warm_restart": True}
    with pytest.raises(nshenv.MismatchError) as refused:
        nshenv.record_run("run", params=params, **options)
    assert sorted(changed(refused.value.diff)) == ["params.init", "params.resume_lr", "params.warm_restart"]


def test_the_command_line_records_and_judges_a_run_without_the_models(repo, venv):
    cli("lock", "../env.lock", "--python", venv.python)
    without = """if True:
        import runpy, sys
        sys.modules["nshenv._sections.root"] = sys.modules["nshconfig"] = None
        runpy.run_module("nshenv", run_name="__main__")
    """
    options = ["-o", "../run", "--lock", "../env.lock", "--on-drift", "error"]
    for _ in range(2):
        assert run(sys.executable, "-c", without, "run", *options, "--", venv.python, "train.py").stderr == ""
    assert nshenv.load("../run/environment_v1.json").run.exit_code == 0


def test_a_jobs_own_json_is_no_drift_but_an_edit_beside_it_is(repo, venv):
    script = (
        "import os, time; os.makedirs('out', exist_ok=True); open('out/m.json', 'w').write(str(time.time()))"
    )
    commit(repo, {"train.py": script, "notes.py": ""})
    write(repo, {"notes.py": "# an edit from before the run"})
    for _ in range(3):
        attempt(venv.python, "train.py")
    write(repo, {"notes.py": "# another"})
    assert "(in notes.py" in attempt(venv.python, "train.py", status=1).stderr
    os.remove("notes.py")
    assert "(in notes.py" in attempt(venv.python, "train.py", status=1).stderr


def test_data_that_is_staged_in_another_place_is_the_same(repo, venv, tmp_path):
    commit(repo, {"train.py": "import sys; open(sys.argv[2]).read()"})
    write(tmp_path, {"1/rows.csv": "a", "2/rows.csv": "a", "3/rows.csv": "b"})
    attempt(venv.python, "train.py", "--data", tmp_path / "1/rows.csv")
    shutil.rmtree(tmp_path / "1")
    attempt(venv.python, "train.py", "--data", tmp_path / "2/rows.csv")
    assert nshenv.diff("../run").verdict == "same"
    assert "--data" in attempt(venv.python, "train.py", "--data", tmp_path / "3/rows.csv", status=1).stderr
    # Beside another run, the attempt that was refused is passed over.
    cli("run", "-o", "../other", "--", venv.python, "train.py", "--data", tmp_path / "2/rows.csv")
    assert [nshenv.diff(*runs).verdict for runs in (["../run"], ["../run", "../other"])] == [
        "different",
        "same",
    ]
    assert nshenv.load("../run") == nshenv.load("../run/environment_v1.json")


def test_naming_the_runs_own_file_is_no_drift_in_either_direction(repo, venv):
    commit(repo, {"train.py": "open('state.bin', 'w').write('1')"})
    for arguments in ([], ["--load", "state.bin"], []):
        attempt(venv.python, "train.py", *arguments)
