"""Rebuilding a recorded checkout: its commit, its submodules and its patch."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .._git import commands, output, worktree
from .._git.change_reader import read_changes
from .._git.changes import digest_of, require_all_read
from .._git.code_rule import CodeRule
from .._git.patch import Patch
from .._sections.git import GitRepositoryConfig
from .._system.errors import NshenvError
from .._system.files import read_start
from .._system.redaction import redact, redact_address
from .._system.time_limit import deadline_in
from .progress import Progress
from .untrusted import require_safe_value

REPO_ADVICE = ", or name that clone with --repo"
"""Ends the error for a commit that cannot be fetched. It holds for the run's own checkout only."""

_ENV = {"GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh"}


@dataclass(frozen=True)
class Code:
    """A recorded checkout, with every value checked."""

    commit: str | None
    sources: list[str]
    """Where to fetch from, in order."""
    remote: str | None
    submodules: dict[str, str] = field(default_factory=dict)
    bundles: dict[str, Path] = field(default_factory=dict)
    """The unpushed commits that were saved with the run, for the checkout ("") and for each submodule."""

    @classmethod
    def of(cls, section: GitRepositoryConfig, path: str, override: str | None = None) -> "Code":
        commit = section.commit_hash and require_safe_value(
            section.commit_hash, "commit", f"{path}.commit_hash"
        )
        submodules = {
            require_safe_value(name, "subdirectory", f"{path}.submodules"): require_safe_value(
                at, "commit", f"{path}.submodules"
            )
            for name, at in sorted((section.submodules or {}).items())
        }
        if override:
            source = os.path.abspath(override) if os.path.exists(override) else override
            return cls(commit, [source], redact_address(source), submodules)
        remote = section.remote_url and require_safe_value(section.remote_url, "remote", f"{path}.remote_url")
        root = section.root and require_safe_value(section.root, "remote", f"{path}.root")
        sources = [root] if root and os.path.lexists(os.path.join(root, ".git")) else []
        return cls(commit, sources + ([remote] if remote else []), remote, submodules)


def _git(folder: Path, *arguments: str, settings: Sequence[str] = (), stdin: bytes = b"") -> bytes:
    deadline = deadline_in(commands.TIME_OUTSIDE_A_JOB)
    return commands.run(folder, *arguments, deadline=deadline, env=_ENV, settings=settings, stdin=stdin)


def _fetch(folder: Path, source: str, commit: str) -> None:
    deadline = deadline_in(commands.TIME_OUTSIDE_A_JOB)
    # Some servers give out only the commits that a branch or a tag names. Those are also what a bundle builds on.
    tries = [[f"{commit}:refs/nshenv/restored"], ["--tags", "+refs/heads/*:refs/remotes/origin/*"]]
    for wanted in [["HEAD:refs/nshenv/restored"]] if source.endswith(".bundle") else tries:
        options = ("--quiet", "--update-shallow", "--no-recurse-submodules", *wanted[:-1], "--")
        child = commands.start(folder, "fetch", *options, source, wanted[-1], env=_ENV, may_prompt=True)
        result = child.finish(deadline)
        if not commands.start(folder, "cat-file", "-e", commit).finish(deadline).code:
            return
    raise NshenvError(result.complaint(lines=8) if result.code else "it does not have the commit")


def _check_out(folder: Path, code: Code, on_progress: Progress) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _git(folder, "init", "--quiet", *(["--object-format=sha256"] if len(code.commit or "") == 64 else []))
    bundles = [str(code.bundles[""])] if "" in code.bundles else []
    if code.commit:
        _check_out_from_any(folder, code.commit, [*code.sources, *bundles], on_progress)
    if code.remote:
        _git(folder, "remote", "add", "--", "origin", code.remote)


