"""Making a patch from one reading of a working tree, with a fixed number of git commands for each repository."""

import hashlib
import os
import stat
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .._system.time_limit import half_of, keep_alive, remaining
from . import commands, output
from .changes import Changes, FileChange, digest_of, urgency
from .commands import read_blobs
from .output import ABSENT, GITLINK
from .patch import Limits, Patch
from .secret_check import Candidate, held_back

_DIFF_OPTIONS = (
    "--cached",
    "--patch",
    "--binary",
    "--full-index",
    "--no-renames",
    "--ignore-submodules=none",
)
_EMPTY_TREE = b"tree 0\0"

_Span = tuple[int, int]
"""The start and the size of a part of a file."""

_BYTES_TO_TELL_BINARY = 8000


class _ScratchIndex:
    """An index and an object store in the folder `scratch`.

    It serves one repository: the submodule at `prefix` below `root`, or for "" the top one.
    """

    def __init__(self, root: Path, prefix: str, commit: str | None, scratch: Path, deadline: float) -> None:
        self._folder = root / prefix
        self._prefix = prefix
        self._scratch = scratch
        self._deadline = deadline
        facts = commands.run(
            self._folder, "rev-parse", "--show-object-format", "--git-path", "objects", deadline=deadline
        )
        self._algorithm, _, objects = os.fsdecode(facts).removesuffix("\n").partition("\n")
        self._base = commit or hashlib.new(self._algorithm, _EMPTY_TREE, usedforsecurity=False).hexdigest()
        (scratch / "objects" / "info").mkdir(parents=True)
        (scratch / "objects" / "info" / "alternates").write_bytes(os.fsencode(self._folder / objects) + b"\n")
        self._entries: list[bytes] = []
        self.diff_file = scratch / "diff"

    def _git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        env = {
            "GIT_INDEX_FILE": str(self._scratch / "index"),
            "GIT_OBJECT_DIRECTORY": str(self._scratch / "objects"),
        }
        return commands.run(
            self._folder,
            *arguments,
            deadline=self._deadline,
            env=env,
            settings=["core.quotePath=true"],
            stdin=stdin,
        )

    def committed_sizes(self, changes: Mapping[str, FileChange]) -> dict[str, int | None]:
        """Return the size in the commit of each file that it has; None where a partial clone lacks the content."""
        ids = {path: change.head_id for path, change in changes.items() if change.head_id}
        if not ids:
            return {}
        answer = self._git(*output.OBJECT_SIZES, stdin="\n".join([*ids.values(), ""]).encode())
        return dict(zip(ids, output.parse_object_sizes(answer), strict=True))

    def _store_blob(self, content: bytes) -> str:
        """Write `content` to the object store and return its id. `git add` would pass it through filters."""
        header = b"blob %d\0" % len(content)
        blob_id = hashlib.new(self._algorithm, header, usedforsecurity=False)
        blob_id.update(content)
        name = blob_id.hexdigest()
        packer = zlib.compressobj(zlib.Z_NO_COMPRESSION)
        # Git files an object under the first two digits of its id.
        folder = self._scratch / "objects" / name[:2]
        folder.mkdir(exist_ok=True)
        with open(folder / name[2:], "wb") as file:
            file.writelines((packer.compress(header), packer.compress(content), packer.flush()))
        return name

    def stage(self, path: str, change: FileChange, content: bytes) -> None:
        """Add a changed or deleted file to what `diff` covers."""
        keep_alive()
        blob_id = "0" * len(self._base) if change.mode == ABSENT else self._store_blob(content)
        self._entries.append(os.fsencode(f"{change.mode} {blob_id}\t{path.removeprefix(self._prefix)}\0"))

    def diff(self) -> dict[str, _Span]:
        """Write the diff of all that was staged to `diff_file`, and return where each path's part lies."""
        self._git("read-tree", self._base)
        self._git("update-index", "-z", "--index-info", stdin=b"".join(self._entries))
        prefixes = (f"--src-prefix=a/{self._prefix}", f"--dst-prefix=b/{self._prefix}")
        self._git("diff-index", *_DIFF_OPTIONS, *prefixes, f"--output={self.diff_file}", self._base, "--")
        starts: dict[str, int] = {}
        with open(self.diff_file, "rb") as file:
            position = 0
            for line in file:
                if line.startswith(output.DIFF_START):
                    # A file that became a link has two parts in a row.
                    starts.setdefault(output.parse_diff_start(line), position)
                position += len(line)
        ends = [*list(starts.values())[1:], position]
        return {path: (start, end - start) for (path, start), end in zip(starts.items(), ends, strict=False)}


def _is_binary(content: bytes) -> bool:
    return b"\0" in content[:_BYTES_TO_TELL_BINARY]


