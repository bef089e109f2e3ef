"""Rebuilding a recorded checkout: its commit, its submodules and its patch."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from .._code import commands, output, worktree
from .._code.changes import Changes, digest_of, read_changes, require_all_read
from .._code.code_rule import CodeRule
from .._code.frozen_commit import FrozenCommit
from .._code.patch import Patch
from .._secrets.redaction import redact, redact_address
from .._sections.git import GitRepositoryConfig
from .._system.errors import NshenvError, Progress
from .._system.files import read_start
from .._system.time_limit import deadline_in
from .._system.untrusted import require_safe_value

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
    """The unpushed commits that a zip of format 1 holds, for the checkout ("") and for each submodule."""
    frozen: dict[str, FrozenCommit] = field(default_factory=dict)
    """Likewise, the commits that a pack or a newer zip holds."""
    is_packed: bool = False
    """Whether those are a pack's, so that nothing is to be fetched."""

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


def _check_out(folder: Path, code: Code, on_progress: Progress) -> str | None:
    """Check out one repository's commit. Return the id of its stand-in, if only that could be made."""
    folder.mkdir(parents=True, exist_ok=True)
    _git(folder, "init", "--quiet", *(["--object-format=sha256"] if len(code.commit or "") == 64 else []))
    commit = _check_out_commit(folder, code, on_progress) if code.commit else None
    if code.remote:
        _git(folder, "remote", "add", "--", "origin", code.remote)
    return None if commit == code.commit else commit


def _switch_to(folder: Path, commit: str, origin: str | None) -> None:
    # Git LFS asks `origin` for its files, and those not yet pushed are only where the commit is.
    options = ("--quiet", "--force", "--detach", "--no-recurse-submodules")
    _git(folder, "checkout", *options, commit, settings=[f"remote.origin.url={origin}"] if origin else ())


def _check_out_commit(folder: Path, code: Code, on_progress: Progress) -> str:
    """Check out a commit from the first source that has it, or else from the zip. Return the id of HEAD."""
    assert code.commit is not None
    frozen = code.frozen.get("")
    sources = [] if code.is_packed and frozen else code.sources
    failures = []

    def fetch_from_any(commit: str, places: list[str]) -> bool:
        for source in places:
            on_progress(f"Fetching {commit[:12]} from {redact(source)}")
            try:
                _fetch(folder, source, commit)
                if commit == code.commit:
                    _switch_to(folder, commit, source if source in sources else code.remote)
                return True
            except NshenvError as error:
                failures.append(f"{redact(source)}: {error}")
        return False

    bundles = [str(code.bundles[""])] if "" in code.bundles else []
    if fetch_from_any(code.commit, [*sources, *bundles]):
        return code.commit
    if frozen and (frozen.base is None or fetch_from_any(frozen.base, sources)):
        commit = frozen.write_into(folder)
        if frozen.text is not None and commit != code.commit:
            raise NshenvError("refusing the pack: its commit is not the record's, so it was altered")
        _switch_to(folder, commit, sources[-1] if sources else None)
        return commit
    raise NshenvError(
        f"cannot fetch commit {code.commit} for {folder.name} "
        f"({'; '.join(dict.fromkeys(failures)) or 'the checkout is gone, and there is no remote'}). "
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


def rebuild(folder: Path, code: Code, on_progress: Progress) -> dict[str, str]:
    """Check out a commit and its submodules into a folder.

    Return the stand-in of each commit that could not be made whole, by its submodule's path or "".
    """
    stand_ins = {"": _check_out(folder, code, on_progress)}
    for path, commit in code.submodules.items():
        if os.path.realpath(folder / path) != os.path.join(os.path.realpath(folder), *path.split("/")):
            raise NshenvError(f"refusing the record: its submodule {path} lies behind a link")
        above = max((other for other in code.submodules if path.startswith(f"{other}/")), key=len, default="")
        parent, inner = folder / above, path[len(above) :].lstrip("/")
        url = _submodule_url(parent, inner)
        copies = (os.path.join(source, path) for source in code.sources)
        sources = [copy for copy in copies if os.path.lexists(os.path.join(copy, ".git"))]
        bundles = {"": code.bundles[path]} if path in code.bundles else {}
        frozen = {"": code.frozen[path]} if path in code.frozen else {}
        own_code = Code(commit, sources + ([url] if url else []), url, {}, bundles, frozen, code.is_packed)
        stand_ins[path] = _check_out(folder / path, own_code, on_progress)
        _git(parent, "update-index", "--add", "--replace", "--cacheinfo", output.GITLINK, commit, inner)
    return {name: commit for name, commit in stand_ins.items() if commit}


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
    _undo_stand_ins(changes, code.submodules)
    if not patch.is_plain and digest_of(changes.states() | patch.left_out) != patch.changes_sha256:
        raise NshenvError(
            "the patch does not give the code that the record describes, so it was altered; "
            "give the original with --patch, or restore the commit alone with --no-patch"
        )
    return list(changes.found)
