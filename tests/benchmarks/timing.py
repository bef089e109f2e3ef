"""What the parts of the benchmark share."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

NSHENV = str(Path(sys.executable).with_name("nshenv"))
# A child's peak memory starts at its parent's, so a small process in between does the measuring.
PEAK = (
    "import os, subprocess, sys; child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL);"
    "print(os.wait4(child.pid, 0)[2].ru_maxrss / 1024)"
)


class Median(float):
    """The median of some times, in seconds, which also knows their range."""

    def __new__(cls, times):
        median = super().__new__(cls, statistics.median(times))
        median.range = f" ({min(times) * 1000:.0f} to {max(times) * 1000:.0f})"
        return median


def medians(rounds, *works, between=lambda: None):
    times = [[] for _ in works]
    for _ in range(rounds + 1):
        for work, taken in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            taken.append(time.perf_counter() - start)
            between()
    return [Median(taken[1:]) for taken in times]


def command(*arguments, status=0):
    def run():
        finished = subprocess.run(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        assert finished.returncode == status, finished.stderr

    return run


def peak_mib(*arguments):
    return float(subprocess.check_output([sys.executable, "-c", PEAK, *arguments]))


def row(work, ours, peer, theirs):
    ratio = f"{theirs / ours:.1f} times faster" if ours < theirs else f"{ours / theirs:.1f} times as long"
    texts = [f"{seconds * 1000:.1f} ms{getattr(seconds, 'range', '')}" for seconds in (ours, theirs)]
    print(f"{work}: {texts[0]}; {peer}: {texts[1]}; {ratio}", flush=True)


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
