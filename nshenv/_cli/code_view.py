"""A code diff in each output format."""

import json
import re
import sys

from .._system.text import printable
from .._workspace.code_diff import CodeDiff
from .output import markdown_text, print_styled, say

_STYLES = {("diff ", "index ", "--- ", "+++ "): "bold", ("@@",): "cyan", ("-",): "red", ("+",): "green"}


def _commit_lines(diff: CodeDiff) -> list[str]:
    lines = []
    for side, commits in (("first", diff.only_first), ("second", diff.only_second)):
        if commits:
            lines.append(f"{len(commits)} commit{'s' * (len(commits) > 1)} only in the {side} run:")
            lines += (f"  {printable(str(commit))}" for commit in commits)
    if not diff.patch:
        lines.append(
            "No differences in the files that are shown." if diff.notes else "No differences in the files."
        )
    return lines


def _patch_lines(diff: CodeDiff) -> list[str]:
    """Return the patch's lines, with no code in them that a terminal would obey."""
    lines = diff.patch.decode(errors="replace").split("\n")[:-1]
    return ["\t".join(map(printable, line.split("\t"))) for line in lines]


def _print_as_markdown(diff: CodeDiff) -> None:
    for line in _commit_lines(diff):
        print(f"- {markdown_text(line.strip())}" if line.startswith(" ") else f"\n{line}\n")
    if diff.patch:
        fence = "`" * max([2, *map(len, re.findall(rb"`+", diff.patch))]) + "`"
        print("", f"{fence}diff", *_patch_lines(diff), fence, sep="\n")


def _print_as_text(diff: CodeDiff) -> None:
    lines = _commit_lines(diff)
    for line in [*lines, ""] if lines and diff.patch else lines:
        print(line)
    if not sys.stdout.isatty():
        # Byte for byte, for `git apply`.
        sys.stdout.flush()
        sys.stdout.buffer.write(diff.patch)
        return
    for line in _patch_lines(diff):
        print_styled(
            [(line, next((style for starts, style in _STYLES.items() if line.startswith(starts)), ""))]
        )


def print_code_diff(diff: CodeDiff, format: str) -> None:
    """Print a code diff as `table`, which is plain text, as `markdown` or as `json`."""
    if format == "json":
        commits = {
            name: [commit._asdict() for commit in commits]
            for name, commits in (("only_first", diff.only_first), ("only_second", diff.only_second))
        }
        text = diff.patch.decode(errors="replace")
        print(json.dumps({**commits, "patch": text, "notes": diff.notes, "differs": diff.differs}, indent=1))
        return
    (_print_as_markdown if format == "markdown" else _print_as_text)(diff)
    sys.stdout.flush()
    for note in diff.notes:
        say(note)
