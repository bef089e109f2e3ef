"""`why`: the tree of runs and files that led to a file, with all that has changed since."""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .._code.archive import SITE_PREFIX
from .._model.document import value_at
from .._probes.inputs import Budget, Digest, digest_input
from .._storage.numbering import DEFAULT_FILENAME
from .._storage.run import Run
from .._storage.writers import Evidence, Origin, Writer, Writers, shown
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.text import listing, printable

_MOST_STEPS_DEEP = 200
_MOST_PLAIN_INPUTS = 8
_MAX_COMMAND = 80
_NOTES = {
    Evidence.CONTENT: None,
    Evidence.SAMPLES: "known by its size and samples",
    Evidence.PLACE: "known by its place and time alone",
    Evidence.EDITED: "edited since the run below wrote it",
}
_CHANGED = "changed"
_GONE = "gone"


@dataclass(eq=False)
class Step:
    """One run, with what it read."""

    run: Run
    sources: list["File"] = field(default_factory=list)
    inputs: list["File"] = field(default_factory=list)

    @functools.cached_property
    def is_stale(self) -> bool:
        return any(file.is_stale for file in (*self.sources, *self.inputs))

    def __str__(self) -> str:
        run = self.run.document.get("run") or {}
        program, *arguments = run.get("command") or self.run.document.get("argv") or [""]
        command = " ".join([os.path.basename(program), *arguments])
        command = command if len(command) <= _MAX_COMMAND else f"{command[:_MAX_COMMAND]}..."
        commit = value_at(self.run.document, "git", "commit_hash")
        started = run.get("started_at") or self.run.document.get("captured_at") or ""
        facts = [started[:16].replace("T", " "), commit and f"commit {commit[:7]}"]
        if run and run.get("exit_code") != 0:
            facts.append("did not end" if run.get("exit_code") is None else f"exit {run['exit_code']}")
        return f"{self.run.name}: {command} ({', '.join(filter(None, facts))})"


@dataclass(eq=False)
class File:
    """A file or folder, as a run read it or as the user named it."""

    path: str
    change: str | None = None
    """What has become of it since: `changed`, `gone` or `edited`."""
    notes: list[str] = field(default_factory=list)
    written_by: list[Step] = field(default_factory=list)

    @property
    def is_stale(self) -> bool:
        return bool(self.change) or any(step.is_stale for step in self.written_by)

    def __str__(self) -> str:
        state = f"  [stale: {self.change}]" if self.change else "  [stale]" * self.is_stale
        return self.path + state + (f"  ({'; '.join(self.notes)})" if self.notes else "")


def _branches(node: File | Step, seen: set[Step]) -> Iterator[str]:
    """Yield the lines below a node. A step that has been shown is only named."""
    children: list[File | Step | str]
    if isinstance(node, File):
        children = [f"{step.run.name}, as above" if step in seen else step for step in node.written_by]
        seen.update(node.written_by)
    else:
        plain = [file for file in node.inputs if not file.is_stale and not file.written_by]
        folded = plain[_MOST_PLAIN_INPUTS:]
        children = [file for file in node.sources if file.is_stale]
        current = [file.path for file in node.sources if not file.is_stale]
        children += [listing(current, 3)] if current else []
        children += [file for file in node.inputs if file not in folded]
        children += [f"{len(folded)} more inputs"] if folded else []
    for child in children:
        is_last = child is children[-1]
        yield ("└─ " if is_last else "├─ ") + printable(str(child))
        for line in () if isinstance(child, str) else _branches(child, seen):
            yield ("   " if is_last else "│  ") + line


@dataclass(frozen=True, repr=False)
class Lineage:
    """Where some files came from. It prints as a tree."""

    files: list[File]

    @property
    def is_current(self) -> bool:
        """Whether every source and input that led to them is still as it was read."""
        return not any(file.is_stale for file in self.files)

    @property
    def steps(self) -> list[Step]:
        """Each run once, and after those that wrote what it read."""
        ordered: dict[Step, None] = {}

        def add(file: File) -> None:
            for step in file.written_by:
                if step not in ordered:
                    for read in step.inputs:
                        add(read)
                    ordered[step] = None

        for file in self.files:
            add(file)
        return list(ordered)

    def __repr__(self) -> str:
        seen: set[Step] = set()
        return "\n".join(
            line for file in self.files for line in (printable(str(file)), *_branches(file, seen))
        )

    def to_dict(self) -> dict[str, Any]:
        """Return what `--format json` prints."""

        def of_file(file: File) -> dict[str, Any]:
            written_by = [step.run.name for step in file.written_by]
            fields = {"path": file.path, "stale": file.is_stale, "change": file.change}
            return fields | {"notes": file.notes, "written_by": written_by}

        def of_step(step: Step) -> dict[str, Any]:
            return {
                "run": step.run.name,
                "record": str(step.run.file),
                "command": value_at(step.run.document, "run", "command"),
                "commit": value_at(step.run.document, "git", "commit_hash"),
                "stale": step.is_stale,
                "sources": list(map(of_file, step.sources)),
                "inputs": list(map(of_file, step.inputs)),
            }

        files = list(map(of_file, self.files))
        return {"current": self.is_current, "files": files, "steps": list(map(of_step, self.steps))}


