"""Rebuilding a recorded checkout: its commit, from a repository or a zip, its submodules and its patch."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .._code import commands, output, worktree
from .._code.archive import is_plain_path
from .._code.changes import Changes, digest_of, read_changes, require_all_read
from .._code.code_rule import CodeRule
from .._code.patch import Patch
from .._secrets.redaction import redact, redact_address
from .._sections.git import GitRepositoryConfig
from .._system.errors import NshenvError, Progress
from .._system.files import PathLike, read_start
from .._system.time_limit import deadline_in
from .._system.untrusted import require_safe_value
from .git import FETCH, git, git_text, nobodys_commit, switch_to, try_git

_MODES = (*output.FILE_MODES, "120000", output.GITLINK)


class CommitNotFoundError(NshenvError):
    """No source has a recorded commit."""


@dataclass(frozen=True)
class Checkout:
    """A recorded commit and where to get it. Every value has been checked, since a record is untrusted."""

    commit: str | None
    sources: list[str]
    """Where to fetch from, in order."""
    remote: str | None
    submodules: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, section: GitRepositoryConfig, path: str, repo: PathLike | None = None) -> "Checkout":
        """Return the checkout of the git section at `path`. `repo` replaces its recorded sources."""
        commit = section.commit_hash
        if commit:
            require_safe_value(commit, "commit", f"{path}.commit_hash")
        submodules = dict(sorted((section.submodules or {}).items()))
        for name, its_commit in submodules.items():
            require_safe_value(name, "subdirectory", f"{path}.submodules")
            require_safe_value(its_commit, "commit", f"{path}.submodules")
        if repo:
            source = os.path.abspath(repo) if os.path.exists(repo) else os.fspath(repo)
            return cls(commit, [source], redact_address(source), submodules)
        sources = []
        if section.root:
            root = require_safe_value(section.root, "remote", f"{path}.root")
            if os.path.lexists(os.path.join(root, ".git")):
                sources.append(root)
        if section.remote_url:
            sources.append(require_safe_value(section.remote_url, "remote", f"{path}.remote_url"))
        return cls(commit, sources, section.remote_url, submodules)


@dataclass(frozen=True)
class FrozenCommit:
    """A commit in a zip that has been unpacked. The zip is untrusted."""

    unpacked: Path
    files: dict[str, Path]
    """Where each file lies, by its path in the commit."""
    text: bytes | None
    """Git's commit object; None if there can only be a stand-in."""
    missing: list[str]
    modes: dict[str, tuple[str, str]]
    """The mode and the id of each link and submodule."""
    base: str | None
    removed: list[str]
    """The paths of `base` that the commit lacks."""

    @classmethod
    def all_in(cls, unpacked: Path, entries: dict[str, Any]) -> dict[str, "FrozenCommit"]:
        """Return the commit of each repository, given what `Freezer.freeze` returned for it."""
        commits = {}
        for name, facts in entries.items():
            if name:
                require_safe_value(name, "subdirectory", "a repository of the pack")
            prefix = f"{name}/" if name else ""
            inner = tuple(f"{other}/" for other in entries if other and other.startswith(prefix))
            top = unpacked / "code"
            files = {
                file.relative_to(top / name).as_posix(): file
                for file in (top / name).rglob("*")
                if file.is_file() and not file.relative_to(top).as_posix().startswith(inner)
            }
            # Format 1 has only `commit` and `modes`.
            base = facts.get("base")
            commits[name] = cls(
                unpacked,
                files,
                text=None if facts["commit"] is None else facts["commit"].encode("latin-1"),
                missing=list(map(str, facts.get("missing", ()))),
                modes={path: (mode, blob) for path, (mode, blob) in facts["modes"].items()},
                base=require_safe_value(base, "commit", "a saved commit's base") if base else None,
                removed=list(map(str, facts.get("removed", ()))),
            )
        return commits

    def _fill_index(self, folder: Path) -> None:
        listed = output.quoted_lines([str(file) for file in self.files.values()])
        blobs = git(folder, "hash-object", "-w", "--no-filters", "--stdin-paths", stdin=listed)
        entries = {}
        for (path, file), blob in zip(self.files.items(), blobs.decode().split(), strict=True):
            entries[path] = ("100755" if file.stat().st_mode & 0o100 else "100644", blob)
        entries |= self.modes
        if not all(is_plain_path(path) and mode in _MODES for path, (mode, _) in entries.items()):
            raise NshenvError("refusing the pack: its commit has a path or a mode that git does not allow")
        if self.base:
            git(folder, "read-tree", self.base)
            removed = os.fsencode("".join(f"{path}\0" for path in self.removed))
            git(folder, "update-index", "-z", "--force-remove", "--stdin", stdin=removed)
        lines = "".join(f"{mode} {blob}\t{path}\0" for path, (mode, blob) in entries.items())
        git(folder, "update-index", "-z", "--index-info", stdin=os.fsencode(lines))

    def write_into(self, folder: Path) -> str:
        """Make the commit, or its stand-in, in a new repository that has `base`. Return its id."""
        self._fill_index(folder)
        if (self.unpacked / "lfs").is_dir():
            shutil.copytree(self.unpacked / "lfs", folder / ".git" / "lfs", dirs_exist_ok=True)
        if self.text is None:
            commit = nobodys_commit(folder)
        elif self.text.startswith(b"tree " + git(folder, "write-tree")):
            store = ("hash-object", "-w", "-t", "commit", "--literally", "--stdin")
            commit = git(folder, *store, stdin=self.text).decode().strip()
            self._cut_history_at(commit, folder)
        else:
            raise NshenvError("refusing the pack: its files are not those of its commit, so it was altered")
        git(folder, "read-tree", "--empty")  # The checkout that follows is to start afresh.
        return commit

    def _cut_history_at(self, commit: str, folder: Path) -> None:
        """Tell git not to look for a commit's parents, unless the only one is `base`."""
        parents = re.findall(rb"(?m)^parent (\w+)$", (self.text or b"").partition(b"\n\n")[0])
        if parents != [str(self.base).encode()]:
            with open(folder / ".git" / "shallow", "a") as shallow:
                shallow.write(f"{commit}\n")


