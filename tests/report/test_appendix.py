"""`show --format markdown` of several runs."""

import json

from support import cli, write


def save(file, hours, lr, exit_code=0, seed=1, numpy="2.0.2"):
    run = {
        "command": ["train"],
        "started_at": "2026-01-02T00:00:00Z",
        "exit_code": exit_code,
        "world_size": 8,
    }
    run |= {"ended_at": f"2026-01-02T{hours:02}:00:00Z" if hours else None, "torch_seed": seed}
    run |= {"packages": ["numpy"], "arguments": {"--lr": lr, "--data": f"/home/someone/rows{lr}"}}
    record = {
        "schema_version": 3,
        "captured_at": run["started_at"],
        "linux": {"hostname": "node7"},
        "git": {"commit_hash": "a" * 40},
        "hardware": {"gpu_count": 4, "gpus": [{"name": "H100", "total_memory": 80 << 30}] * 4},
        "python_packages": {"numpy": {"version": numpy}, "ruff": {"version": "1"}},
        "inputs": {"/home/someone/a|b.csv": {"sha256": "b" * 64, "size": 2048}},
        "run": run | {"metrics": {"val_loss": 0.25}},
    }
    write(".", {file: json.dumps(record)})


def test_it_gives_hardware_used_versions_data_seeds_and_the_time_of_every_attempt_and_names_nobody():
    save("runs/a/environment.json", 2, "0.1", exit_code=-9)
    save("runs/a/environment_v1.json", 3, "0.1")
    save("runs/b/environment.json", 5, "0.3", seed=2, numpy="1.26.4")
    save("runs/c/environment.json", None, "0.5", exit_code=None, seed=10)
    write("runs/d", {"environment.json": "{"})
    finished = cli("show", "runs", "--format", "markdown")
    for text in (
        "This covers 3 runs.",
        "| 4 x H100 80.0 GiB | 3 |",
        "were loaded: numpy 2.0.2 (2 runs) or 1.26.4 (1 run).",
        f"| {'a' * 40} | 3 |",
        f"| a\\|b.csv | 2.0 KiB | {'b' * 64} | 3 |",
        "| torch | 1, 2, 10 |",
        "10.0 hours",
        "80.0 GPU-hours",
        "The time of 1 of the 4 attempts is unknown",
        "| Run | Status | Duration | data | lr | torch_seed | val_loss |",
        "| runs/b | ok | 5:00:00 | rows0.3 | 0.3 | 2 | 0.25 |",
    ):
        assert text in finished.stdout
    assert "someone" not in finished.stdout and "node7" not in finished.stdout
    assert finished.stderr.startswith("nshenv: Left out runs/d/environment.json")
    assert "This covers 2 runs." in cli("show", "runs/a", "runs/b", "--format", "markdown").stdout
    assert "--format markdown" in cli("show", "runs/a", "runs/b", status=2).stderr
