"""The values in a run's outputs, by name: what they say, as against how they are spelled."""

import csv
import functools
import io
import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any

from .._regex import regex
from .._system.files import MIB, open_regular

Number = int | float | str
"""As a record holds one. JSON has no `nan` or `inf`, so those are text."""

APPENDED = "appended:"
"""In `run.output_values`, starts the SHA-256 of what a run added to a file that was there."""
TABLES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_TAIL = MIB
_LARGEST_JSON = 32 * MIB
_MOST_NUMBERS = 200
"""A file with more names than this holds data, such as a vocabulary, and no metrics."""
# When, for how long and where: what differs between two equal runs.
_INCIDENTAL = regex(
    r"""(?x) (^|_)( (wall|run|clock|date|total|train|step|epoch|cpu|gpu)?times? | timestamps? | walltime | date
        | duration | elapsed | eta | secs? | seconds | ms | millis | minutes | hours | speed | throughput | latency
        | mfu | tflops | (started|ended|created|updated|finished)_at | dir(path)? | path | cwd | host(name)? | pid
        | uuid | run_(id|name) | job_id | mem(ory)? )($|_(s|ms|ns|mb|gb|sec|secs|seconds|total|used|peak)$)
    | _per_s(ec|econd)?$ | (^|_)(time|timing|perf|mem)_"""
)

# A time or a speed is the program's own only if it is that of some work. A time to event or a wind speed is a result.
_QUALIFIED = regex(
    r"""(?x) ([a-z0-9]+)_(?:times?|duration|speed|latency|date|secs?|seconds|ms|minutes|hours)$
    | (?:^|_)time_(?:(?:to|per|since|this|in|of|for)_)?([a-z0-9]+)"""
)
_WORK = regex(
    r"""(?x) (wall|run|clock|date|total|mean|avg|average|max|min|median|p[0-9]+|elapsed|remaining|current|local|utc|unix
        | start|begin|end|finish|stop|creat|updat|sav|load|read|writ|build|compil|setup|init|warmup|preparation|wait
        | train|eval|evaluat|val|valid|validat|test|fit|score|predict|infer|inference|generat|sampl|decod|encod|search
        | step|iter|iterat|epoch|batch|data|dataload|forward|backward|fwd|bwd|optim|optimizer|checkpoint|log|logg|job
        | cpu|gpu|cuda|io|user|sys|system|process|preprocess|comput|exec|execut|runn|time|runtime|duration|latency|eta
        | at | first | last | taken | spent | used | left | restor | token | stamp
        | s | ms | ns | sec | second | [0-9]+ )(e|ed|er|ing|ion|s)?"""
)


@functools.lru_cache(maxsize=4096)
def is_incidental(name: str) -> bool:
    """Return whether a value of this name is a time, a duration, a speed or a place."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).strip("_").lower()
    if not _INCIDENTAL.search(words):
        return False
    # What stands before a dot or a slash only says where the value lies.
    qualified = _QUALIFIED.search(re.split(r"[./]", name)[-1].lower())
    return not qualified or bool(_WORK.fullmatch(qualified[1] or qualified[2]))


def as_number(value: Any) -> Number | None:
    """Return a number as a record holds it; None for anything else."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    if isinstance(value, int):
        return value if abs(value) < 1 << 63 else None
    return float(value) if math.isfinite(value) else str(float(value))


def _cell(text: str | None) -> Any:
    for convert in (int, float):
        try:
            return convert(text or "")
        except ValueError:
            continue
    return text


def rows_in(text: str, suffix: str) -> Iterator[Any]:
    """Yield the rows of a CSV or JSON-lines file, or the one value of a JSON file. Raise `ValueError` if it is none."""
    if suffix in (".csv", ".tsv"):
        # The header is the first line with several cells. What stands above it is a title or a comment.
        header = re.search(r"(?m)^.*[,;\t].*", text[:_TAIL])
        title_end = header.start() if header else 0
        if title_end:
            yield text[:title_end].split()
        delimiter = max(",;\t", key=(header[0] if header else "").count)
        table = io.StringIO(text[title_end:], newline="")
        try:
            for row in csv.DictReader(table, delimiter=delimiter, restkey=""):
                # Cells beyond the header come as a list.
                yield {
                    name.strip(): _cell(cell) if isinstance(cell, str) else cell
                    for name, cell in row.items()
                    if cell
                }
        except csv.Error as error:
            raise ValueError(str(error)) from error
        return
    # Many a `.json` holds a value on each line.
    decoder = json.JSONDecoder()
    start = re.compile(r"\S").search(text)
    while start:
        value, end = decoder.raw_decode(text, start.start())
        yield value
        start = start.re.search(text, end)


def _note_numbers(value: Any, name: str, into: dict[str, Number]) -> None:
    """Note the numbers within a value. The items of a list share a name, so that the last one stays."""
    if isinstance(value, dict):
        for key, item in value.items():
            _note_numbers(item, f"{name}.{key}" if name else key, into)
    elif isinstance(value, list):
        for item in value:
            # A list of rows, such as a `log_history`, names its own numbers.
            _note_numbers(item, "" if isinstance(item, dict) and "history" in name else name, into)
    elif (number := as_number(value)) is not None:
        into[name] = number


def last_numbers(value: Any) -> dict[str, Number]:
    """Return the last value of each number within JSON, by its dotted name."""
    numbers: dict[str, Number] = {}
    _note_numbers(value, "", numbers)
    return numbers


def _text_to_search(path: str) -> str:
    """Return a file's text; of a long table, its first line and its last lines."""
    with open_regular(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size <= (_LARGEST_JSON if path.endswith(".json") else 2 * _TAIL):
            data = file.read()
        else:
            first = file.readline(_TAIL)
            file.seek(-_TAIL, os.SEEK_END)
            data = first + file.read().partition(b"\n")[2]
    return data.decode(json.detect_encoding(data), errors="replace")


def metrics_in(path: str) -> dict[str, Number]:
    """Return the last value of each number in a JSON, JSON-lines or CSV file. A line that is cut off ends it."""
    stem, suffix = os.path.splitext(os.path.basename(path))
    numbers: dict[str, Number] = {}
    try:
        for row in rows_in(_text_to_search(path), suffix):
            _note_numbers(row, "", numbers)
    except (OSError, ValueError, RecursionError):
        pass
    if len(numbers) > _MOST_NUMBERS:
        return {}
    # A table with no header has numbers for names.
    return {name or stem: number for name, number in numbers.items() if as_number(_cell(name)) is None}
