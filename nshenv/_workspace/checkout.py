"""A workspace's git work: rebuilding a recorded checkout from a repository or a zip, and reading its history."""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .._code import commands, output, worktree
from .._code.archive import is_plain_path
from .._code.code_rule import CodeRule
from .._code.patch import Patch
from .._code.worktree import Changes, Limits, digest_of, read_changes, require_all_read
from .._observer.variables import unwatched
from .._secrets.redaction import redact, redact_address
from .._sections.git import GitRepositoryConfig
from .._system.arguments import require_safe_value
from .._system.errors import NshenvError, Progress
from .._system.files import PathLike, read_start
from .._system.process import Finished
from .._system.time_limit import deadline_in
from .inputs import files_in

_FETCH = ("fetch", "--quiet", "--update-shallow", "--no-recurse-submodules")
_MODES = (*output.FILE_MODES, "120000", output.GITLINK)
# A record's URL must not name a transport that runs a command, such as `ext::`.
_ALLOWED_PROTOCOLS = "file:git:http:https:ssh"
_NOBODY_SIGNS = "anonymous <> 946684800 +0000"


def try_git(folder: PathLike, *arguments: str, settings: Sequence[str] = (), stdin: bytes = b"") -> Finished:
    """Run git through GitPython, which nothing else imports. It keeps the terminal, to ask for a password."""
    command = commands.command_line(folder, arguments, settings)
    variables = unwatched(commands.variables()) | {"GIT_ALLOW_PROTOCOL": _ALLOWED_PROTOCOLS}
    # GitPython can add to this process's variables, but cannot take one away.
    unwanted = [f"-u{name}" for name in os.environ if name not in variables]
    if unwanted:
        command = ["env", *unwanted, *command]
    try:
        from git import Git
    except ImportError as error:
        raise NshenvError(f"restoring code needs GitPython and a working git: {error}") from error
    label = f"git {arguments[0]}"
    # GitPython's own timeout is a thread, which would keep an interrupted nshenv from exiting.
    running = Git().execute(command, istream=subprocess.PIPE, as_process=True, env=variables)
    child = running.proc  # It ends when `running` is collected.
    assert child is not None
    try:
        out, err = child.communicate(stdin, timeout=commands.TIME_OUTSIDE_A_JOB)
    except subprocess.TimeoutExpired:
        raise NshenvError(f"{label} did not end within {commands.TIME_OUTSIDE_A_JOB} seconds") from None
    finally:
        child.kill()
    return Finished(label, child.returncode, out, err)


def git(folder: PathLike, *arguments: str, settings: Sequence[str] = (), stdin: bytes = b"") -> str:
    """Run git and return its output, without the last line break. Raise `NshenvError` if it fails."""
    result = try_git(folder, *arguments, settings=settings, stdin=stdin)
    return os.fsdecode(result.output()).removesuffix("\n")


def switch_to(folder: Path, commit: str, origin: str | None = None) -> None:
    """Check out a commit. Git LFS asks `origin` for its files."""
    settings = [f"remote.origin.url={origin}"] if origin else []
    options = ("--quiet", "--force", "--detach", "--no-recurse-submodules")
    git(folder, "checkout", *options, commit, settings=settings)


def nobodys_commit(folder: Path) -> str:
    """Commit a repository's index with no parent, author or date of its own, and return the commit's id."""
    tree = git(folder, "write-tree")
    text = f"tree {tree}\nauthor {_NOBODY_SIGNS}\ncommitter {_NOBODY_SIGNS}\n\nThe run's code\n"
    return git(folder, "hash-object", "-w", "-t", "commit", "--stdin", stdin=text.encode())


class Commit(NamedTuple):
    id: str
    subject: str

    def __str__(self) -> str:
        return f"{self.id[:12]} {self.subject}"


def log(folder: Path, *selection: str) -> list[Commit]:
    """Return the commits that some options of `git log` select, oldest first."""
    options = ("--reverse", "--topo-order", "--no-show-signature", "-z", "--format=%H %s")
    text = try_git(folder, "log", *options, *selection, "--").output().decode(errors="replace")
    return [Commit(*line.split(" ", 1)) for line in text.split("\0")[:-1]]


def join_histories(folder: Path, other: Path, commits: Collection[str]) -> str | None:
    """Fetch another repository's HEAD. Return the common ancestor of two commits, if they have one."""
    git(folder, *_FETCH, "--no-tags", "--", str(other), "HEAD:refs/nshenv/other")
    found = try_git(folder, "merge-base", *commits)
    return None if found.code == 1 else found.output().decode().strip()


# The commit


