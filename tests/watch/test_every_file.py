"""A watch sees what native code and other programs read and write, and what comes from a cache."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import pytest

import nshenv
from support import BIN, Venv, changed, cli, commit, run, write
from watching import watched

pytestmark = pytest.mark.slow

NATIVE_FILES = Path(__file__).with_name("native_files.py")
QUIET = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "HF_DATASETS_DISABLE_PROGRESS_BARS": 1}


@pytest.fixture(scope="module")
def native_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    run(sys.executable, NATIVE_FILES, "prepare", cwd=folder)
    return folder / "in/main"


def digests_below(folder):
    files = [file for file in Path(folder).rglob("*") if file.is_file() and file.name != "lock.mdb"]
    return {str(file): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def assert_all_are_seen(native_files, readers, start):
    shutil.copy(NATIVE_FILES, "train.py")
    for reader in readers:
        shutil.copytree(native_files, f"in/{reader}")
    start()
    record = nshenv.load("../run/environment.json")
    assert len(digests_below("in")) == len(digests_below("out")) == 12 * len(readers)
    assert {name: item.sha256 for name, item in record.inputs.items()} == digests_below("in")
    assert record.run.outputs == digests_below("out")
    assert (record.run.watched_by, record.run.unseen, record.problems) == ("library", [], [])


def test_twelve_native_readers_and_writers(repo, native_files):
    assert_all_are_seen(native_files, ["main"], lambda: watched(sys.executable, "train.py"))


@pytest.mark.torch
def test_the_same_in_forked_and_spawned_workers_under_torchrun_and_srun(repo, slurm, native_files):
    torchrun = f"{BIN}/torchrun --master-addr=127.0.0.1 --master-port=19632"
    line = f"{BIN}/nshenv run -o ../run -- srun {torchrun} train.py fork spawn"
    assert_all_are_seen(native_files, ["main", "fork", "spawn"], lambda: slurm.finish(slurm.submit(line)))


SWEEP = """
    import datasets, torch, transformers
    import features
    rows = datasets.load_dataset("parquet", data_files="data/train.parquet")["train"].map(features.scaled)
    class Net(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": torch.nn.functional.cross_entropy(super().forward(x[:, None]), labels)}
    import sys
    transformers.set_seed(0)
    arguments = transformers.TrainingArguments(sys.argv[2], max_steps=3, report_to=[], disable_tqdm=True)
    transformers.Trainer(Net(1, 2), arguments, train_dataset=rows).train()
"""


def write_rows(flipped=0):
    import pyarrow.parquet

    labels = [(number < flipped) ^ number % 2 for number in range(24)]
    os.makedirs("data", exist_ok=True)
    table = pyarrow.table({"x": [float(number) for number in range(24)], "labels": labels})
    pyarrow.parquet.write_table(table, "data/train.parquet")


@pytest.mark.torch
def test_in_a_trainer_sweep_on_parquet_cold_equals_warm_and_flipped_labels_are_blamed_on_the_data(repo):
    commit(repo, {"train.py": SWEEP, "features.py": "def scaled(row): return {'x': row['x'] / 2}"})
    env = {**QUIET, "HF_HOME": repo.parent / "hf"}

    def train(name):
        return watched(
            sys.executable, "train.py", "--output_dir", f"out/{name}", folder=f"out/{name}", env=env
        )[0]

    write_rows()
    cold, warm = train("cold"), train("warm")
    assert list(cold.inputs) == list(warm.inputs) == ["data/train.parquet"]
    same = nshenv.diff(cold, warm)
    assert (same.verdict, same.results) == ("same", "equal")
    write_rows(flipped=20)
    train("flipped")
    table = cli("diff", "out/warm", "out/flipped", "--ignore", "context,results", status=1).stdout
    assert table.startswith("1 significant difference") and "inputs.data/train.parquet.sha256" in table


def test_a_stale_cache_is_named_and_a_generators_files_do_not_tell_cold_from_warm(repo):
    script = """
        import datasets, features
        def rows():
            yield {"x": int(open("rows.txt").read())}
        datasets.Dataset.from_generator(rows).map(features.scaled)
    """
    write(repo, {"train.py": script, "rows.txt": "1", "features.py": "def scaled(row): return {'y': 2}"})
    records = []
    for home in ("old", "old", "new"):
        env = {**QUIET, "HF_HOME": repo.parent / home}
        records.append(watched(sys.executable, "train.py", folder=f"../{len(records)}", env=env)[0])
        write(repo, {"features.py": "def scaled(row): return {'y': 30}"})
    cold, stale, fresh = records
    assert list(changed(nshenv.diff(cold, stale, ignore="git"))) == ["run.sources.features.py"]
    assert "run.caches.datasets/generator" in changed(nshenv.diff(stale, fresh))


def test_a_file_is_no_cache_for_where_it_lies_and_a_blob_is_known_by_its_revision(repo, tmp_path):
    revision = "c" * 40
    model = "hf/hub/models--lab--base"
    data = [
        "home/.cache/features.txt",
        "home/.mine/rows",
        "hf/data/rows",
        "hf/accelerate/default_config.yaml",
    ]
    tools = ["home/.cache/pip/x", "home/.config/tool/x", "home/.bashrc", "hf/token", f"{model}/blobs/ab12"]
    write(tmp_path, dict.fromkeys([*data, *tools, "project/.cache/x.txt"], "1"))
    (tmp_path / model / "snapshots" / revision).mkdir(parents=True)
    (tmp_path / model / "snapshots" / revision / "weights").symlink_to("../../blobs/ab12")
    env = {"HOME": tmp_path / "home", "HF_HOME": tmp_path / "hf"}
    os.environ.pop("XDG_CACHE_HOME", None)
    record, _ = watched("cat", ".cache/x.txt", *(tmp_path / name for name in data + tools), env=env)
    assert set(record.inputs) == {".cache/x.txt", "hf://lab/base", *(str(tmp_path / name) for name in data)}
    assert record.inputs["hf://lab/base"].revision == revision


@pytest.mark.torch
def test_the_config_that_accelerate_launch_reads_is_an_input(repo, tmp_path):
    config = (
        "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nmixed_precision: bf16\nuse_cpu: true"
    )
    write(tmp_path, {"hf/accelerate/default_config.yaml": config, "project/train.py": ""})
    record, _ = watched(BIN / "accelerate", "launch", "train.py", env={"HF_HOME": tmp_path / "hf"})
    assert list(record.inputs) == [str(tmp_path / "hf/accelerate/default_config.yaml")]
    assert (list(record.run.sources), "accelerate" in record.run.packages) == (["train.py"], False)


def test_a_variable_from_a_dotenv_is_as_if_the_shell_had_set_it(repo):
    script = "import dotenv, os; dotenv.load_dotenv(); os.environ['BATCH_SIZE'], os.getenv('NAME')"
    write(repo, {".env": "export BATCH_SIZE=32 # rows\r\nNAME='a b'\r\nDB=planted1x\r\nAPI_TOKEN=123456\r\n"})
    from_file, _ = watched(script=script, folder="../a")
    assert from_file.run.variables == {"BATCH_SIZE": "32", "NAME": "a b"}
    os.remove(".env")
    from_shell, _ = watched(script=script, folder="../b", env={"BATCH_SIZE": 64, "NAME": "a b"})
    assert changed(nshenv.diff(from_file, from_shell)) == {"run.variables.BATCH_SIZE": ["32", "64"]}


def test_seeds_are_recorded_and_what_has_none_is_a_suspect(repo):
    script = """
        import os, pickle, random, numpy
        assert pickle.loads(pickle.dumps(numpy.random.seed)) is numpy.random.seed and pickle.dumps(random.seed)
        random.seed(3), numpy.random.seed(numpy.int64(4)), numpy.random.default_rng(5)
        open("classes/a").read()
        open("result.txt", "w").write(f"{numpy.random.default_rng().random()} {os.listdir('classes')}")
    """
    write(repo, {"classes/a": ""})
    first, _ = watched(script=script, folder="../a")
    write(repo, {"classes/b": ""})
    second, _ = watched(script=script, folder="../b")
    assert first.run.seeds == {"random": 3, "numpy": 4}
    assert nshenv.diff(first, second).suspects[:3] == [
        "train.py:6 made a numpy generator with no seed",
        "the folder classes, which was listed, held other names",
        "PYTHONHASHSEED was unset, so the order of sets varies",
    ]
    in_other_zone, _ = watched(script=script, folder="../c", env={"TZ": "Asia/Tokyo"})
    assert "environment_variables.TZ" in changed(nshenv.diff(second, in_other_zone))


def test_a_folder_that_is_listed_in_another_order_is_a_suspect(repo, small_disk):
    """tmpfs lists a folder in the order in which its files were made, or the reverse."""
    script = f"import os; open('result.txt', 'w').write(str(os.listdir('{small_disk}/rows')))"
    records = []
    for names in ("ab", "ba"):
        shutil.rmtree(small_disk / "rows", ignore_errors=True)
        write(small_disk / "rows", dict.fromkeys(names, ""))
        records.append(watched(script=script, folder=f"../{names}")[0])
    assert f"the folder {small_disk}/rows was listed in another order" in nshenv.diff(*records).suspects


def test_outputs_need_no_declaration_and_logs_are_no_results(repo):
    job = """
        mkdir -p out/tmp && echo 1 > out/tmp/model.bin && mv out/tmp out/last && date +%N > out/train.log
        echo 2 > out/part && mv out/part out/loss.txt && echo 3 > gone && rm gone && mv old.txt moved.txt
        cat out/loss.txt < rows.txt && echo 4 >> history.csv
    """
    write(repo, {"job.sh": job, "old.txt": "", "rows.txt": "", "history.csv": "3"})
    record, finished = watched("sh", "job.sh", options=["--explain"])
    assert list(record.run.outputs) == ["history.csv", "out/last/model.bin", "out/loss.txt"]
    assert (list(record.inputs), list(record.run.other_outputs)) == (
        ["job.sh", "rows.txt"],
        ["out/train.log"],
    )
    assert {
        "input    rows.txt: the run read it, and had not written it",
        "output   out/loss.txt: the run wrote it and left it",
        "log      out/train.log: it is named like a log, and so is no result",
    } <= set(finished.stderr.splitlines())
    declared, _ = watched("sh", "-c", "echo 1 | tee a > b", folder="../b", options=["--output", "a"])
    assert (list(declared.run.outputs), list(declared.run.other_outputs)) == (["a"], ["b"])


def test_thousands_of_written_files_are_one_output(repo):
    script = """
        import os
        for number in range(6000):
            os.makedirs(f"out/shards/{number % 60}", exist_ok=True)
            open(f"out/shards/{number % 60}/{number}", "w").close()
        open("out/shards/0/0").read(), open("out/index.json", "w").close()
    """
    record, _ = watched(script=script)
    assert (list(record.run.outputs), record.inputs) == (["out/index.json", "out/shards"], {})


def test_a_run_that_downloads_its_data_equals_the_next_which_finds_it(repo):
    job = "[ -e data.bin ] || echo rows > data.bin; wc -c < data.bin > result.txt"
    cold, warm = (watched("sh", "-c", job, folder=f"../{name}")[0] for name in "ab")
    assert list(warm.inputs) == ["data.bin"] and nshenv.diff(cold, warm).results == "equal"
    assert not nshenv.diff(cold, warm)


def test_names_and_arguments_that_are_not_utf_8_keep_their_bytes(repo, tmp_path):
    name = os.fsdecode(b"caf\xe9.txt")
    script = "import sys; open(sys.argv[1] + '.copy', 'w').write(open(sys.argv[1]).read())"
    commit(repo, {"train.py": script, ".gitignore": "*.txt*"})
    write(repo, {name: "1"})
    watched(Venv(tmp_path / "venv").python, "train.py", name)
    assert nshenv.pack("../run", "../run.zip") == []
    os.remove(name)
    again = nshenv.rerun("../run.zip", "../again")
    assert (
        str(again).startswith("The run repeated") and Path("../again/code", f"{name}.copy").read_text() == "1"
    )


def test_without_the_library_the_record_says_so_and_a_diff_cannot_tell(repo, tmp_path):
    copy = shutil.copytree(Path(nshenv.__file__).parent, tmp_path / "site/nshenv")
    (copy / "_observer/libnshenv.so").write_text("for another machine")
    script = "import subprocess; open('seen.txt'); subprocess.run(['cat', 'unseen.txt'])"
    write(repo, {"train.py": script, "seen.txt": "", "unseen.txt": "", "named.h5": ""})
    without = ["env", f"PYTHONPATH={copy.parent}", sys.executable, "-m", "nshenv"]
    run(*without, "run", "-o", "../run", "--", sys.executable, "train.py", "named.h5")
    record = nshenv.load("../run/environment.json")
    assert (record.run.watched_by, list(record.inputs)) == ("audit hook", ["named.h5", "seen.txt"])
    assert "Cannot tell" in cli("diff", "../run", "../run/environment.json", status=1).stdout
    assert (
        "no program can be held back" in run(*without, "rerun", "../run", "../again", "-y", status=2).stderr
    )


def test_a_block_sees_its_childrens_files_and_says_that_it_misses_native_codes(repo):
    script = """
        import subprocess, nshenv
        with nshenv.watch("../run"):
            import h5py
            subprocess.run(["cat", "rows.txt"])
    """
    write(repo, {"train.py": script, "rows.txt": ""})
    run(sys.executable, "train.py")
    record = nshenv.load("../run/environment.json")
    assert list(record.inputs) == ["rows.txt"] and "native code, such as h5py" in record.run.unseen[0]


def test_a_job_scripts_variables_a_redirected_input_and_an_appended_result_are_rerun(repo):
    job = "cat > copy.txt; ls classes > names.txt; echo ${RATE:-0.1} >> results.csv; sed -i s/1/2/ edited.ini"
    commit(repo, {"job.sh": job, "edited.ini": "1", ".gitignore": "*.txt\n*.csv\nclasses"})
    write(repo, {"../rows": "1", "results.csv": "earlier\n", "classes/cat": ""})
    run("sh", "-c", f"RATE=0.3 {BIN}/nshenv run -o ../run -- sh job.sh < ../rows")
    record = nshenv.load("../run")
    assert (record.run.variables, record.inputs["classes"].found_by) == ({"RATE": "0.3"}, "listing")
    assert str(nshenv.rerun("../run", "../again")).startswith("The run repeated exactly.")
