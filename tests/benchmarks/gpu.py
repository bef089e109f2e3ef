"""Times a capture on a GPU node beside the first release. It needs a CUDA build of torch; the driver is a stand-in."""

import json
import os
import statistics
import subprocess
import sys
import zipfile
from pathlib import Path

from timing import command, repository, row

TESTS = Path(__file__).parents[1]
CAPTURES = """
import json, sys, time
from nshenv import EnvironmentConfig

times = []
for _ in range(6):
    start = time.perf_counter()
    record = EnvironmentConfig.from_current_environment()
    times.append(time.perf_counter() - start)
assert "torch" not in sys.modules
print(json.dumps([times[1:], record.hardware.cuda.model_dump()]))
"""


def gpu(scratch):
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        command("gcc", "-shared", "-fPIC", "-o", scratch / name, TESTS / "standins/driver.c")()
    zipfile.ZipFile(TESTS / "data/releases/first.zip").extractall(scratch / "first")
    os.chdir(repository(scratch / "project", 200))
    driver = {**os.environ, "LD_LIBRARY_PATH": str(scratch), "STANDIN_LOG": str(scratch / "log")}
    seconds = []
    for variables in (driver, {**driver, "PYTHONPATH": str(scratch / "first")}):
        times, cuda = json.loads(subprocess.check_output([sys.executable, "-c", CAPTURES], env=variables))
        seconds.append(statistics.median(times))
        print(cuda)
    row("Capture with a driver, in-process", seconds[0], "the first release", seconds[1])