class Tracer:
    """Builds the tree, and each step and digest in it once."""

    def __init__(self, writers: Writers) -> None:
        self._writers = writers
        self._steps: dict[Writer, Step] = {}
        self._below: list[Writer] = []
        """The runs that lie between the file that was asked about and the step that is being built."""
        self._digest = functools.cache(self._present_digest)

    @staticmethod
    def _present_digest(path: str, is_exact: bool) -> Digest:
        try:
            return digest_input(path, Budget.unhurried(is_exact=is_exact))
        except (OSError, NshenvError):
            return Digest("missing")

    def _change_in(self, path: str, fields: dict[str, Any]) -> str | None:
        """Return what has become of a file or folder that had these digests; None if nothing, or it had none."""
        name = "sha256" if fields.get("sha256") else "sample_sha256"
        if not fields.get(name):
            return None
        now = self._digest(path, name == "sha256")
        if now.type == "missing":
            return _GONE
        return None if getattr(now, name) == fields[name] else _CHANGED

    def _is_own_doing(self, path: str, change: str) -> bool:
        """Return whether the steps that follow from a file have replaced it, as a resumed run does its checkpoint."""
        if change == _CHANGED:
            return self._writers.overwriter_of(path) in self._below
        # A trainer keeps only its last checkpoints, whose names differ in their numbers.
        pattern = re.sub(r"[0-9]+", "0", path)
        written = (writer.path_of(name) for writer in self._below for name in writer.digests)
        return any(re.sub(r"[0-9]+", "0", other) == pattern for other in written)

    def _with_origins(self, file: File, path: str, origins: list[Origin]) -> File:
        for origin in origins:
            if origin.writer in self._below or len(self._below) >= _MOST_STEPS_DEEP:
                continue
            step = self.step_of(origin.writer)
            others = [other for other in origin.others if other not in self._below]
            # The same step may have been run again, and come to the same bytes.
            again = (
                [other for other in others if path in map(other.path_of, other.digests)]
                if step.is_stale
                else []
            )
            current = next((self.step_of(other) for other in again if not self.step_of(other).is_stale), None)
            if current:
                file.notes.append(f"first written by {step.run.name}, with the same bytes")
            elif others:
                names = (shown(other.file.removesuffix(f"/{DEFAULT_FILENAME}")) for other in others)
                file.notes.append(f"the same bytes were written by {listing(names, 3)}")
            file.written_by.append(current or step)
            written_as = origin.writer.path_of(origin.names[0])
            if not os.path.isdir(path) and written_as != path and origin.evidence is not Evidence.PLACE:
                file.notes.append(f"written as {shown(written_as)}")
            if (note := _NOTES[origin.evidence]) and note not in file.notes:
                file.notes.append(note)
        return file

    def _input(self, reader: Writer, name: str, fields: dict[str, Any]) -> File:
        if "://" in name:
            return File(f"{name}@{(fields.get('revision') or '')[:12]}")
        path = reader.path_of(name)
        file = File(shown(path), self._change_in(path, fields))
        if file.change and self._is_own_doing(path, file.change):
            file.change = None
            file.notes.append("since replaced by a run that followed from it")
        elif file.change and (later := self._writers.overwriter_of(path)):
            file.notes.append(f"overwritten by {self._writers.run_of(later).name}")
        return self._with_origins(file, path, self._writers.of_input(reader, name, fields))

    def step_of(self, writer: Writer) -> Step:
        if writer in self._steps:
            return self._steps[writer]
        step = Step(self._writers.run_of(writer))
        document = step.run.document
        self._below.append(writer)
        for name, digest in (value_at(document, "run", "sources") or {}).items():
            if not name.startswith(("<", "(", SITE_PREFIX)) and not digest.startswith("inexact"):
                path = writer.path_of(name)
                step.sources.append(File(shown(path), self._change_in(path, {"sha256": digest})))
        step.inputs = [
            self._input(writer, name, fields) for name, fields in (document.get("inputs") or {}).items()
        ]
        self._below.pop()
        self._steps[writer] = step
        return step

    def _by_its_record(self, given: PathLike) -> File | None:
        """Return a checkpoint that holds a record, or a file in a checkpoint's folder that does."""
        folder = os.path.dirname(os.path.abspath(given))
        is_in_checkpoint = "checkpoint" in os.path.basename(folder)
        for place in [given, *[os.path.join(folder, DEFAULT_FILENAME)] * is_in_checkpoint]:
            try:
                run = Run.open(place)
            except NshenvError:
                continue
            if run.document.get("captured_at"):
                writer = self._writers.writer_of(run)
                step = self.step_of(writer) if writer else Step(run)
                return File(str(given), notes=["known by the record that came with it"], written_by=[step])
        return None

    def file(self, given: PathLike) -> File:
        """Return a file that the user has named, or raise if no run is known to have written it."""
        if not os.path.isfile(given) and not os.path.isdir(given):
            raise NshenvError(f"{printable(str(given))}: there is no such file or folder")
        origins = self._writers.of_path(given)
        is_edited = any(origin.evidence is Evidence.EDITED for origin in origins)
        if origins:
            return self._with_origins(
                File(str(given), "edited" if is_edited else None), os.path.abspath(given), origins
            )
        if file := self._by_its_record(given):
            return file
        raise NshenvError(
            f"no run is known to have written {printable(str(given))}. "
            "Record runs with `nshenv run`; if the records lie elsewhere, name their folder with --in"
        )


def why(*files: PathLike, within: PathLike | Iterable[PathLike] = ()) -> Lineage:
    """Return the runs that wrote some files, the runs that wrote those runs' inputs, and so on.

    The result prints as a tree, and has `is_current` and `to_dict()`. Raises `NshenvError` if no run is known.

    Args:
        within: More folders in which to look for records, such as those copied from another machine.

    Example:
        print(nshenv.why("results/metrics.json"))
    """
    if not files:
        raise NshenvError("why needs at least one file")
    tracer = Tracer(Writers([within] if isinstance(within, str | os.PathLike) else list(within)))
    return Lineage(list(map(tracer.file, files)))