def _check_out_from_any(folder: Path, commit: str, sources: list[str], on_progress: Progress) -> None:
    failures = []
    for source in sources:
        on_progress(f"Fetching {commit[:12]} from {redact(source)}")
        try:
            _fetch(folder, source, commit)
            # Git LFS asks `origin` for its files, and those not yet pushed are only where the commit is.
            options = ("--quiet", "--force", "--detach", "--no-recurse-submodules")
            origin = sources[-2] if source.endswith(".bundle") and sources[1:] else source
            _git(folder, "checkout", *options, commit, settings=[f"remote.origin.url={origin}"])
            return
        except NshenvError as error:
            failures.append(f"{redact(source)}: {error}")
    raise NshenvError(
        f"cannot fetch commit {commit} for {folder.name} "
        f"({'; '.join(failures) or 'the checkout is gone, and there is no remote'}). "
        f"Push it from a clone that has it{REPO_ADVICE}"
    )


def _submodule_url(parent: Path, path: str) -> str | None:
    """As git resolves it from .gitmodules; None for a submodule that the commit does not know."""
    try:
        _git(parent, "submodule", "--quiet", "init", "--", path)
        names = output.parse_settings(_git(parent, *output.SUBMODULE_PATHS))
        key = next(key for key, value in names.items() if value == path).removesuffix(".path")
        return os.fsdecode(_git(parent, "config", "--get", f"{key}.url")).strip()
    except (NshenvError, StopIteration):
        return None


def rebuild(folder: Path, code: Code, on_progress: Progress) -> None:
    """Check out a commit and its submodules into a folder."""
    _check_out(folder, code, on_progress)
    for path, commit in code.submodules.items():
        if os.path.realpath(folder / path) != os.path.join(os.path.realpath(folder), *path.split("/")):
            raise NshenvError(f"refusing the record: its submodule {path} lies behind a link")
        above = max((other for other in code.submodules if path.startswith(f"{other}/")), key=len, default="")
        parent, inner = folder / above, path[len(above) :].lstrip("/")
        url = _submodule_url(parent, inner)
        copies = (os.path.join(source, path) for source in code.sources)
        sources = [copy for copy in copies if os.path.lexists(os.path.join(copy, ".git"))]
        bundles = {"": code.bundles[path]} if path in code.bundles else {}
        _check_out(
            folder / path, Code(commit, sources + ([url] if url else []), url, bundles=bundles), on_progress
        )
        _git(parent, "update-index", "--add", "--replace", "--cacheinfo", output.GITLINK, commit, inner)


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
    touched = output.parse_patched_paths(_git(folder, *output.PATCHED_PATHS, stdin=body))
    for prefix in ("", *(f"{path}/" for path in submodules)):
        index = output.parse_index(_git(folder / prefix, *output.INDEX))
        paths = [
            path
            for path, (mode, _) in index.items()
            if prefix + path in touched and mode in output.FILE_MODES
        ]
        for path in paths:
            # Where case is ignored, a commit's link can stand in place of one of its folders.
            if (file := folder / prefix / path).resolve().is_relative_to(folder.resolve()):
                file.unlink()
        listed = os.fsencode("".join(f"{path}\0" for path in paths))
        with _without_conversions(folder / prefix):
            _git(folder / prefix, "checkout-index", "-z", "--stdin", stdin=listed)
    with _without_conversions(folder):
        _git(folder, "apply", "--binary", "--whitespace=nowarn", "-", stdin=body)


def apply(folder: Path, code: Code, patch: Patch) -> list[str]:
    """Apply a patch, and see that the result is the code that the record names. Returns the changed paths."""
    if patch.body:
        _apply_bytes(folder, code.submodules, patch.body)
    # Every untracked file here came from the patch, and is code whatever its name.
    for repository in (".", *code.submodules):
        _git(folder / repository, "add", "--intent-to-add", "--force", "--", ".")
    deadline = deadline_in(commands.TIME_OUTSIDE_A_JOB)
    changes = read_changes(worktree.read_worktree(folder, deadline), CodeRule(folder), deadline)
    require_all_read(changes)
    if not patch.is_plain and digest_of(changes.states() | patch.left_out) != patch.changes_sha256:
        raise NshenvError(
            "the patch does not give the code that the record describes, so it was altered; "
            "give the original with --patch, or restore the commit alone with --no-patch"
        )
    return list(changes.found)
