"""Which columns of a table of runs are worth a person's look, and how their headers and cells read."""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from .._model.arguments import number_by_value
from .._regex import regex
from .._system.text import as_text, printable
from .listing import ALWAYS, UNKNOWN, Row

_MAX_CELL = 32
_MAX_ERROR = 100
_DIGEST = regex(r"[0-9a-f]{40,64}")
_LONG_NAME = regex(
    r"(?:params|run\.arguments|run\.variables|run\.outputs|run\.metrics)\.(.+)|python_packages\.(.+)\.version|inputs\.(.+)\.sha256"
)
_COUNTER = regex(
    r"(?i)(^|[._/])(_?steps?|epochs?|iter(ation)?s?|flos|tokens_seen|batch_size|learning_rate|lr.*)$"
)


def rounded(number: float) -> str:
    """Return a measured number in four digits, or in more where 0.99999 would become 1."""
    short = f"{number:.4g}"
    return f"{number:.8g}" if float(short) == 1 else short


def shown(name: str, value: Any) -> str:
    """Return a cell as a person reads it."""
    if value is UNKNOWN or value is None:
        return "-" if value is None else "?"
    if name == "duration":
        return str(timedelta(seconds=round(value)))
    text = printable(as_text(value))
    if isinstance(value, float) and not name.startswith("params."):
        text = rounded(value)
    if name == "start":
        return text[:16].replace("T", " ")
    if _DIGEST.fullmatch(text):
        return text[:7]
    most = _MAX_ERROR if name == "error" else _MAX_CELL
    return text if name == "run" or len(text) <= most else f"{text[: most - 3]}..."


def _short_name(name: str) -> str:
    """Return `lr` for `params.lr` and the like."""
    if match := _LONG_NAME.fullmatch(name):
        return next(filter(None, match.groups()))
    return "edits" if name == "git.changes_sha256" else name


def headers_of(rows: list[Row]) -> dict[str, str]:
    """Return each column's header, which is short if no other would have that one."""
    short_names = {name: _short_name(name) for name in rows[0]}
    counts = Counter(short_names.values())
    return {name: printable(short if counts[short] == 1 else name) for name, short in short_names.items()}


def is_setting_or_metric(name: str) -> bool:
    return name.startswith(("params.", "run.arguments.", "run.variables.", "run.metrics.")) or "seed" in name


def _repeats(name: str, earlier: str, rows: list[Row]) -> bool:
    """Return whether a column only tells again what an earlier one does."""
    cells = [(row[name], row[earlier]) for row in rows if row[name] is not UNKNOWN]
    if name.startswith("run.arguments.") and earlier.startswith("run.arguments."):
        return False  # Two arguments are two causes, even with equal values.
    if name.startswith(("inputs.", "run.sources.")) and any(own is None for own, _ in cells):
        # An argument chooses which file is read.
        by_argument = {as_text(other): own for own, other in cells if other is not UNKNOWN}
        is_told = all(by_argument.get(as_text(other)) == own for own, other in cells if other is not UNKNOWN)
        return is_told and earlier.startswith("run.arguments.")
    texts = [[number_by_value(as_text(value)) for value in pair if value is not UNKNOWN] for pair in cells]
    return len(set(map(repr, texts))) > 1 and all(len(pair) == 2 and pair[0] == pair[1] for pair in texts)


def by_interest(rows: list[Row], asked: Sequence[str]) -> list[str]:
    """Return the columns of a table: what was asked for, the causes, the metrics, and what is the same in all."""
    is_alike = {name: len(rows) > 1 and len({repr(row[name]) for row in rows}) == 1 for name in rows[0]}
    metrics = [name for name in rows[0] if name.startswith("run.metrics.")]
    outputs = [name for name in rows[0] if name.startswith(("run.outputs.", "run.caches.", "run.steps"))]
    first = [name for name in dict.fromkeys(["run", "status", *asked]) if name in rows[0]]
    causes = [name for name in rows[0] if name not in (*first, *ALWAYS, *metrics, *outputs, "error")]
    causes.sort(key=lambda name: not name.startswith("run.arguments."))
    kept: list[str] = []
    for name in (*causes, *(name for name in metrics if name not in first)):
        others = [
            other for other in (*first[2:], *kept) if name not in metrics or other in (*metrics, *asked)
        ]
        if not any(_repeats(name, other, rows) for other in others):
            kept.append(name)
    # Where there are metrics, the outputs' digests add nothing.
    rest = [*kept, *(() if metrics else outputs), *(name for name in ALWAYS[2:] if name not in first)]
    is_minor = {name: is_alike[name] or (name in metrics and bool(_COUNTER.search(name))) for name in rest}
    return first + sorted(
        rest, key=lambda name: (is_minor[name], name != "commit" and name in (*metrics, *ALWAYS))
    )
