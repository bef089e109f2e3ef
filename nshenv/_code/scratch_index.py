"""Having git diff given contents against a commit, without writing to the repository."""

import hashlib
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

from .._system.time_limit import keep_alive
from . import commands, output
from .changes import Change
from .output import ABSENT

_DIFF_OPTIONS = (
    "--cached",
    "--patch",
    "--binary",
    "--full-index",
    "--no-renames",
    "--ignore-submodules=none",
)
_EMPTY_TREE = b"tree 0\0"

Span = tuple[int, int]
"""The start and the size of a part of a file."""


class ScratchIndex:
    """An index and an object store in the folder `scratch`.

    It serves one repository: the submodule at `prefix` below `root`, or for "" the top one.
    """

    def __init__(self, root: Path, prefix: str, commit: str | None, scratch: Path, deadline: float) -> None:
        self._folder, self._prefix, self._scratch, self._deadline = root / prefix, prefix, scratch, deadline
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

    def committed_sizes(self, changes: Mapping[str, Change]) -> dict[str, int | None]:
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
        name, packer = blob_id.hexdigest(), zlib.compressobj(zlib.Z_NO_COMPRESSION)
        # Git files an object under the first two digits of its id.
        folder = self._scratch / "objects" / name[:2]
        folder.mkdir(exist_ok=True)
        with open(folder / name[2:], "wb") as file:
            file.writelines((packer.compress(header), packer.compress(content), packer.flush()))
        return name

    def stage(self, path: str, change: Change, content: bytes) -> None:
        """Add a changed or deleted file to what `diff` covers."""
        keep_alive()
        blob_id = "0" * len(self._base) if change.mode == ABSENT else self._store_blob(content)
        self._entries.append(os.fsencode(f"{change.mode} {blob_id}\t{path.removeprefix(self._prefix)}\0"))

    def diff(self) -> dict[str, Span]:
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
