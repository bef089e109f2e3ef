"""Capture never raises, changes nothing and leaks nothing."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import nshenv
from nshenv._model import capture as boundary
from nshenv._storage.run import Run
from support import (
    Venv,
    capture,
    cli,
    commit,
    dist_info,
    everything_in,
    fake_git,
    git,
    problems,
    python,
    run,
    write,
)


def values(record):
    known = Run.of(record).facts.known()
    return {path: value for path, field, value in known if field.kind != "volatile" and path[0] != "run"}


def raising():
    raise OSError("broken")


@pytest.mark.slow
def test_each_reader_in_turn_loses_only_its_own_field(repo, tmp_path, monkeypatch):
    venv = Venv(tmp_path / "venv")
    write(venv.folder, {"conda-meta/zlib-1.3-0.json": '{"channel": "main"}'})
    write(venv.site, {"torch/version.py": "__version__ = '2.4.0'"})
    dist_info(venv.site, "own", "1.0", direct_url={"url": repo.as_uri(), "dir_info": {"editable": True}})
    os.environ.update(SLURM_JOB_ID="1", LSB_JOBID="2", RANK="0", WORLD_SIZE="1", APPTAINER_CONTAINER="a.sif")
    read, seen, target = boundary.Capture._guarded, [], None

    def breaking_read(self, name, reader):
        seen.append(self.path_of(name))
        return read(self, name, raising if name and self.path_of(name) == target else reader)

    def record():
        return venv.capture(model=json.JSONDecoder, base_dir=tmp_path, strict=False)

    monkeypatch.setattr(boundary.Capture, "_guarded", breaking_read)
    whole, readers = values(record()), sorted(set(seen))
    assert len(readers) > 140
    for target in readers:
        broken = record()
        assert list(problems(broken)) == [".".join(target)]
        expected = {path: value for path, value in whole.items() if path[: len(target)] != target}
        assert values(broken) == expected, target


@pytest.mark.parametrize("fault", ["sleep 600", "echo nonsense; exit", "exit 3", "exec yes"])
@pytest.mark.parametrize(
    ("command", "lost"),
    [
        ("status", {"is_dirty", "changed_files", "untracked_files", "changes_sha256"}),
        ("rev-list", {"commit_hash", "commit_message", "author", "commit_date", "is_pushed"}),
        ("config", {"remote_url", "is_pushed"}),
    ],
)
@pytest.mark.slow
def test_each_git_command_in_turn_loses_only_its_own_fields(repo, tmp_path, command, lost, fault):
    git(repo, "remote", "add", "origin", "/elsewhere")
    whole = capture().git.model_dump()
    fake_git(tmp_path / "bin", f'case "$*" in *" {command} "*) {fault};; esac')
    record = capture(strict=False, timeout=2, skip="python_packages")
    assert set(problems(record)) == {f"git.{name}" for name in lost}
    assert record.git.model_dump() == whole | dict.fromkeys(lost)


def test_an_interpreter_that_hangs_is_a_problem(tmp_path):
    (write(tmp_path, {"python": "#!/bin/sh\nsleep 600"}) / "python").chmod(0o755)
    record = capture(strict=False, timeout=1, python=tmp_path / "python")
    assert "time limit" in problems(record)["python_packages"]
    assert record.linux.system == "Linux"


@pytest.mark.slow
def test_capture_changes_nothing_and_imports_neither_torch_nor_a_users_package(repo):
    code = """
        import os, random, socket, sys, threading
        def state():
            files = sorted(os.listdir("/proc/self/fd"))
            return dict(os.environ), os.getcwd(), random.getstate(), list(sys.path), threading.active_count(), files
        def no_network(event, arguments):
            assert event not in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"), event
        sys.addaudithook(no_network)
        before = state()
        import nshenv
        nshenv.EnvironmentConfig.from_current_environment(strict=True)
        print(state() == before, {"torch", "numpy", "lightning", "pynvml", "rich"} & set(sys.modules))
    """
    assert python(code, env={"PYTHONWARNINGS": "error::ResourceWarning"}) == "True set()"


def test_nothing_is_cached_between_captures(repo, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert "late" not in capture().python_packages
    dist_info(tmp_path, "late", "1.0")
    head = commit(repo)
    record = capture()
    assert (record.python_packages["late"].version, record.git.commit_hash) == ("1.0", head)


def test_skipped_sections_are_not_recorded_and_more_variables_can_be_named():
    os.environ.update(MY_SETTING="1", OTHER_SETTING="2")
    record = capture(skip=["hardware", "linux.user"], variables=["MY_SETTING"], seed=0)
    assert (record.hardware, record.linux.user, record.seed) == (None, None, 0)
    assert {"hardware", "linux.user", "model"} <= set(record.not_recorded)
    assert record.environment_variables.keys() & {"MY_SETTING", "OTHER_SETTING"} == {"MY_SETTING"}


@pytest.mark.slow
def test_secrets_planted_in_every_source_are_in_no_file_log_line_or_error(repo, tmp_path):
    secret, venv = "hunter2plover", Venv(tmp_path / "venv")
    url = f"https://user:{secret}@example.invalid/x"
    git(repo, "remote", "add", "origin", url)
    git(repo, "commit", "--allow-empty", "-m", f"Use {url}")
    write(
        repo,
        {"train.py": "edited", ".env": secret, "id_rsa": secret, ".netrc": secret, "secrets.yaml": secret},
    )
    origin = {"url": f"{url}?token={secret}", "vcs_info": {"vcs": "git", "commit_id": "a" * 40}}
    dist_info(venv.site, "private", "1.0", f"Requires-Dist: other @ git+{url}\n", origin)
    channel = f"https://conda.example.invalid/t/{secret}/main"
    write(venv.folder, {"conda-meta/a-1-0.json": json.dumps({"channel": channel})})
    write(venv.folder, {"conda-meta/b-1-0.json": json.dumps({"channel": url})})
    os.environ.update(dict.fromkeys(["SLURM_JWT", "PBS_JOBCOOKIE", "PMI_SHARED_SECRET", "HF_TOKEN"], secret))
    os.environ.update(dict.fromkeys(["NCCL_API_KEY", "TORCH_HUB_TOKEN", "PL_GLOBAL_SEED"], secret))
    os.environ.update(dict.fromkeys(["TORCH_MIRROR", "APPTAINER_CONTAINER", "MASTER_ADDR"], url))
    os.environ.update(dict.fromkeys(["LSB_JOBNAME", "SLURM_JOB_NAME"], f"python t.py --hub_token {secret}"))
    os.environ.update(
        SLURM_JOB_ID="1", LSB_JOBID="1", RANK="0", WORLD_SIZE="1", TOKENIZERS_PARALLELISM="false"
    )
    code = f"""
        import logging, nshenv, traceback
        logging.basicConfig(level=logging.DEBUG)
        class Directory:
            def resolve_subdirectory(self, *_):
                raise OSError("cannot reach " + open("../url").read())
            resolve_run_root_directory = resolve_subdirectory
        config = type("Config", (), dict(id="1", directory=Directory()))
        nshenv.record_run("../out/run", root_config=config, variables=["HF_TOKEN"], python={str(venv.python)!r})
        nshenv.CodeSnapshot("../out/snapshot")
        try:
            nshenv.EnvironmentConfig.from_current_environment(config, strict=True)
        except nshenv.NshenvError:
            traceback.print_exc()
    """
    write(tmp_path, {"job.py": code, "url": url})
    record = "../out/run/environment.json"
    runs = [
        run(sys.executable, "../job.py", "--api-key", secret, f"--password={secret}", f"hub.token={secret}")
    ]
    runs += [
        cli("show", record, "--all"),
        cli("export", record, "--format", "conda"),
        cli("diff", record, status=1),
    ]
    runs += [
        cli("lock", "../out/env.lock", "--python", venv.python),
        cli("restore", record, "../new", "--dry-run"),
    ]
    # The job may need its secrets, so the snapshot has a link to them, and no copy.
    (link,) = [path for path in Path("../out").rglob("*") if path.is_symlink()]
    assert link.resolve() == repo / "secrets.yaml"
    link.unlink()
    files = everything_in("../out")
    assert "cannot reach https://***@example.invalid/x" in runs[0].stderr
    for text in [*files, *(finished.stdout + finished.stderr for finished in runs)]:
        assert secret not in text
    saved = nshenv.load(record)
    assert saved.environment_variables["TOKENIZERS_PARALLELISM"] == "false"
    assert saved.argv[1:] == ["--api-key", "***", "--password=***", "hub.token=***"]
    assert saved.git.remote_url == "https://example.invalid/x"


@pytest.mark.slow
def test_threads_capture_at_once_without_mixing(repo):
    with ThreadPoolExecutor(4) as pool:
        records = list(pool.map(lambda seed: capture(seed=seed, skip=["linux"] * (seed % 2)), range(8)))
    assert [(record.seed, "linux" in record.not_recorded) for record in records] == [
        (n, n % 2) for n in range(8)
    ]


def test_a_value_that_its_field_cannot_hold_costs_only_that_field(monkeypatch):
    monkeypatch.setattr("socket.gethostname", object)
    record = capture(strict=False)
    assert list(problems(record)) == ["linux.hostname"]
    assert (record.linux.hostname, record.linux.system) == (None, "Linux")
