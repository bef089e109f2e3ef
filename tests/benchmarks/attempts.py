"""The parts of the benchmark that time recording, watching and repeating a run."""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from timing import NSHENV, command, medians, peak_mib, repository, row

import nshenv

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
    first, later, capture, without_builds = medians(
        30,
        lambda: nshenv.record_run(next(folders), git_root="."),
        lambda: nshenv.record_run(scratch / "run", git_root="."),
        lambda: nshenv.EnvironmentConfig.from_current_environment(git_root=".", builds=True),
        lambda: nshenv.EnvironmentConfig.from_current_environment(git_root="."),
    )
    row("record_run with 20 edited files", first, "its capture, which has builds", capture)
    row("The same", first, "a capture without builds", without_builds)
    row("The same, for a later attempt", later, "its capture", capture)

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
# It prints the CPU time of its opens.
READ_ALL = """
import sys, time
names = (f"data/{shard}/{number}.txt" for shard in range(int(sys.argv[1]) // 100) for number in range(100))
began = time.process_time()
for name in names:
    with open(name, "rb") as file:
        file.read()
print(time.process_time() - began)
"""
CHILDREN = """
import os, resource, subprocess, sys
for number in range(int(sys.argv[1])):
    subprocess.run([sys.executable, "-c", "pass"], env={**os.environ, "TASK": str(number)})
logs = sum(map(os.path.getsize, __import__("glob").glob(f"{sys.argv[2]}/.watch*/*")))
print(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), logs)
"""


def _cpu_ratio(scratch, width, epochs):
    """The bare and the watched loop run at once on one core, so that the machine's changes of speed hit both alike."""
    script = LOOP.replace("began = ", "print(flush=True), input()\nbegan = ")
    Path("loop.py").write_text(script.replace("128", str(width)).replace("range(20)", f"range({epochs})"))
    bare = ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable, "loop.py"]
    ratios = []
    for number in range(5):
        pair = [
            subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            for arguments in ([NSHENV, "run", "-o", scratch / f"run{width}-{number}", "--", *bare], bare)
        ]
        for process in pair:
            process.stdout.readline()
        for process in pair:
            os.write(process.stdin.fileno(), b"\n")
        watched, alone = (float(process.communicate()[0]) for process in pair)
        ratios.append(watched / alone)
    print(
        f"CPU of a watched loop, with steps of {1000 * alone / (64 * epochs):.1f} ms: "
        f"{statistics.median(ratios):.3f} times ({min(ratios):.3f} to {max(ratios):.3f})",
        flush=True,
    )


def loop(scratch):
    os.chdir(repository(scratch / "project", 10))
    _cpu_ratio(scratch, width=12_000, epochs=10)
    _cpu_ratio(scratch, width=128, epochs=60)


def watch(scratch):
    os.chdir(repository(scratch / "project", 200))
    scripts = {
        "loop.py": LOOP,
        "imports.py": "import torch",
        "nothing.py": "",
        ".gitignore": "data",
    }
    for name, text in scripts.items():
        Path(name).write_text(text)
    folders = (scratch / f"run{number}" for number in itertools.count())

    def python(*arguments, is_watched):
        prefix = [NSHENV, "run", "-o", next(folders), "--"] if is_watched else []
        return subprocess.check_output([*prefix, sys.executable, *arguments], text=True)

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
    declared, without = medians(5, command(*declaring), lambda: python("nothing.py", is_watched=True))
    row("With a declared sparse input of 50 GB", declared, "without", without)