@dataclass(frozen=True)
class SavedCommits:
    """The commits in an unpacked zip, each by its submodule's path, or by "" for the checkout itself."""

    frozen: dict[str, FrozenCommit] = field(default_factory=dict)
    bundles: dict[str, Path] = field(default_factory=dict)
    """A zip of format 1 holds git bundles."""
    is_pack: bool = False
    """Whether they are whole, so that nothing is to be fetched."""


def _fetch(folder: Path, source: str, commit: str) -> None:
    if source.endswith(".bundle"):
        tries = [["--", source, "HEAD:refs/nshenv/restored"]]
    else:
        # Some servers give out only the commits that a branch or a tag names. A bundle builds on those too.
        tries = [
            ["--", source, f"{commit}:refs/nshenv/restored"],
            ["--tags", "--", source, "+refs/heads/*:refs/remotes/origin/*"],
        ]
    for arguments in tries:
        result = try_git(folder, *FETCH, *arguments)
        if try_git(folder, "cat-file", "-e", commit).code == 0:
            return
    raise NshenvError(result.complaint(lines=8) if result.code else "it does not have the commit")


def _check_out_commit(folder: Path, code: Checkout, saved: SavedCommits, name: str, say: Progress) -> str:
    """Check out a commit from the first source that has it, or else from the zip. Return the id of HEAD."""
    assert code.commit is not None
    frozen = saved.frozen.get(name)
    sources = [] if saved.is_pack and frozen else code.sources
    failures = []

    def fetch_from_any(commit: str, places: list[str]) -> bool:
        for source in places:
            say(f"Fetching {commit[:12]} from {redact(source) if source in sources else 'the saved commits'}")
            try:
                _fetch(folder, source, commit)
                if commit == code.commit:
                    # LFS files that were not pushed yet are only where the commit is.
                    switch_to(folder, commit, source if source in sources else code.remote)
                return True
            except NshenvError as error:
                failures.append(f"{redact(source)}: {error}")
        return False

    bundles = [str(saved.bundles[name])] if name in saved.bundles else []
    if fetch_from_any(code.commit, [*sources, *bundles]):
        return code.commit
    if frozen and (frozen.base is None or fetch_from_any(frozen.base, sources)):
        commit = frozen.write_into(folder)
        if frozen.text is not None and commit != code.commit:
            raise NshenvError("refusing the pack: its commit is not the record's, so it was altered")
        switch_to(folder, commit, sources[-1] if sources else None)
        return commit
    cause = "; ".join(dict.fromkeys(failures)) or "the checkout is gone, and there is no remote"
    raise CommitNotFoundError(
        f"cannot fetch commit {code.commit} for {folder.name} ({cause}). Push it from a clone that has it"
    )


def _make_repository(
    folder: Path, code: Checkout, saved: SavedCommits, name: str, say: Progress
) -> str | None:
    """Make a repository at a commit, without its submodules. Return the id of HEAD."""
    folder.mkdir(parents=True, exist_ok=True)
    options = ["--object-format=sha256"] if len(code.commit or "") == 64 else []
    git(folder, "init", "--quiet", *options)
    head = _check_out_commit(folder, code, saved, name, say) if code.commit else None
    if code.remote:
        git(folder, "remote", "add", "--", "origin", code.remote)
    return head