@dataclass(frozen=True)
class Checkout:
    """A recorded commit and where to get it. Every value has been checked, since a record is untrusted."""

    commit: str | None
    sources: list[str]
    """Where to fetch from, in order."""
    remote: str | None
    submodules: dict[str, str]
    advice: str = "Push it from a clone that has it"
    patch_ids_are_sha256: bool = False
    """With no commit, only the patch tells the repository's hash, and git applies a binary one under no other."""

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


class SavedCommit:
    """The commit of the checkout ("") or of a submodule in an unpacked zip, which is untrusted.

    `entries` has what `Freezer.freeze` returned for each. Format 1 has only `commit` and `modes`.
    """

    def __init__(self, unpacked: Path, name: str, entries: dict[str, Any], is_whole: bool) -> None:
        facts = entries[name]
        prefix = f"{require_safe_value(name, 'subdirectory', 'a repository of the pack')}/" if name else ""
        inner = tuple(f"{other.removeprefix(prefix)}/" for other in entries if other.startswith(prefix))
        files = files_in(unpacked / "code" / name)
        self._files = {path: file for path, file in files.items() if not path.startswith(inner)}
        self._lfs = unpacked / "lfs"
        self._text = None if facts["commit"] is None else facts["commit"].encode("latin-1")
        """Git's commit object; None if there can only be a stand-in."""
        self._modes = {path: (mode, blob) for path, (mode, blob) in facts["modes"].items()}
        """The mode and the id of each link and submodule."""
        self._removed = list(map(str, facts.get("removed", ())))
        """The paths of `base` that the commit lacks."""
        self.base = facts.get("base") and require_safe_value(facts["base"], "commit", "a saved commit's base")
        self.missing = list(map(str, facts.get("missing", ())))
        self.is_whole = is_whole
        """Whether it is a pack's, so that nothing is to be fetched."""

    def _fill_index(self, folder: Path) -> None:
        listed = output.quoted_lines([str(file) for file in self._files.values()])
        blobs = git(folder, "hash-object", "-w", "--no-filters", "--stdin-paths", stdin=listed)
        entries = {}
        for (path, file), blob in zip(self._files.items(), blobs.split(), strict=True):
            entries[path] = ("100755" if file.stat().st_mode & 0o100 else "100644", blob)
        entries |= self._modes
        if not all(is_plain_path(path) and mode in _MODES for path, (mode, _) in entries.items()):
            raise NshenvError("refusing the pack: its commit has a path or a mode that git does not allow")
        if self.base:
            git(folder, "read-tree", self.base)
            removed = os.fsencode("".join(f"{path}\0" for path in self._removed))
            git(folder, "update-index", "-z", "--force-remove", "--stdin", stdin=removed)
        lines = "".join(f"{mode} {blob}\t{path}\0" for path, (mode, blob) in entries.items())
        git(folder, "update-index", "-z", "--index-info", stdin=os.fsencode(lines))

    def write_into(self, folder: Path, recorded: str) -> str:
        """Make the recorded commit, or its stand-in, in a new repository that has `base`. Return its id."""
        self._fill_index(folder)
        if self._lfs.is_dir():
            shutil.copytree(self._lfs, folder / ".git" / "lfs", dirs_exist_ok=True)
        if self._text is None:
            return nobodys_commit(folder)
        if not self._text.startswith(f"tree {git(folder, 'write-tree')}\n".encode()):
            raise NshenvError("refusing the pack: its files are not those of its commit, so it was altered")
        store = ("hash-object", "-w", "-t", "commit", "--literally", "--stdin")
        if git(folder, *store, stdin=self._text) != recorded:
            raise NshenvError("refusing the pack: its commit is not the record's, so it was altered")
        # Git is not to look for the commit's parents, unless the only one is `base`.
        parents = re.findall(rb"(?m)^parent (\w+)$", self._text.partition(b"\n\n")[0])
        if parents != [str(self.base).encode()]:
            with open(folder / ".git" / "shallow", "a") as shallow:
                shallow.write(f"{recorded}\n")
        return recorded


_Saved = SavedCommit | Path
_Zip = Mapping[str, _Saved]
"""The commits in a zip, each by its submodule's path or "". In format 1 they may be git bundles."""


def saved_commits(unpacked: Path, manifest: dict[str, Any]) -> _Zip:
    saved: dict[str, _Saved] = {}
    # A pack has its commits under one key, and the code that was saved with an attempt under another.
    entries = manifest.get("repositories") or manifest.get("commits", {})
    try:
        for name, bundle in manifest.get("bundles", {}).items():
            saved[name] = unpacked / require_safe_value(bundle, "subdirectory", "a bundle")
        for name in entries:
            saved[name] = SavedCommit(unpacked, name, entries, bool(manifest.get("repositories")))
    except (KeyError, TypeError, AttributeError, ValueError):
        raise NshenvError("refusing the pack: its manifest is damaged") from None
    return saved


