"""Times a capture on a GPU node. It needs a CUDA build of torch; the driver is a stand-in."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from timing import command, repository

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
    os.chdir(repository(scratch / "project", 200))
    driver = {**os.environ, "LD_LIBRARY_PATH": str(scratch), "STANDIN_LOG": str(scratch / "log")}
    times, cuda = json.loads(subprocess.check_output([sys.executable, "-c", CAPTURES], env=driver))
    print(f"Capture with a driver, in-process: {1000 * statistics.median(times):.0f} ms; {cuda}")
