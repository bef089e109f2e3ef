"""SLURM's compressed lists of hosts (`n[01-04]`) and of counts (`2(x3),1`)."""

import itertools
import math
import re

from .errors import NshenvError

MAX_HOSTS = 262_144

_ENTRY = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_COUNT = re.compile(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?")
_MAX_NAME = 255


def _refuse_beyond_limit(count: int) -> None:
    if count > MAX_HOSTS:
        raise NshenvError(f"the list names more than {MAX_HOSTS:,} hosts")


def _numbers(bracket: str) -> list[str]:
    numbers: list[str] = []
    for item in bracket.split(","):
        match = _RANGE.fullmatch(item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise NshenvError(f"{item[:40]!r} in a host list is not an ascending range")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        _refuse_beyond_limit(len(numbers) + len(span))
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _expand_entry(entry: str, hosts_so_far: int) -> list[str]:
    parts = re.split(r"\[(.*?)\]", entry, flags=re.DOTALL)
    texts = parts[::2]
    if sum(map(len, texts)) + len(texts) > _MAX_NAME:
        raise NshenvError(f"a name in the host list is longer than {_MAX_NAME} characters")
    brackets: list[list[str]] = []
    for bracket in parts[1::2]:
        brackets.append(_numbers(bracket))
        _refuse_beyond_limit(hosts_so_far + math.prod(map(len, brackets)))
    # SLURM varies the last bracket fastest, then the first, the second, and so on.
    order = [*reversed(brackets[:-1]), *brackets[-1:]]
    template = "%s".join(text.replace("%", "%%") for text in texts)
    return [template % (choice[-2::-1] + choice[-1:]) for choice in itertools.product(*order)]


def expand_hosts(text: str) -> list[str]:
    """The hosts as `scontrol show hostnames` lists them: in order, repeats kept."""
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*\]", "", text)):
        raise NshenvError(f"the host list {text[:80]!r} has an unmatched bracket")
    entries = [match[0] for match in itertools.islice(_ENTRY.finditer(text), MAX_HOSTS + 1)]
    _refuse_beyond_limit(len(entries))
    hosts: list[str] = []
    for entry in entries:
        hosts += _expand_entry(entry, len(hosts))
        _refuse_beyond_limit(len(hosts))
    return hosts


def expand_counts(text: str) -> list[int]:
    """One count per node: `2(x3),1` is `[2, 2, 2, 1]`."""
    counts: list[int] = []
    for item in text.split(","):
        if not (match := _COUNT.fullmatch(item.strip())):
            raise NshenvError(f"{item[:40]!r} is not a task count such as 2 or 2(x3)")
        repeats = int(match[2] or 1)
        _refuse_beyond_limit(len(counts) + repeats)
        counts += [int(match[1])] * repeats
    return counts
