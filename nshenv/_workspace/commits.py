"""The commits between two restored checkouts."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from .._code import commands
from .._system.time_limit import deadline_in
from .plan import Plan

# Signatures would be printed among the commits that `log` parses.
_SETTINGS = ("log.showSignature=false",)


class Commit(NamedTuple):
    id: str
    subject: str

    def __str__(self) -> str:
        return f"{self.id[:12]} {self.subject}"


def git_in(folder: Path, *arguments: str, statuses: Collection[int] = (0,)) -> bytes:
    """Run git in a scratch folder and return its output, or raise unless it exits with one of `statuses`."""
    finished = commands.start(folder, *arguments, settings=_SETTINGS).finish(
        deadline_in(commands.TIME_OUTSIDE_A_JOB)
    )
    return finished.out if finished.code in statuses else finished.output()


def log(folder: Path, *selection: str) -> list[Commit]:
    """Return the commits that some options of `git log` select, oldest first."""
    text = git_in(folder, "log", "--reverse", "--topo-order", "-z", "--format=%H %s", *selection, "--")
    return [Commit(*item.partition(" ")[::2]) for item in text.decode(errors="replace").split("\0")[:-1]]


def fetch_other(plan: Plan, other: Plan) -> bool:
    """Bring another restore's commit into this one's repository. Return whether their histories meet."""
    assert plan.code and plan.code.commit and other.code and other.code.commit
    options = ("--quiet", "--update-shallow", "--no-recurse-submodules", "--no-tags")
    git_in(plan.layout.code, "fetch", *options, "--", str(other.layout.code), "HEAD:refs/nshenv/other")
    return bool(git_in(plan.layout.code, "merge-base", plan.code.commit, other.code.commit, statuses=(0, 1)))


def commits_between(first: Plan, second: Plan) -> tuple[list[Commit], list[Commit], list[str]]:
    """Return the commits that only the first restore has, those that only the second has, and notes."""
    old, new = (plan.code.commit if plan.code else None for plan in (first, second))
    if not old or not new or old == new:
        return [], [], []
    # A pack holds one commit, and would cut short the history of the repository that fetched it.
    whole, other = (first, second) if second.has_packed_commit else (second, first)
    folder = whole.layout.code
    if fetch_other(whole, other):
        return log(folder, f"{new}..{old}"), log(folder, f"{old}..{new}"), []
    note = "Only each run's own commit is listed: no history at hand joins them, and a pack holds none"
    return log(folder, "--no-walk", old), log(folder, "--no-walk", new), [note]