def files(scratch):
    os.chdir(repository(scratch / "reader", 10))
    Path(".gitignore").write_text("data")
    Path("read_all.py").write_text(READ_ALL)
    Path("children.py").write_text(CHILDREN)
    folders = (scratch / f"reading{number}" for number in itertools.count())

    def numbers(*command):
        return list(map(float, subprocess.check_output(list(map(str, command))).split()))

    made = 0
    for count in (100_000, 1_000_000):
        # The data set is then these files alone.
        for shard in range(made // 100, count // 100):
            Path(f"data/{shard}").mkdir(parents=True)
            for number in range(100):
                open(f"data/{shard}/{number}.txt", "w").close()
        made = count
        bare = [sys.executable, "read_all.py", str(count)]
        pairs = [
            (numbers(NSHENV, "run", "-o", next(folders), "--", *bare)[0], numbers(*bare)[0])
            for _ in range(7 if count < 1_000_000 else 2)
        ]
        ratio = statistics.median(watched / alone for watched, alone in pairs)
        folder, start = next(folders), time.perf_counter()
        peak = peak_mib(NSHENV, "run", "-o", folder, "--", *bare)
        print(
            f"Opening {count:,} files: {ratio:.2f} times the bare {pairs[0][1]:.2f} CPU-seconds; "
            f"{time.perf_counter() - start:.1f} s in all; {peak:.0f} MiB in the largest process; "
            f"{nshenv.load(folder / 'environment.json').inputs['data'].file_count} files in the record",
            flush=True,
        )

    os.environ.update({f"SETTING_{number}": "x" * 90 for number in range(300)})
    for count in (300, 3000):
        folder = next(folders)
        bare = [sys.executable, "children.py", str(count), folder]
        (watched, logs), (alone, _) = numbers(NSHENV, "run", "-o", folder, "--", *bare), numbers(*bare)
        print(
            f"{count:,} Pythons with 30 kB of variables: {1000 * watched / count:.1f} against "
            f"{1000 * alone / count:.1f} CPU-ms each; {logs / 1e6:.1f} MB of logs"
        )
    print(f"nshenv's peak with 3,000: {peak_mib(NSHENV, 'run', '-o', next(folders), '--', *bare):.0f} MiB")


MINUTE = """
import sys, time
sys.path.append({site!r})
import torch
from settings import RATE
torch.manual_seed(0)
torch.set_num_threads(1)
net, rows = torch.nn.Linear(512, 512), torch.randn(512, 512)
optimizer = torch.optim.SGD(net.parameters(), RATE)
for step in range({steps}):
    optimizer.zero_grad()
    loss = (net(rows) - rows).square().mean()
    loss.backward()
    optimizer.step()
open("metrics.json", "w").write(str(loss.item()))
"""


def short_trials(scratch):
    """A training of a minute, in an empty virtualenv that borrows this one's torch."""
    os.chdir(repository(scratch / "project", 10))
    command(sys.executable, "-m", "venv", "--without-pip", scratch / "venv")()
    git = ["git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid"]

    def seconds(*arguments):
        start = time.perf_counter()
        command(NSHENV, *arguments)()
        return time.perf_counter() - start

    def train(name, steps, rate):
        Path("train.py").write_text(MINUTE.format(site=sysconfig.get_path("purelib"), steps=steps))
        Path("settings.py").write_text(f"RATE = {rate}")
        command(*git, "add", "*.py")()
        command(*git, "commit", "-m", name)()
        return seconds("run", "-o", scratch / name, "--", scratch / "venv/bin/python", "train.py")

    start_up = train("empty", 1, 0.1)
    steps = int(500 * 60 / (train("timed", 500, 0.1) - start_up))
    whole = train("good", steps, 0.1)
    train("bad", steps, 0.05)
    print(f"A whole run: {whole:.0f} s, of which {start_up:.1f} to start", flush=True)
    print(
        f"rerun --steps 8: {seconds('rerun', scratch / 'good', scratch / 'again', '-y', '--steps', '8'):.1f} s"
    )
    start = time.perf_counter()
    result = nshenv.bisect(scratch / "good", scratch / "bad", folder=scratch / "trials")
    assert result.is_confirmed, result
    row(
        f"bisect, in {result.trials} trials",
        time.perf_counter() - start,
        "as many whole runs",
        result.trials * whole,
    )


def rerun(scratch):
    """uv must be able to find this virtualenv's own packages, torch among them."""
    uv, folders = shutil.which("uv"), (scratch / f"folder{number}" for number in itertools.count())
    installed = nshenv.EnvironmentPackageConfig.from_current_environment()
    names = sorted(installed.keys() - {"nshenv"}, key=lambda name: name != "torch")[:100]
    (scratch / "pins.txt").write_text("\n".join(f"{name}=={installed[name].version}" for name in names))

    def empty():
        folder = next(folders)
        command(uv, "venv", "--no-project", "--python", sys.executable, folder)()
        return folder

    def sync(folder):
        command(uv, "pip", "sync", "--python", folder, scratch / "pins.txt")()

    os.chdir(repository(scratch / "project", 200))
    Path("clock.py").write_text("import time; print(time.time())")
    sync(venv := empty())
    command(NSHENV, "run", "-o", scratch / "run", venv / "bin/python", "clock.py")()
    command(NSHENV, "pack", scratch / "run", "-o", scratch / "run.zip")()
    reached, waiting = [], [empty() for _ in range(8)]

    def again():
        start, arguments = time.time(), [NSHENV, "rerun", scratch / "run.zip", next(folders), "--yes"]
        reached.append(
            float(subprocess.check_output(arguments, stderr=subprocess.DEVNULL).split()[0]) - start
        )

    _, bare, capture = medians(7, again, lambda: sync(waiting.pop()), command(NSHENV, "capture"))
    print(
        f"uv pip sync of {len(names)} packages: {bare * 1000:.0f} ms; nshenv capture: {capture * 1000:.0f} ms"
    )
    row(
        "rerun, until its command runs",
        statistics.median(reached[1:]),
        "3 syncs and 2 captures",
        3 * bare + 2 * capture,
    )
