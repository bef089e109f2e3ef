"""Searching: from a bad set of differences to a smallest one, and from "the code" to a commit or to files."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from .._compare.change import Change
from .._model.markers import Kind
from .._system.errors import NshenvError
from .._system.text import listing
from .._workspace.checkout import git, join_histories, log, switch_to
from .mixer import Mixer, Tree, differing, with_files_of
from .task import COMMIT, EDITS
from .trials import Verdict

_T = TypeVar("_T")


def without(items: Sequence[_T], left_out: Sequence[_T]) -> list[_T]:
    return [item for item in items if item not in left_out]


def smallest_bad(items: Sequence[_T], judge: Callable[[list[_T]], Verdict], likely: int = 0) -> list[_T]:
    """Return a bad subset from which no item can be taken, given that all the items are bad and none is not.

    Each round halves its way to the last item that is needed, so k causes among n take about k log n trials.
    The first `likely` items are tried alone first. `judge` should remember its answers.
    """
    needed: list[_T] = []
    rest = list(items)
    while rest and not (needed and judge(needed) is Verdict.BAD):
        # With what is needed, the first `enough` of the rest are bad, and the first `too_few` are not.
        too_few, enough = 0, len(rest)
        while enough - too_few > 1:
            count = likely if too_few < likely < enough else (too_few + enough) // 2
            if judge([*rest[:count], *needed]) is Verdict.BAD:
                enough = count
            else:
                too_few = count
        needed.insert(0, rest[enough - 1])
        rest = rest[: enough - 1]
    # An item may have been needed only so that another, which is now gone, could be judged.
    while len(needed) > 1:
        smaller = (without(needed, [item]) for item in needed)
        still_bad = next((subset for subset in smaller if judge(subset) is Verdict.BAD), None)
        if still_bad is None:
            break
        needed = still_bad
    return needed


def to_blame(needed: list[_T], judge: Callable[[list[_T]], Verdict]) -> list[_T]:
    """Return those of a smallest bad set without which it is good. The others only let it install or start.

    If no part of the set can be judged, its items cannot be told apart, and all are returned.
    """
    return [item for item in needed if judge(without(needed, [item])) is Verdict.GOOD] or needed


class CodeCause(NamedTuple):
    """The part of the code's change that is to blame."""

    change: Change
    note: str
    before: Tree
    after: Tree
    """Two states of the code, good and bad, that differ in just this."""


def _names(paths: list[str]) -> str:
    return listing((path.removeprefix("code/") for path in paths), 8)


class CodeSearch:
    """Searches between the code of two runs. `judge` is given some code and a label for it."""

    def __init__(self, mixer: Mixer, judge: Callable[[Tree, str], Verdict]) -> None:
        self._mixer = mixer
        self._judge = judge
        self._good, self._bad = mixer.checkouts
        self._folder = self._good.code
        self._good_as_committed: Tree = {}

    def _tree_of(self, commit: str) -> Tree:
        switch_to(self._folder, commit)
        git(self._folder, "clean", "--quiet", "--force", "-dx")
        return self._mixer.trees.read(self._good.dest)

    def _code_at(self, commit: str) -> Tree:
        """Return a commit with the good run's uncommitted edits, as far as the commit has not made others there."""
        tree = self._tree_of(commit)
        return self._mixer.trees.with_change(tree, self._good_as_committed, self._mixer.good_code)[0]

    def _judge_commit(self, commit: str) -> Verdict:
        try:
            code = self._code_at(commit)
        except NshenvError:
            return Verdict.UNKNOWN  # Such as for want of its Git LFS files.
        return self._judge(code, f"commit {commit[:12]}")

    def _among_files(self, start: Tree, change: Change, opening: str) -> CodeCause:
        """Return the files that turn `start` bad when they are as in the bad run."""
        bad = self._mixer.bad_code

        def judge(paths: list[str]) -> Verdict:
            label = f"the bad run's {_names(paths) or 'other code'}"
            return self._judge(with_files_of(start, bad, paths), label)

        needed = smallest_bad(differing(start, bad), judge)
        note = f"{opening} {_names(to_blame(needed, judge))}."
        return CodeCause(change, note, start, with_files_of(start, bad, needed))

    def _among_commits(self, good: str, bad: str) -> CodeCause:
        """Return the first bad commit, halving the history as `git bisect` does."""
        goods = [good]
        unjudged: list[str] = []
        while True:
            listed = git(self._folder, "rev-list", "--bisect-all", bad, "--not", *goods, "--")
            suspects = [line.split()[0] for line in listed.splitlines()]
            untried = without(suspects, [bad, *unjudged])
            if not untried:
                break
            verdict = self._judge_commit(untried[0])
            if verdict is Verdict.BAD:
                bad = untried[0]
            elif verdict is Verdict.GOOD:
                goods.append(untried[0])
            else:
                unjudged.append(untried[0])
        commits = log(self._folder, bad, "--not", *goods)
        parent = git(self._folder, "rev-parse", f"{commits[0].id}^")
        before = self._code_at(parent)
        after = self._code_at(bad)
        if len(commits) == 1:
            note = f"The first bad commit is {commits[0]}, which changes {_names(differing(before, after))}."
        else:
            suspected = listing(map(str, commits), 10)
            note = f"The first bad commit is one of these, of which only the last can be judged: {suspected}."
        return CodeCause(Change(COMMIT, Kind.CODE, [parent, bad]), note, before, after)

    def find(self, whole: Change) -> CodeCause:
        """Narrow the whole change of code to the first bad commit if a history leads there, and else to files."""
        good = self._good.head
        bad = self._bad.head
        start = self._mixer.good_code
        digests = [side.run.facts.value("git", "changes_sha256") for side in (self._good, self._bad)]
        edits = Change(EDITS, Kind.CODE, digests) if digests[0] != digests[1] else None
        in_edits = "The cause is in the uncommitted edits to" if edits else "The cause is in"
        if not good or not bad or good == bad:
            return self._among_files(start, whole, in_edits)
        fork = join_histories(self._folder, self._bad.code, (good, bad))
        if fork is None:
            return self._among_files(start, whole, "No history at hand joins the commits. The cause is in")
        self._good_as_committed = self._tree_of(good)
        at_bad_commit = self._judge_commit(bad)
        if at_bad_commit is Verdict.GOOD:
            return self._among_files(self._code_at(bad), edits or whole, in_edits)
        if at_bad_commit is Verdict.BAD and (fork == good or self._judge_commit(fork) is Verdict.GOOD):
            return self._among_commits(good, bad)
        return self._among_files(start, whole, "No one commit brings it. The cause is in")
