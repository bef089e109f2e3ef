"""Times nshenv beside its peers: `python tests/benchmarks/run.py [capture] [diff] [snapshot] [job] [watch] [scale]`.

Run it with the interpreter of a virtualenv that has torch, Lightning and nshtrainer. Peers take turns,
so that a slow moment of the machine hits all alike, and each figure is a median.
"""

import itertools
import json
import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import nshenv
from nshenv import cluster

NSHENV = str(Path(sys.executable).with_name("nshenv"))
# A child's peak memory starts at its parent's, so a small process in between does the measuring.
PEAK = (
    "import os, subprocess, sys; child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL);"
    "print(os.wait4(child.pid, 0)[2].ru_maxrss / 1024)"
)


def medians(rounds, *works, between=lambda: None):
    times = [[] for _ in works]
    for _ in range(rounds + 1):
        for work, taken in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            taken.append(time.perf_counter() - start)
            between()
    return [statistics.median(taken[1:]) for taken in times]


def command(*arguments, status=0):
    def run():
        finished = subprocess.run(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        assert finished.returncode == status, finished.stderr

    return run


def peak_mib(*arguments):
    return float(subprocess.check_output([sys.executable, "-c", PEAK, *arguments]))


def row(work, ours, peer, theirs):
    ratio = f"{theirs / ours:.1f} times faster" if ours < theirs else f"{ours / theirs:.1f} times as long"
    print(f"{work}: {ours * 1000:.1f} ms; {peer}: {theirs * 1000:.1f} ms; {ratio}", flush=True)


def repository(folder, files):
    for number in range(files):
        file = folder / f"package{number // 100}" / f"module{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"value = {number}\n" * 200)
    identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid", "-c", "gc.auto=0"]
    time.sleep(1)  # Git rereads any file that is as new as its index.
    for arguments in (["init"], ["add", "."], ["commit", "-m", "files"]):
        command("git", "-C", folder, *identity, *arguments)()
    return folder


def packages(folder, count):
    for number in range(count):
        info = folder / f"filler{number}-1.0.dist-info"
        info.mkdir(parents=True)
        headers = f"Metadata-Version: 2.1\nName: filler{number}\nVersion: 1.0\nSummary: Filler\n"
        (info / "METADATA").write_text(headers + "Requires-Dist: numpy\n" * 3 + "\n" + "Text.\n" * 1000)
    return folder


def capture(scratch):
    from nshtrainer.util._environment_info import EnvironmentConfig as Theirs

    import nshtrainer  # isort: skip
    import torch  # isort: skip

    class Model(torch.nn.Module):
        pass

    os.chdir(repository(scratch / "project", 200))
    config, model = nshtrainer.TrainerConfig(id="benchmark").with_project_root(scratch), Model()
    # The model and this script lie in nshenv's repository, so the project is named outright.
    options = {"root_config": config, "model": model, "git_root": "."}
    record = nshenv.EnvironmentConfig.from_current_environment(**options, strict=True)
    print(
        f"Python {sys.version.split()[0]}, torch {torch.__version__}, {len(record.python_packages)} packages"
    )
    ours, theirs = medians(
        30,
        lambda: nshenv.EnvironmentConfig.from_current_environment(**options).model_dump_json(),
        lambda: Theirs.from_current_environment(config, model).model_dump_json(),
    )
    row("Capture and JSON dump", ours, "nshtrainer", theirs)
    ours, collect_env, freeze = medians(
        9,
        command(NSHENV, "capture"),
        command(sys.executable, "-m", "torch.utils.collect_env"),
        command(sys.executable, "-m", "pip", "freeze"),
    )
    row("nshenv capture", ours, "torch.utils.collect_env", collect_env)
    row("nshenv capture", ours, "pip freeze", freeze)
    print(f"nshenv capture, peak memory: {peak_mib(NSHENV, 'capture'):.0f} MiB")
    nshenv.save(record, scratch / "record.json")
    sizes = (
        (scratch / "record.json").stat().st_size,
        len(Theirs.from_current_environment(config, model).model_dump_json()),
    )
    print(
        f"Saved record: {sizes[0] / 1000:.0f} kB; nshtrainer's, without white space: {sizes[1] / 1000:.0f} kB"
    )


def diff(scratch):
    record = nshenv.EnvironmentConfig.from_current_environment()
    some = next(iter(record.python_packages.values()))
    filler = {f"filler{number}": some for number in range(100)}
    record.python_packages = dict([*record.python_packages.items(), *filler.items()][:100])
    for number in range(1000):
        record.linux.hostname = f"node{number}"
        record.hardware.ram_available -= 4096
        record.hardware.cuda.driver_version = "550" if number % 400 == 17 else "580"
        version = "0.0.1" if number % 50 == 3 else some.version
        record.python_packages[next(iter(record.python_packages))] = some.model_copy(
            update={"version": version}
        )
        nshenv.save(record, scratch / f"node{number}.json")

    def read_all():
        for file in scratch.iterdir():
            with open(file) as stream:
                json.load(stream)

    ours, theirs = medians(5, command(NSHENV, "diff", scratch, status=1), read_all)
    row("nshenv diff of 1,000 records, whole process", ours, "json.load in a running process", theirs)
    print(f"nshenv diff, peak memory: {peak_mib(NSHENV, 'diff', scratch):.0f} MiB")


def snapshot(scratch):
    source, copies = repository(scratch / "project", 10_000), scratch / "copies"
    folders = sorted(source.glob("package*"))

    def reset():
        shutil.rmtree(copies, ignore_errors=True)
        copies.mkdir()
        os.sync()

    reset()
    ours, whole, theirs = medians(
        7,
        lambda: nshenv.CodeSnapshot(copies / "snapshot", source),
        command(NSHENV, "snapshot", copies / "snapshot", "--root", source),
        command("cp", "-a", *folders, copies),
        between=reset,
    )
    row("CodeSnapshot of 10,000 files", ours, "cp -a", theirs)
    row("nshenv snapshot, whole process", whole, "cp -a", theirs)


RECORD_RUN = """
import logging, re, sys, time, nshenv
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
logging.disable(logging.WARNING)
nshenv.record_run, nshenv.EnvironmentConfig.from_current_environment(skip="git")
before, start = peak(), time.perf_counter()
record = nshenv.record_run(sys.argv[1])
assert record.git.changes_sha256 and "+edited" in open(sys.argv[1] + "/environment.patch").read()
print(f"{time.perf_counter() - start:.1f} s; {peak() - before:.0f} MiB more memory")
"""


def job(scratch):
    def in_child(name, folder):
        (folder / "package0/module0.py").write_text("edited")
        result = subprocess.check_output(
            [sys.executable, "-c", RECORD_RUN, f"{folder}-run"], cwd=folder, text=True
        )
        print(f"record_run, {name}: {result}", end="", flush=True)

    os.chdir(repository(scratch / "edited", 200))
    for number in range(20):
        Path(f"package0/module{number}.py").write_text(f"value = {number}\n" * 199 + "edited\n")
    folders = (scratch / f"run{number}" for number in itertools.count())
    first, later, capture = medians(
        30,
        lambda: nshenv.record_run(next(folders), git_root="."),
        lambda: nshenv.record_run(scratch / "run", git_root="."),
        lambda: nshenv.EnvironmentConfig.from_current_environment(git_root="."),
    )
    row("record_run with 20 edited files", first, "a capture", capture)
    row("The same, for a later attempt", later, "a capture", capture)

    weights = scratch / "weights" / "weights.bin"
    weights.parent.mkdir()
    weights.write_bytes(os.urandom(200_000_000))
    repository(weights.parent, 200)
    weights.write_bytes(os.urandom(200_000_000))
    in_child("a rewritten tracked file of 200 MB", weights.parent)

    crowded = repository(scratch / "crowded", 200)
    for number in range(200_000):
        file = crowded / f"data/shard{number // 1000}/sample{number}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"text": "x" * 680}))
    in_child("200,000 untracked JSON files", crowded)


LOOP = """
import time, torch
torch.set_num_threads(1)
net = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
optimizer, rows = torch.optim.Adam(net.parameters()), torch.utils.data.TensorDataset(torch.randn(2048, 64))
began = time.process_time()
for _ in range(20):
    for (batch,) in torch.utils.data.DataLoader(rows, batch_size=32, shuffle=True):
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()
print(time.process_time() - began)
"""
READ_ALL = """
import os, re
for shard in os.scandir("data"):
    for file in os.scandir(shard):
        open(file.path).close()
peak = lambda process: int(re.search(r"VmHWM:\\s*(\\d+)", open(f"/proc/{process}/status").read())[1]) / 1024
print(peak("self"), peak(os.getppid()))
"""


def watch(scratch):
    os.chdir(repository(scratch / "project", 200))
    scripts = {
        "loop.py": LOOP,
        "imports.py": "import torch",
        "read_all.py": READ_ALL,
        "nothing.py": "",
        ".gitignore": "data",
    }
    for name, text in scripts.items():
        Path(name).write_text(text)
    folders = (scratch / f"run{number}" for number in itertools.count())

    def python(*arguments, is_watched):
        prefix = [NSHENV, "run", "-o", next(folders), "--"] if is_watched else []
        return subprocess.check_output([*prefix, sys.executable, *arguments], text=True)

    ratios = sorted(
        float(python("loop.py", is_watched=True)) / float(python("loop.py", is_watched=False))
        for _ in range(15)
    )
    print(
        f"CPU of a watched loop: {statistics.median(ratios):.3f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )
    watched, bare, capture = medians(
        15,
        lambda: python("imports.py", is_watched=True),
        lambda: python("imports.py", is_watched=False),
        command(NSHENV, "capture"),
    )
    row("What nshenv run adds to `import torch`", watched - bare, "nshenv capture", capture)
    if shutil.which("reprozip"):
        os.environ["REPROZIP_USAGE_STATS"] = "off"
        trace = command(
            "reprozip", "trace", "--overwrite", "-d", scratch / "trace", sys.executable, "loop.py"
        )
        traced, watched, bare = medians(
            3, trace, lambda: python("loop.py", is_watched=True), lambda: python("loop.py", is_watched=False)
        )
        row("The loop under reprozip trace", traced, "bare", bare)
        row("The loop under nshenv run", watched, "bare", bare)

    Path("data").mkdir()
    with open(scratch / "sparse.bin", "wb") as file:
        file.truncate(50_000_000_000)
    declaring = [
        NSHENV,
        "run",
        "-o",
        scratch / "sparse",
        "--input",
        scratch / "sparse.bin",
        sys.executable,
        "nothing.py",
    ]
    declared, named, without = medians(
        5,
        command(*declaring),
        lambda: python("nothing.py", scratch / "sparse.bin", is_watched=True),
        lambda: python("nothing.py", is_watched=True),
    )
    row("With a declared sparse input of 50 GB", declared, "without", without)
    row("With an argument that names it", named, "without", without)

    idle = float(python("read_all.py", is_watched=True).split()[1])
    for shard in range(1000):
        Path(f"data/{shard}").mkdir()
        for number in range(1000):
            Path(f"data/{shard}/{number}.txt").touch()
    start = time.perf_counter()
    bare = float(python("read_all.py", is_watched=False).split()[0])
    middle, folders = time.perf_counter(), iter([scratch / "million"])
    own, watcher = map(float, python("read_all.py", is_watched=True).split())
    record = scratch / "million/environment.json"
    print(
        f"Reading 1,000,000 files: {time.perf_counter() - middle:.0f} against {middle - start:.0f} s; "
        f"{own - bare:.0f} MiB more in the command and {watcher - idle:.0f} in nshenv; "
        f"a record of {record.stat().st_size / 1000:.0f} kB with the inputs {nshenv.load(record).inputs}"
    )


def scale(scratch):
    def with_packages(count):
        folder = str(packages(scratch / f"packages{count}", count))

        def work():
            path, sys.path[:] = sys.path[:], [folder]
            try:
                assert len(nshenv.EnvironmentPackageConfig.from_current_environment()) == count
            finally:
                sys.path[:] = path

        return work

    def with_files(count):
        folder = repository(scratch / f"files{count}", count)
        return lambda: nshenv.GitRepositoryConfig.from_current_environment(folder)

    def with_nodes(count):
        def work():
            os.environ.update(
                SLURM_JOB_ID="1", SLURM_JOB_NODELIST=f"n[1-{count}]", SLURM_TASKS_PER_NODE=f"8(x{count})"
            )
            assert len(cluster.current_job().hostnames) == count

        return work

    def with_checkpoints(count):
        folder = scratch / f"checkpoints{count}"
        for step in range(count):
            (folder / f"step_{step}").mkdir(parents=True)
            (folder / f"step_{step}" / ".metadata").write_bytes(b"N.")
        return lambda: cluster.resolve_resume_path(folder)

    def traced_mib(work):
        tracemalloc.start()
        work()
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        return peak

    for name, make, size in (
        ("packages", with_packages, 3000),
        ("tracked files", with_files, 100_000),
        ("nodes", with_nodes, 10_000),
        ("checkpoints", with_checkpoints, 10_000),
    ):
        works = make(size // 10), make(size)
        small, large = medians(7, *works)
        print(
            f"{size // 10:,} and {size:,} {name}: {small * 1000:.1f} and {large * 1000:.1f} ms; "
            f"{traced_mib(works[0]):.1f} and {traced_mib(works[1]):.1f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    # nshtrainer has something to say about every capture.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    parts = {part.__name__: part for part in (capture, diff, snapshot, job, watch, scale)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            parts[name](Path(folder))
            os.chdir(Path(folder).parent)