def _submodule_url(parent: Path, path: str) -> str | None:
    """Return the URL that git resolves from .gitmodules; None for a submodule that the commit does not know."""
    with contextlib.suppress(NshenvError):
        git(parent, "submodule", "--quiet", "init", "--", path)
        for key, value in output.parse_settings(git(parent, *output.SUBMODULE_PATHS)).items():
            if value == path:
                return git_text(parent, "config", "--get", f"{key.removesuffix('.path')}.url")
    return None


def check_out(folder: Path, code: Checkout, say: Progress, saved: SavedCommits | None = None) -> list[str]:
    """Check out a commit and its submodules into a new folder.

    Return the repositories, by path or "", whose saved commit lacked files, so that another stands in for it.
    """
    saved = saved or SavedCommits()
    stand_ins = []
    if _make_repository(folder, code, saved, "", say) != code.commit:
        stand_ins.append("")
    for path, commit in code.submodules.items():
        if os.path.realpath(folder / path) != os.path.join(os.path.realpath(folder), *path.split("/")):
            raise NshenvError(f"refusing the record: its submodule {path} lies behind a link")
        enclosing = [other for other in code.submodules if path.startswith(f"{other}/")]
        parent = folder / max(enclosing, key=len, default="")
        inner = (folder / path).relative_to(parent).as_posix()
        url = _submodule_url(parent, inner)
        copies = (os.path.join(source, path) for source in code.sources)
        sources = [copy for copy in copies if os.path.lexists(os.path.join(copy, ".git"))]
        if url:
            sources.append(url)
        if _make_repository(folder / path, Checkout(commit, sources, url), saved, path, say) != commit:
            stand_ins.append(path)
        git(parent, "update-index", "--add", "--replace", "--cacheinfo", output.GITLINK, commit, inner)
    return stand_ins


# The patch


@contextlib.contextmanager
def _without_conversions(repository: Path) -> Iterator[None]:
    """Turn off line-end conversion and filters, in a repository that was made here."""
    attributes = repository / ".git" / "info" / "attributes"
    attributes.parent.mkdir(exist_ok=True)
    before = read_start(attributes) or b""
    attributes.write_bytes(before + b"\n* -text -filter -ident !working-tree-encoding\n")
    try:
        yield
    finally:
        attributes.write_bytes(before)


def _apply_bytes(folder: Path, submodules: Iterable[str], body: bytes) -> None:
    """Apply a patch with no conversions, since it leads from the commit's blobs to the bytes that were on disk."""
    touched = output.parse_patched_paths(git(folder, *output.PATCHED_PATHS, stdin=body))
    for prefix in ("", *(f"{path}/" for path in submodules)):
        listed = ""
        for path, entry in output.parse_index(git(folder / prefix, *output.INDEX)).items():
            if prefix + path not in touched or entry.mode not in output.FILE_MODES:
                continue
            listed += f"{path}\0"
            file = folder / prefix / path
            # Where case is ignored, a commit's link can stand in place of one of its folders.
            if file.resolve().is_relative_to(folder.resolve()):
                file.unlink()
        with _without_conversions(folder / prefix):
            git(folder / prefix, "checkout-index", "-z", "--stdin", stdin=os.fsencode(listed))
    with _without_conversions(folder):
        git(folder, "apply", "--binary", "--whitespace=nowarn", "-", stdin=body)


def _undo_stand_ins(changes: Changes, submodules: dict[str, str]) -> None:
    """Have each submodule that is at a stand-in count as being at its recorded commit."""
    for path, commit in submodules.items():
        change = changes.found.get(path)
        if change is None or change.digest == commit:
            continue
        entry = changes.tree.statuses[change.repository].entries[path.removeprefix(change.repository)]
        if entry.head_id == commit:
            del changes.found[path]
        else:
            changes.found[path] = replace(change, digest=commit)


def apply_patch(folder: Path, code: Checkout, patch: Patch) -> list[str]:
    """Apply a patch, and check that the result is the code that the record names. Return the changed paths."""
    if patch.body:
        _apply_bytes(folder, code.submodules, patch.body)
    # Every untracked file here came from the patch, and is code whatever its name.
    for repository in (".", *code.submodules):
        git(folder / repository, "add", "--intent-to-add", "--force", "--", ".")
    deadline = deadline_in(commands.TIME_OUTSIDE_A_JOB)
    changes = read_changes(worktree.read_worktree(folder, deadline), CodeRule(folder), deadline)
    require_all_read(changes)
    _undo_stand_ins(changes, code.submodules)
    if not patch.is_plain and digest_of(changes.states() | patch.left_out) != patch.changes_sha256:
        raise NshenvError(
            "the patch does not give the code that the record describes, so it was altered; "
            "give the original with --patch, or restore the commit alone with --no-patch"
        )
    return list(changes.found)
