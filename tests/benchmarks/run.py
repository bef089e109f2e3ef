"""Times nshenv beside its peers: `python tests/benchmarks/run.py [PART ...]`.

Run it with the interpreter of a virtualenv that has torch, Lightning and nshtrainer. Peers take turns,
so that a slow moment of the machine hits all alike, and each figure is a median.
"""

import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
import warnings
from datetime import datetime, timedelta
from pathlib import Path

from attempts import LOOP, files, job, loop, rerun, short_trials, watch
from gpu import gpu
from timing import NSHENV, command, medians, peak_mib, repository, row

import nshenv
from nshenv import cluster
from nshenv._model.document import to_json
from nshenv._storage.pointers import leave_pointer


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


def sweep(scratch, start, count):
    """Add runs to a sweep of real watched records. Each reads the output of the one before it, in chains of ten."""
    project = scratch / "project"
    if not start:
        os.chdir(repository(project, 200))
        Path(".gitignore").write_text("*.bin\nruns")
        Path("train.py").write_text(LOOP + "torch.save(net.state_dict(), 'model.bin'); open('.gitignore')")
        command(NSHENV, "run", "-o", scratch / "first", "--", sys.executable, "train.py", "--lr", "1")()
    record = json.loads((scratch / "first/environment.json").read_text())
    (entry,) = record["inputs"].values()
    package = next(iter(record["python_packages"].values()))
    for number in range(start, count):
        Path(f"{number}.bin").write_text(str(number))
        digests = [hashlib.sha256(b"%d" % item).hexdigest() for item in (number - 1, number)]
        record["inputs"] = {f"{number - 1}.bin": entry | {"sha256": digests[0]}} if number % 10 else {}
        moment = (datetime(2020, 1, 1) + timedelta(minutes=number)).isoformat() + "Z"
        record["run"] |= {"started_at": moment, "ended_at": moment, "outputs": {f"{number}.bin": digests[1]}}
        record["run"] |= {"metrics": {"loss": 1 / (number + 1)}, "written_paths": [f"{number}.bin"]}
        record["run"]["arguments"] |= {"--lr": str(number / 1e5), "--seed": str(number % 5)}
        package["version"] = f"1.{number % 20}"
        file = project / f"runs/sweep{number // 100}/{number}/environment.json"
        file.parent.mkdir(parents=True)
        file.write_text(to_json(record))
        leave_pointer(file, project)


def runs(scratch):
    for start, count in ((0, 1000), (1000, 10_000)):
        sweep(scratch, start, count)
        files = list(Path("runs").glob("*/*/*.json"))

        def read_all(files=files):
            for file in files:
                with open(file) as stream:
                    json.load(stream)

        commands = {"ls": ["ls", "runs"], "diff": ["diff", "runs"], "why": ["why", f"{count - 1}.bin"]}
        works = [
            command(NSHENV, *arguments, status=int(name == "diff")) for name, arguments in commands.items()
        ]
        *ours, theirs = medians(5 if count == 1000 else 2, *works, read_all)
        for (name, arguments), taken in zip(commands.items(), ours, strict=True):
            work = f"nshenv {name} of {count:,} watched runs, in {peak_mib(NSHENV, *arguments):.0f} MiB"
            row(work, taken, "json.load", theirs)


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
        part.__name__: part
        for part in (
            capture,
            gpu,
            runs,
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
