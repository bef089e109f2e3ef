"""Times nshenv beside its peers: `python tests/benchmarks/run.py [PART ...]`.

Run it with the interpreter of a virtualenv that has torch, Lightning and nshtrainer. Peers take turns,
so that a slow moment of the machine hits all alike, and each figure is a median.
"""

import json
import logging
import os
import shutil
import sys
import tempfile
import tracemalloc
import warnings
from pathlib import Path

from attempts import files, job, rerun, watch
from gpu import gpu
from timing import NSHENV, command, medians, peak_mib, repository, row

import nshenv
from nshenv import cluster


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


def ls(scratch):
    record = nshenv.EnvironmentConfig.from_current_environment(builds=True)
    name, some = next(iter(record.python_packages.items()))
    (scratch / "none").mkdir()
    for start, count in ((0, 1000), (1000, 10_000)):
        for number in range(start, count):
            record.params = {f"option{key}": key for key in range(30)} | {
                "lr": number / 1e5,
                "seed": number % 5,
            }
            record.python_packages[name] = some.model_copy(update={"version": f"1.{number % 20}"})
            nshenv.save(record, scratch / f"runs/sweep{number // 100}/{number}/environment.json")
        files = list(scratch.glob("runs/*/*/*.json"))

        def read_all(files=files):
            for file in files:
                with open(file) as stream:
                    json.load(stream)

        whole, start_up, theirs = medians(
            5, command(NSHENV, "ls", "runs"), command(NSHENV, "ls", "none"), read_all
        )
        row(
            f"nshenv ls of {count:,} runs, less {start_up * 1000:.0f} ms to start",
            whole - start_up,
            "json.load",
            theirs,
        )
        print(f"nshenv ls, peak memory: {peak_mib(NSHENV, 'ls', 'runs'):.0f} MiB")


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
    parts = {
        part.__name__: part for part in (capture, gpu, diff, ls, snapshot, job, watch, files, rerun, scale)
    }
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            parts[name](Path(folder))
            os.chdir(Path(folder).parent)