def _widest_mode(changes: Changes, paths: Iterable[str]) -> int:
    """Return the permissions under which nobody can read the patch who cannot read one of these files."""
    mode = 0o777
    folders: set[Path] = set()
    for path in paths:
        mode &= changes.found[path].permissions | stat.S_IRWXU
        folders.update(Path(path).parents)
    for folder in folders:
        location = changes.rule.root / folder
        folder_mode = os.stat(location).st_mode if os.path.isdir(location) else 0o777
        for entering, everything in ((stat.S_IXGRP, stat.S_IRWXG), (stat.S_IXOTH, stat.S_IRWXO)):
            if not folder_mode & entering:
                mode &= ~everything
    return mode


class _PatchBuilder:
    def __init__(self, changes: Changes, limits: Limits, deadline: float, allowed: Collection[str]) -> None:
        self._changes = changes
        self._limits = limits
        self._deadline = deadline
        self._allowed = allowed
        self._committed_room = 2 * limits.edited_bytes
        self.parts: dict[str, tuple[Path, _Span]] = {}
        """Where the diff of each file lies."""
        self.held_back: set[str] = set()

    def _may_fit(self, path: str, committed_size: int | None) -> bool:
        """Decide by sizes whether a file is worth a diff, which holds its old content as well as its new."""
        if committed_size is None or committed_size > min(self._committed_room, self._limits.edited_bytes):
            return False
        content = self._changes.contents.get(path, b"")
        if len(content) > self._limits.edited_bytes // 2 and _is_binary(content):
            return False
        self._committed_room -= committed_size
        return True

    def diff_repository(self, prefix: str, paths: Sequence[str], scratch: Path) -> None:
        """Diff those of one repository's files that may go into the patch."""
        changes = self._changes
        root = changes.rule.root
        # After these moments no more files are added or checked, so that git has time for those that were.
        last_staging = half_of(self._deadline)
        last_check = half_of(last_staging)
        index = _ScratchIndex(root, prefix, changes.tree.statuses[prefix].commit, scratch, self._deadline)
        committed_sizes = index.committed_sizes({path: changes.found[path] for path in paths})
        chosen: list[str] = []

        def candidates() -> Iterator[Candidate]:
            """Choose the files that there is time and room for, and yield all that their diffs could show."""
            for path in paths:
                if urgency(path, changes.found[path].is_tracked) and not remaining(last_check):
                    break
                if self._may_fit(path, committed_sizes.get(path, 0)):
                    chosen.append(path)
                    yield Candidate(path, changes.contents.get(path, b""), [root / path])
            # A diff also shows lines of the committed file: those that were removed, and their neighbours.
            paths_by_blob: dict[str, list[str]] = {}
            for path in chosen:
                if blob := changes.found[path].head_id:
                    paths_by_blob.setdefault(blob, []).append(path)
            sizes = {blob: committed_sizes[same[0]] or 0 for blob, same in paths_by_blob.items()}
            for blob, content in read_blobs(root / prefix, sizes, self._deadline):
                yield from (Candidate(path, content) for path in paths_by_blob[blob])

        self.held_back |= set(held_back(candidates(), self._deadline)).difference(self._allowed)
        for path in chosen:
            if urgency(path, changes.found[path].is_tracked) and not remaining(last_staging):
                break
            if path not in self.held_back:
                index.stage(path, changes.found[path], changes.contents.get(path, b""))
        self.parts |= {path: (index.diff_file, span) for path, span in index.diff().items()}

    def fitting_parts(self) -> dict[str, bytes]:
        """Return the diff of each file that has room, the most needed and then the smallest first."""
        found = self._changes.found
        room = self._limits.patch
        chosen = {}
        paths = [path for path in self.parts if path in found]
        for path in sorted(
            paths, key=lambda path: (urgency(path, found[path].is_tracked), self.parts[path][1][1])
        ):
            keep_alive()
            file, (start, size) = self.parts[path]
            if size <= room:
                room -= size
                with open(file, "rb") as diff:
                    diff.seek(start)
                    chosen[path] = diff.read(size)
        return chosen


def build(changes: Changes, limits: Limits, deadline: float, allowed: Collection[str] = ()) -> Patch:
    """Return a patch of as many of `changes` as fit within `limits`; the rest are in its `left_out`.

    The paths in `allowed` go in even if they hold a credential.
    """
    # A submodule's commit is in the record, not in the patch.
    files = {path: change for path, change in changes.found.items() if change.mode != GITLINK}
    candidates = [path for path, change in files.items() if path in changes.contents or change.mode == ABSENT]
    candidates.sort(key=lambda path: (urgency(path, files[path].is_tracked), files[path].size))
    builder = _PatchBuilder(changes, limits, deadline, allowed)
    with tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
        for number, prefix in enumerate(changes.tree.statuses):
            paths = [path for path in candidates if files[path].repository == prefix]
            if paths:
                builder.diff_repository(prefix, paths, Path(scratch, str(number)))
        parts = builder.fitting_parts()
    return Patch(
        changes_sha256=str(digest_of(changes.states())),
        left_out={path: files[path].state for path in sorted(files.keys() - parts.keys())},
        body=b"".join(parts[path] for path in builder.parts if path in parts),
        secrets=tuple(sorted(builder.held_back)),
        widest_mode=_widest_mode(changes, parts),
    )
