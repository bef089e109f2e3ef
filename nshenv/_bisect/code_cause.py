"""From "the code" to the commit, or to the files whose edits are the cause."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from .._compare.causes import COMMIT, EDITS
from .._compare.change import Change
from .._model.markers import Kind
from .._model.paths import dotted
from .._system.errors import NshenvError
from .._system.text import listing
from .._workspace import commits as history
from .._workspace.commits import Commit, git_in
from .search import Verdict, smallest_bad, to_blame
from .trees import Tree, differing, with_files_of
from .workshop import Workshop

JudgeCode = Callable[[Tree, str], Verdict]
"""Judges some code, which it calls by a label, together with the rest of the cause."""


@dataclass(frozen=True)
class CodeCause:
    """The part of the code's change that is to blame."""

    change: Change
    note: str
    without: Tree
    with_it: Tree
    """Two states of the code, good and bad, that differ in just this."""
    undone: Tree | None
    """The bad run's code without it; None if later changes build on it."""


def _names(paths: list[str]) -> str:
    return listing((path.removeprefix("code/") for path in paths), 8)


class CodeSearch:
    """Searches between the code of two runs."""

    def __init__(self, workshop: Workshop, whole: Change, judge: JudgeCode) -> None:
        """`whole` is the change of the code as a diff has it."""
        self._workshop, self._whole, self._judge = workshop, whole, judge
        self._good, self._bad = workshop.checkouts
        self._committed: Tree | None = None

    def _checked_out(self, commit: str) -> Tree:
        git_in(
            self._good.layout.code,
            "checkout",
            "--quiet",
            "--force",
            "--detach",
            "--no-recurse-submodules",
            commit,
        )
        git_in(self._good.layout.code, "clean", "--quiet", "--force", "-dx")
        return self._workshop.store.scan(self._good.dest)

    def _code_at(self, commit: str) -> Tree:
        """Return a commit with the good run's uncommitted edits, as far as the commit has not made others there."""
        assert self._good.code and self._good.code.commit
        self._committed = self._committed or self._checked_out(self._good.code.commit)
        return self._workshop.store.with_change(
            self._checked_out(commit), self._committed, self._workshop.good_code
        )[0]

    def _judge_commit(self, commit: str) -> Verdict:
        try:
            code = self._code_at(commit)
        except NshenvError:
            return Verdict.UNKNOWN  # Such as for want of its Git LFS files.
        return self._judge(code, f"commit {commit[:12]}")

    def _cause(self, change: Change, note: str, without: Tree, with_it: Tree) -> CodeCause:
        undone, conflicts = self._workshop.store.with_change(self._workshop.bad_code, with_it, without)
        return CodeCause(change, note, without, with_it, None if conflicts else undone)

    def _among_files(self, start: Tree, change: Change, what: str) -> CodeCause:
        """Return the files that turn `start` bad when they are as in the bad run."""
        bad = self._workshop.bad_code

        def judge(paths: list[str]) -> Verdict:
            return self._judge(
                with_files_of(start, bad, paths), f"the bad run's {_names(paths) or 'other code'}"
            )

        needed = smallest_bad(differing(start, bad), judge)
        note = f"{what} {_names(to_blame(needed, judge))}."
        return self._cause(change, note, start, with_files_of(start, bad, needed))

    def _among_commits(self, good: str, bad: str) -> CodeCause:
        """Return the first bad commit, halving the history as `git bisect` does."""
        folder, goods, unjudged = self._good.layout.code, [good], list[str]()
        while True:
            listed = git_in(folder, "rev-list", "--bisect-all", bad, "--not", *goods, "--")
            suspects = [line.split()[0] for line in os.fsdecode(listed).splitlines()]
            commit = next((item for item in suspects if item != bad and item not in unjudged), None)
            if commit is None:
                break
            verdict = self._judge_commit(commit)
            if verdict is Verdict.BAD:
                bad = commit
            else:
                (goods if verdict is Verdict.GOOD else unjudged).append(commit)
        commits: list[Commit] = history.log(folder, bad, "--not", *goods)
        before = os.fsdecode(git_in(folder, "rev-parse", f"{commits[0].id}^")).strip()
        without, with_it = self._code_at(before), self._code_at(bad)
        if len(commits) == 1:
            note = (
                f"The first bad commit is {commits[0]}, which changes {_names(differing(without, with_it))}."
            )
        else:
            suspected = listing(map(str, commits), 10)
            note = f"The first bad commit is one of these, of which only the last can be judged: {suspected}."
        return self._cause(Change(dotted(COMMIT), Kind.CODE, [before, bad]), note, without, with_it)

    def _change_of_edits(self) -> Change | None:
        digests = [
            plan.record.git.changes_sha256 if plan.record.git is not None else None
            for plan in (self._good, self._bad)
        ]
        return Change(dotted(EDITS), Kind.CODE, digests) if digests[0] != digests[1] else None

    def find(self) -> CodeCause:
        """Return the first bad commit if a history leads from the good run to the bad one, and else the files."""
        good, bad = (plan.code.commit if plan.code else None for plan in (self._good, self._bad))
        edits, start = self._change_of_edits(), self._workshop.good_code
        in_edits = "The cause is in the uncommitted edits to" if edits else "The cause is in"
        if not good or not bad or good == bad:
            return self._among_files(start, self._whole, in_edits)
        if not history.fetch_other(self._good, self._bad):
            return self._among_files(
                start, self._whole, "No history at hand joins the commits. The cause is in"
            )
        at_bad_commit = self._judge_commit(bad)
        if at_bad_commit is Verdict.GOOD:
            return self._among_files(self._code_at(bad), edits or self._whole, in_edits)
        fork = os.fsdecode(git_in(self._good.layout.code, "merge-base", good, bad)).strip()
        if at_bad_commit is Verdict.BAD and (fork == good or self._judge_commit(fork) is Verdict.GOOD):
            return self._among_commits(good, bad)
        return self._among_files(start, self._whole, "No one commit brings it. The cause is in")
