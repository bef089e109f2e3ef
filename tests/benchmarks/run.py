"""Times nshenv beside its peers: `python tests/benchmarks/run.py [PART ...]`.

Run it with the interpreter of a virtualenv that has torch, Lightning and nshtrainer. Peers take turns,
so that a slow moment of the machine hits all alike, and each figure is a median.
"""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
import warnings
from pathlib import Path

from attempts import files, job, loop, rerun, short_trials, watch
from gpu import gpu
from peers import capture, parquet, runs, start
from timing import NSHENV, command, medians, repository, row

import nshenv
from nshenv import cluster


def packages(folder, count):
    for number in range(count):
        info = folder / f"filler{number}-1.0.dist-info"
        info.mkdir(parents=True)
        headers = f"Metadata-Version: 2.1\nName: filler{number}\nVersion: 1.0\nSummary: Filler\n"
        (info / "METADATA").write_text(headers + "Requires-Dist: numpy\n" * 3 + "\n" + "Text.\n" * 1000)
    return folder


def at_once(scratch):
    os.chdir(repository(scratch / "project", 10))
    lines = [f"echo {number} > {number}.txt" for number in range(64)]
    jobs = [subprocess.Popen([NSHENV, "run", "--", "sh", "-c", line]) for line in lines]
    assert [job.wait() for job in jobs] == [0] * 64
    found = {step.run.name for step in nshenv.why(*Path().glob("*.txt")).steps}
    print(f"Of 64 runs that started at once, `why` finds {len(found)}")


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


def scale(scratch):
    def with_packages(count):
        folder = str(packages(scratch / f"packages{count}", count))
        read = nshenv.EnvironmentPackageConfig.from_current_environment

        def work():
            path, sys.path[:] = sys.path[:], [folder]
            try:
                assert len(read()) == count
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
    parts = {
        part.__name__: part
        for part in (
            start,
            capture,
            runs,
            parquet,
            gpu,
            at_once,
            snapshot,
            job,
            loop,
            watch,
            files,
            rerun,
            short_trials,
            scale,
        )
    }
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            parts[name](Path(folder))
            os.chdir(Path(folder).parent)
