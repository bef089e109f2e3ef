"""A workspace's git work: fetching a recorded commit and its submodules, applying the patch, reading history."""

import contextlib
import os
import subprocess
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from .._code import commands, output, worktree
from .._code.changes import Changes, digest_of, read_changes, require_all_read
from .._code.code_rule import CodeRule
from .._code.frozen_commit import FrozenCommit
from .._code.patch import Patch
from .._observer.variables import unwatched
from .._secrets.redaction import redact, redact_address
from .._sections.git import GitRepositoryConfig
from .._system.errors import NshenvError, Progress
from .._system.files import PathLike, read_start
from .._system.process import Finished
from .._system.time_limit import deadline_in
from .._system.untrusted import require_safe_value

# A record's URL must not name a transport that runs a command, such as `ext::`.
_ALLOWED_PROTOCOLS = "file:git:http:https:ssh"
_FETCH = ("fetch", "--quiet", "--update-shallow", "--no-recurse-submodules")


def try_git(folder: PathLike, *arguments: str, settings: Sequence[str] = (), stdin: bytes = b"") -> Finished:
    """Run git through GitPython, with no hooks. It keeps the terminal, where it may ask for a password."""
    command = commands.command_line(folder, arguments, settings)
    variables = unwatched(commands.variables()) | {"GIT_ALLOW_PROTOCOL": _ALLOWED_PROTOCOLS}
    # GitPython can add to this process's variables, but cannot take one away.
    unwanted = [f"-u{name}" for name in os.environ if name not in variables]
    if unwanted:
        command = ["env", *unwanted, *command]
    try:
        from git import Git, GitCommandNotFound
    except ImportError as error:
        raise NshenvError(f"restoring code needs GitPython and a working git: {error}") from error
    label = f"git {arguments[0]}"
    try:
        # GitPython's own timeout is a thread, which would keep an interrupted nshenv from exiting.
        running = Git().execute(command, istream=subprocess.PIPE, as_process=True, env=variables)
    except GitCommandNotFound as error:
        raise NshenvError(f"cannot run {command[0]}") from error
    child = running.proc
    assert child is not None
    try:
        out, err = child.communicate(stdin, timeout=commands.TIME_OUTSIDE_A_JOB)
    except subprocess.TimeoutExpired:
        raise NshenvError(f"{label} did not end within {commands.TIME_OUTSIDE_A_JOB} seconds") from None
    finally:
        child.kill()
    return Finished(label, child.returncode, out, err)


def git(folder: PathLike, *arguments: str, settings: Sequence[str] = (), stdin: bytes = b"") -> bytes:
    """Run git and return its output. Raise `NshenvError` if it fails."""
    return try_git(folder, *arguments, settings=settings, stdin=stdin).output()


def git_text(folder: PathLike, *arguments: str) -> str:
    """Run git and return its output as stripped text."""
    return os.fsdecode(git(folder, *arguments)).strip()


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
        result = try_git(folder, *_FETCH, *arguments)
        if try_git(folder, "cat-file", "-e", commit).code == 0:
            return
    raise NshenvError(result.complaint(lines=8) if result.code else "it does not have the commit")


def switch_to(folder: Path, commit: str, origin: str | None = None) -> None:
    """Check out a commit. Git LFS asks `origin` for its files."""
    settings = [f"remote.origin.url={origin}"] if origin else []
    options = ("--quiet", "--force", "--detach", "--no-recurse-submodules")
    git(folder, "checkout", *options, commit, settings=settings)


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
        for path, (mode, _) in output.parse_index(git(folder / prefix, *output.INDEX)).items():
            if prefix + path not in touched or mode not in output.FILE_MODES:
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


# History


class Commit(NamedTuple):
    id: str
    subject: str

    def __str__(self) -> str:
        return f"{self.id[:12]} {self.subject}"


def log(folder: Path, *selection: str) -> list[Commit]:
    """Return the commits that some options of `git log` select, oldest first."""
    options = ("--reverse", "--topo-order", "--no-show-signature", "-z", "--format=%H %s")
    text = git(folder, "log", *options, *selection, "--").decode(errors="replace")
    return [Commit(*line.split(" ", 1)) for line in text.split("\0")[:-1]]


def join_histories(folder: Path, other: Path, commits: Collection[str]) -> str | None:
    """Fetch another repository's HEAD. Return the common ancestor of two commits, if they have one."""
    git(folder, *_FETCH, "--no-tags", "--", str(other), "HEAD:refs/nshenv/other")
    found = try_git(folder, "merge-base", *commits)
    return None if found.code == 1 else found.output().decode().strip()
