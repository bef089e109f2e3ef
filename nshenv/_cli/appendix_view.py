"""Several runs as a paper's appendix, in Markdown. It names no host, user or path outside the checkout."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from .._compare import columns
from .._compare.listing import Opened, outcome_of, table_of
from .._model.arguments import OUTPUT
from .._model.document import value_at
from .._probes.interpreter import version_number
from .._storage.finding import RunFiles
from .._storage.run import Run
from .._system.text import as_text, listing, natural_key, size_text
from .output import markdown_text, print_markdown

_MOST_ROWS = 200
_MOST_SEEDS = 30
_MOST_SETTINGS = 60
_SECONDS_PER_HOUR = 3600


def _runs(count: int) -> str:
    return f"{count:,} run{'s' * (count != 1)}"


def _paragraph(text: str) -> None:
    print(f"\n{markdown_text(text)}")


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    print_markdown(headers, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        _paragraph(f"{len(rows) - _MOST_ROWS:,} more rows are not shown.")


def _counted(headers: Sequence[str], rows: Iterable[tuple[str, ...]]) -> None:
    """Print each distinct row once, with the number of runs that have it. A column that none fills is left out."""
    counts = Counter(rows)
    filled = [index for index in range(len(headers)) if any(row[index] for row in counts)]
    if not filled:
        _paragraph("None was recorded.")
        return
    lines = [[*(row[index] or "-" for index in filled), str(count)] for row, count in counts.items()]
    _table([*(headers[index] for index in filled), "Runs"], lines)


def _hardware_of(run: Run) -> tuple[str, ...]:
    value = run.facts.value
    gpus = value_at(run.document, "hardware", "gpus") or ()
    models = Counter(
        " ".join(filter(None, [gpu.get("name"), size_text(gpu.get("total_memory"))])) for gpu in gpus
    )
    return (
        "; ".join(f"{count} x {model}" for model, count in models.items())
        or "none" * (value("hardware", "gpu_count") == 0),
        value("hardware", "cuda", "driver_version") or "",
        value("hardware", "cpu_model") or "",
        str(value("hardware", "cpu_count_available") or ""),
        size_text(value("hardware", "ram_limit") or value("hardware", "ram_total")),
        str(value("slurm", "num_nodes") or ""),
    )


def _platform_of(run: Run) -> tuple[str, ...]:
    value = run.facts.value
    return (
        value("linux", "distribution") or value("linux", "system") or "",
        version_number(value("python_version") or ""),
        *(
            str(value("hardware", "cuda", name) or "")
            for name in ("version", "cudnn_version", "nccl_version")
        ),
    )


def _print_packages(runs: Sequence[Run]) -> None:
    """A watched run gives the packages that it loaded, and any other all that were installed."""
    versions: dict[str, Counter[str]] = {}
    for run in runs:
        used = run.facts.value("run", "packages")
        for name, package in (run.document.get("python_packages") or {}).items():
            if package.get("version") and (used is None or name in used):
                versions.setdefault(name, Counter())[package["version"]] += 1
    texts = []
    for name, counts in sorted(versions.items()):
        each = (
            f"{version} ({_runs(count)})" if len(counts) > 1 else version for version, count in counts.items()
        )
        texts.append(f"{name} {' or '.join(each)}")
    are_watched = all(run.facts.value("run", "packages") is not None for run in runs)
    if texts:
        _paragraph(
            f"These Python packages were {'loaded' if are_watched else 'installed'}: {', '.join(texts)}."
        )


def _code_of(run: Run) -> tuple[str, ...]:
    edits = run.facts.value("git", "changes_sha256")
    return run.facts.value("git", "commit_hash") or "", f"digest {edits[:12]}" if edits else ""


def _print_seeds(runs: Sequence[Run]) -> None:
    seeds: dict[str, set[Any]] = {}
    for run in runs:
        own = {
            "torch": run.facts.value("run", "torch_seed"),
            **(value_at(run.document, "run", "seeds") or {}),
        }
        if own["torch"] is None:
            own["global"] = run.facts.value("seed")
        for generator, seed in own.items():
            if seed is not None:
                seeds.setdefault(generator, set()).add(str(seed))
    rows = [[name, listing(sorted(values, key=natural_key), _MOST_SEEDS)] for name, values in seeds.items()]
    if rows:
        _table(["Generator", "Seeds"], rows)
    else:
        _paragraph("No seed was recorded.")
    if unseeded := sum(run.facts.value("run", "is_torch_seeded") is False for run in runs):
        _paragraph(f"torch was not seeded in {_runs(unseeded)}.")


def _inputs_of(run: Run) -> Iterable[tuple[str, ...]]:
    for name, fields in (run.document.get("inputs") or {}).items():
        digest = fields.get("sha256") or "not taken"
        if fields.get("revision"):
            digest = f"revision {fields['revision']}"
        elif fields.get("sample_sha256") and not fields.get("sha256"):
            digest = f"{fields['sample_sha256']} (of samples)"
        yield _without_home(name), size_text(fields.get("size")), digest


def _without_home(text: str) -> str:
    return os.path.basename(text.rstrip("/")) if text.startswith(("/", "~", "../")) else text


def _print_compute(attempts: Sequence[Run]) -> None:
    seconds = gpu_seconds = 0.0
    untimed = 0
    for run in attempts:
        duration = outcome_of(run.document)["duration"]
        untimed += duration is None
        gpus = run.facts.value("hardware", "gpu_count") or 0
        seconds += duration or 0
        # The record is of one node, and a rank may see only its own GPU.
        gpu_seconds += (duration or 0) * (gpus and max(gpus, run.facts.value("run", "world_size") or 0))
    if seconds < 60:
        total = f"{seconds:.1f} seconds"
    elif seconds < _SECONDS_PER_HOUR:
        total = f"{seconds / 60:.1f} minutes"
    else:
        total = f"{seconds / _SECONDS_PER_HOUR:,.1f} hours"
    text = f"In all, the runs took {total} of wall-clock time, including any failed or resumed attempts."
    if gpu_seconds:
        text += f" That is {gpu_seconds / _SECONDS_PER_HOUR:,.1f} GPU-hours, counting for each run the GPUs"
        text += " that it could see or, if it had more ranks, one for each rank."
    if untimed:
        text += f" The time of {untimed:,} of the {len(attempts):,} attempts is unknown, and is not included."
    _paragraph(text if untimed < len(attempts) else "The runs' durations were not recorded.")


def _cell(name: str, value: Any) -> str:
    """As `columns.shown`, but no text is cut short, and a path outside the checkout is only its last name."""
    return _without_home(value) if isinstance(value, str) else columns.shown(name, value)


def _print_shared_settings(runs: Sequence[Run]) -> None:
    tables = [run.facts.values_under("run", "arguments") | run.facts.values_under("params") for run in runs]
    texts = []
    for path, value in tables[0].items():
        if value != OUTPUT and all(table.get(path) == value for table in tables):
            texts.append(f"{path[-1].lstrip('-+')} = {_without_home(as_text(value))}")
    if texts:
        _paragraph(f"All runs had {listing(texts, _MOST_SETTINGS)}.")


def _print_runs(opened: Sequence[Opened]) -> None:
    rows = table_of(opened)
    headers = columns.headers_of(rows)
    names = [name for name in columns.by_interest(rows, ()) if columns.is_setting_or_metric(name)]
    lines = []
    for row in rows:
        texts = (_cell(name, row[name]) for name in names)
        lines.append(
            [
                _without_home(row["run"]),
                *(columns.shown(name, row[name]) for name in ("status", "duration")),
                *texts,
            ]
        )
    _table(
        ["Run", "Status", "Duration", *(headers[name].removeprefix("run.").lstrip("-+") for name in names)],
        lines,
    )


def print_appendix(opened: Sequence[tuple[RunFiles, Run]], attempts: Sequence[Run]) -> None:
    """Print what some runs ran on, given the newest attempt of each with its files, and all attempts that ran."""
    runs = [run for _, run in opened]
    print("## Computational details")
    _paragraph(f"This covers {_runs(len(runs))}.")
    print("\n### Hardware")
    _counted(["GPUs", "Driver", "Processor", "Cores", "Memory", "Nodes"], map(_hardware_of, runs))
    print("\n### Software")
    _counted(["System", "Python", "CUDA", "cuDNN", "NCCL"], map(_platform_of, runs))
    _print_packages(runs)
    print("\n### Code")
    _counted(["Commit", "Uncommitted changes"], map(_code_of, runs))
    print("\n### Data")
    _counted(["Input", "Size", "SHA-256"], (row for run in runs for row in dict.fromkeys(_inputs_of(run))))
    if partial := sum(bool(run.facts.unseen) or not run.facts.is_watched for run in runs):
        _paragraph(f"The inputs of {_runs(partial)} were not all recorded.")
    print("\n### Seeds")
    _print_seeds(runs)
    print("\n### Compute")
    _print_compute(attempts)
    print("\n### Runs")
    _print_shared_settings(runs)
    _print_runs(opened)
    _paragraph("Metrics are each run's last values, rounded to four significant digits.")