def _fetch(folder: Path, source: str, commit: str) -> None:
    wanted = "HEAD" if source.endswith(".bundle") else commit
    # Some servers give out only the commits that a branch or a tag names. A bundle builds on those too.
    everything = ["--tags", "--", source, "+refs/heads/*:refs/remotes/origin/*"]
    for arguments in (["--", source, f"{wanted}:refs/nshenv/restored"], everything):
        result = try_git(folder, *_FETCH, *arguments)
        if try_git(folder, "cat-file", "-e", commit).code == 0:
            return
    raise NshenvError(result.complaint(lines=8) if result.code else "it does not have the commit")


def _make_repository(folder: Path, code: Checkout, saved: _Saved | None, say: Progress) -> list[str]:
    """Check out a commit from the first source that has it, or else from the zip. Return the files that it lacks."""
    folder.mkdir(parents=True, exist_ok=True)
    is_sha256 = len(code.commit) == 64 if code.commit else code.patch_ids_are_sha256
    options = ["--object-format=sha256"] if is_sha256 else []
    git(folder, "init", "--quiet", *options)
    if not code.commit:
        return []
    sources = [] if isinstance(saved, SavedCommit) and saved.is_whole else code.sources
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

    if fetch_from_any(code.commit, [*sources, str(saved)] if isinstance(saved, Path) else sources):
        return []
    if isinstance(saved, SavedCommit) and (not saved.base or fetch_from_any(saved.base, sources)):
        commit = saved.write_into(folder, code.commit)
        git(folder, "read-tree", "--empty")  # The checkout is to start afresh.
        switch_to(folder, commit, sources[-1] if sources else None)
        return saved.missing
    cause = "; ".join(dict.fromkeys(failures)) or "the checkout is gone, and there is no remote"
    raise NshenvError(f"cannot fetch commit {code.commit} for {folder.name} ({cause}). {code.advice}")


def _submodule_url(parent: Path, path: str) -> str | None:
    """Return the URL that git resolves from .gitmodules; None for a submodule that the commit does not know."""
    with contextlib.suppress(NshenvError):
        git(parent, "submodule", "--quiet", "init", "--", path)
        for key, value in output.parse_settings(try_git(parent, *output.SUBMODULE_PATHS).output()).items():
            if value == path:
                return git(parent, "config", "--get", f"{key.removesuffix('.path')}.url")
    return None


def check_out(folder: Path, code: Checkout, say: Progress, saved: _Zip) -> dict[str, list[str]]:
    """Check out a commit and its submodules into a new folder.

    Return the files that each saved commit lacks, by its path or "", where another so stands in for it.
    """
    lacking = {}

    def make(path: str, repository: Checkout) -> None:
        if missing := _make_repository(folder / path, repository, saved.get(path), say):
            lacking[path] = missing
        if repository.remote:
            git(folder / path, "remote", "add", "--", "origin", repository.remote)

    make("", code)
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
        make(path, Checkout(commit, sources, url, {}, code.advice))
        git(parent, "update-index", "--add", "--replace", "--cacheinfo", output.GITLINK, commit, inner)
    return lacking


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
    touched = output.parse_patched_paths(try_git(folder, *output.PATCHED_PATHS, stdin=body).output())
    for prefix in ("", *(f"{path}/" for path in submodules)):
        listed = ""
        for path, entry in output.parse_index(try_git(folder / prefix, *output.INDEX).output()).items():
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


def changes_in(folder: Path, limits: Limits | None = None) -> Changes:
    """Return the uncommitted code in a workspace's checkout. With `limits`, it holds the bytes for a patch."""
    deadline = deadline_in(commands.TIME_OUTSIDE_A_JOB)
    return read_changes(worktree.read_worktree(folder, deadline), CodeRule(folder), deadline, limits)


def apply_patch(folder: Path, code: Checkout, patch: Patch) -> list[str]:
    """Apply a patch, and check that the result is the code that the record names. Return the changed paths."""
    if patch.body:
        _apply_bytes(folder, code.submodules, patch.body)
    # Every untracked file here came from the patch, and is code whatever its name.
    for repository in (".", *code.submodules):
        git(folder / repository, "add", "--intent-to-add", "--force", "--", ".")
    changes = changes_in(folder)
    require_all_read(changes)
    # A submodule that is at a stand-in counts as being at its recorded commit.
    for path, commit in code.submodules.items():
        change = changes.found.get(path)
        if change and change.digest != commit:
            change.digest = commit
            entries = changes.tree.statuses[change.repository].entries
            if entries[path.removeprefix(change.repository)].head_id == commit:
                del changes.found[path]
    if not patch.is_plain and digest_of(changes.states() | patch.left_out) != patch.changes_sha256:
        raise NshenvError(
            "the patch does not give the code that the record describes, so it was altered; "
            "give the original with --patch, or restore the commit alone with --no-patch"
        )
    return list(changes.found)
