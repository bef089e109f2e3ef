"""One attempt of a run: capturing, judging, writing and watching it."""

import contextlib
import itertools
import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._code.patch import Patch
from .._code.patch_builder import patch_or_warning
from .._code.saved_code import SavedCode, has_no_repository, saved_or_warning, sources_as_saved
from .._code.worktree import KeptCode, keeping_code
from .._compare.check import MismatchError
from .._model.capture import Results
from .._model.document import Document, merged, value_at
from .._model.markers import Scope
from .._observer.variables import GUARD_VARIABLE
from .._probes.snapshot import live_code_warnings
from .._sections.capture import capture_document
from .._sections.table import FIELDS
from .._storage.attempts import NewRun, accepted_in
from .._storage.facts import Facts
from .._storage.pointers import leave_pointer
from .._storage.run import Run
from .._system import environ
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.text import listing, printable
from .._system.time_limit import (
    LEAST_TIME,
    deadline_in,
    half_of,
    in_background,
    most_of,
    or_warning,
    remaining,
)
from .._watch.launch import Watch, WatchedCommand
from .._watch.logs import LogFolder, Ranks
from .._watch.processes import Process
from .._watch.report import Report
from .drift import EVERY_KIND, INSTALLED, SAME_ON_EVERY_RANK, Drift, DriftError
from .options import Options
from .own_files import started_at

TOO_LATE = "This was known only after the job had begun, so it was not stopped."

# What the program may leave to the watch to gather.
_DECLARED = [path[0] for path, field in FIELDS.gathered.items() if field.markers.get(Scope) is Scope.PROGRAM]

_log = logging.getLogger("nshenv")


def _step_of(document: Document) -> list[object]:
    job = [value_at(document, "slurm", name) for name in ("step_id", "raw_job_id", "restart_count")]
    return [*job, value_at(document, "launcher", "restart_count")]


def _is_same_attempt(saved: Document, own: Document) -> bool:
    """Return whether rank 0 saved a record within this SLURM step, or since this rank began."""
    import psutil

    if value_at(own, "slurm", "step_id") is not None and _step_of(own) == _step_of(saved):
        return True
    began = time.time()
    rank = environ.text("RANK")
    with contextlib.suppress(psutil.Error, OSError):
        began = psutil.Process().create_time()
        # With a wrapper script, the rank began before Python did.
        for parent in psutil.Process().parents():
            if not rank or parent.environ().get("RANK") != rank:
                break
            began = parent.create_time()
    return started_at(saved) >= began


def _with_joined(document: Document, inner: Document) -> Document:
    """Return a watch's record with what a `record_run` or a callback within the run knows better."""
    from_within = {*FIELDS.top_names(Scope.PROGRAM), "problems", "not_recorded"}
    from_within -= {name for name in _DECLARED if inner.get(name) is None}
    result = merged(inner, document, [name for name in FIELDS.top if name not in from_within])
    if result["inputs"] is not None:
        result["inputs"] = (document.get("inputs") or {}) | result["inputs"]
    return result


class Attempt:
    """The stages of recording an attempt. Nothing but a refusal and the job's own signals comes out of them.

    A subclass takes them in its own order: one for a program that records itself, and one for `nshenv run`.
    """

    may_be_uploaded = False
    """True for a `Trainer`'s output folder, which `push_to_hub` makes public."""

    def __init__(self, options: Options, run_dir: PathLike, ranks: Ranks) -> None:
        self.options = options
        self.ranks = ranks
        self.writes = ranks.own == 0
        self.deadline = deadline_in(options.timeout)
        """For capturing, judging and writing."""
        self.folder = Path(run_dir)
        # Without a working directory a relative folder stays so, and writing to it fails with a warning.
        with contextlib.suppress(FileNotFoundError):
            self.folder = Path(os.path.abspath(run_dir))
        self.document: Document = {}
        """The record as it was at the start; empty on other ranks than 0."""
        self.run: NewRun | None = None
        """The attempt's files, once they are written."""
        self.refusal: NshenvError | None = None
        self.watch: Watch | None = None
        self._own_file: Path | None = None
        self._limits = options.limits if self.writes else None
        self._no_drift: list[str] = []
        self._captured: Any = None
        self._kept: KeptCode | None = None
        self._read_ahead: Results = {}
        self._write_again: Callable[[], None] = lambda: None
        self._writer: threading.Thread | None = None
        self._saved_sources: dict[str, bytes] = {}

    def capture(self, **found: Any) -> Document:
        """Return a record, and keep the changed code that it read for the patch. `found` overrides the options."""
        given = {"base_dir": self.folder, "builds": True, **self.options.capture, **found}
        given["timeout"] = remaining(most_of(self.deadline))
        if self._limits and not self._read_ahead:
            self._kept = KeptCode(self._limits)
        with keeping_code(self._kept):
            if self.options.cls is None:
                return capture_document(self._read_ahead, **given)
            self._captured = self.options.cls.from_current_environment(**given)
            return Run.of(self._captured).document

    # Judging

    def earlier(self) -> Iterator[Document]:
        """Yield what drift is measured against: the folder's other attempts that were allowed to run, newest first."""
        for run in accepted_in(self.folder, self.options.filename, half_of(self.deadline), self._own_file):
            yield run.document

    def _check_drift(
        self, nodes: Sequence[Document], kinds: Sequence[str], variables: Mapping[str, str] | None
    ) -> None:
        """Warn of drift, or raise it. Another rank than 0 checks only what every rank has in common."""
        earlier = self.earlier()
        if not self.writes:
            newest = list(itertools.islice(earlier, 2 if self.options.on_drift == "error" else 0))
            kinds = [kind for kind in kinds if kind in SAME_ON_EVERY_RANK]
            if newest and _is_same_attempt(newest[0], nodes[0]):
                # Rank 0 has accepted the code, and may since have written files that count as code.
                kinds = [kind for kind in kinds if kind in INSTALLED]
                del newest[0]
            earlier = iter(newest)
        drift = Drift(self.options, nodes[0], earlier, self.folder, self.deadline)
        drift.check(nodes[1:], kinds, self._no_drift, variables)

    def judge(
        self,
        nodes: Sequence[Document],
        *,
        lock: bool = True,
        drift: Sequence[str] = EVERY_KIND,
        variables: Mapping[str, str] | None = None,
    ) -> NshenvError | None:
        """Return how the attempt breaks its lock, or how it has drifted if that is an error.

        Args:
            nodes: The attempt's own record, and then those of its other nodes.
            lock: Whether to check the lock.
            drift: The kinds in which to measure drift.
            variables: Those with which the run's Python is started, if it has yet to run.
        """

        def find_mismatch() -> list[NshenvError | None]:
            try:
                if lock and self.options.lock:
                    for document in nodes:
                        self.options.lock.enforce(Facts(document))
                if drift and self.options.on_drift != "ignore":
                    self._check_drift(nodes, drift, variables)
            except MismatchError as error:
                return [error]
            return [None]

        # Each read within has its own time limit.
        found = or_warning("The environment could not be compared", math.inf, find_mismatch)
        if found:
            return found[0]
        return self.options.unchecked_lock() if lock else None

    def refuse(self, mismatch: NshenvError | None) -> None:
        """Note that the attempt may not run, if there is a reason, in words that say so and what to do."""
        message = f"{mismatch}\nThe job was not started."
        if isinstance(mismatch, DriftError):
            message += f" To accept the change, run once with {self.options.spell('on_drift', 'warn')}."
        if isinstance(mismatch, MismatchError):
            self.refusal = MismatchError(message, mismatch.diff)
        elif mismatch:
            self.refusal = NshenvError(message)

    def late_drift(self) -> NshenvError | None:
        """Return the drift that only the completed record shows, if drift is an error."""
        if self.options.on_drift != "error" or self.run is None or self.run.is_refused:
            return None
        self.deadline = deadline_in(self.options.timeout)
        drift = self.judge([self.run.document], lock=False)
        return NshenvError(f"{drift}\n{TOO_LATE}") if drift else None

    # Writing

    def _add_to_folder(self, patch: Patch | None, saved: SavedCode | None) -> None:
        run = NewRun(
            self.folder,
            self.options.filename,
            self.document,
            self._own_file,
            may_be_uploaded=self.may_be_uploaded,
        )
        run.write(patch, saved, str(self.refusal) if self.refusal else None)
        self.run = run
        self._own_file = run.file

    def write(self, document: Document, *, with_unpushed: bool = True, is_async: bool = False) -> None:
        """Write the attempt's files. A failure is a warning."""
        self.document = document
        kept = self._kept
        self._kept = None
        deadline = most_of(self.deadline)
        saved: list[SavedCode | None] = [None]
        thread = None
        if kept and with_unpushed:
            # This and the patch both wait for git, so they are made side by side.
            thread = in_background(lambda: saved.append(saved_or_warning(document, kept.limits, deadline)))
        try:
            patch = patch_or_warning(document, kept, deadline)
        except BaseException:
            if thread:
                thread.join(LEAST_TIME)  # So that a signal handler's exception leaves no git behind.
            raise
        if thread:
            thread.join()

        def add() -> None:
            for warning in live_code_warnings(document):
                _log.warning("%s", printable(f"In this run, {warning}"))
            self._add_to_folder(patch, saved[-1])

        self._write_again = add

        def add_or_warn() -> None:
            or_warning("The run goes on without its environment record", self.deadline, add)

        if is_async and not self.refusal:
            self._writer = in_background(add_or_warn)
        else:
            add_or_warn()

    # Watching

    def make_watch(self, command: WatchedCommand, logs_in: Path, logs: LogFolder | None = None) -> Watch:
        """Return a watch that keeps this attempt's record up to date once it is started."""
        self.watch = Watch(command, self.folder, logs or LogFolder(logs_in, self.ranks, self._own_file))
        self.watch.save = self.save
        if self._own_file and not os.environ.get(GUARD_VARIABLE):  # A rerun's folder is soon gone.
            with contextlib.suppress(NshenvError, OSError):
                leave_pointer(self._own_file, command.project.folders[-1])
        self.watch.usage.writes.declared.update(self.options.outputs)
        if self._limits and has_no_repository(self.document):
            self.watch.usage.room_for_contents = self._limits.patch
        return self.watch

    def described_by(self, process: Process) -> Document:
        """Return the record to which the watch's findings are added, given the process that stands for the run."""
        return self.document

    def save(self) -> None:
        """Replace the attempt's record by one with all that its watch knows now."""
        watch = self.watch
        if watch and self._own_file and (self.run is None or not self._own_file.exists()):
            # The run has cleared its folder, or filled the disk before the first record was completed.
            self._write_again()
            self._saved_sources = {}
        if watch is None or self.run is None:
            return
        main = watch.main_process()
        document = self.described_by(main) if main else self.document
        if watch.joined:
            document = _with_joined(document, json.loads(watch.joined["joined"]))
        if watch.joined.get("may_be_uploaded"):
            self.run.keep_code_from_upload()
            document = FIELDS.without_personal(document, authors_only=True)
        document = Report(watch).complete(document)
        self.run.replace(document, str(self.refusal) if self.refusal else watch.joined.get("refusal"))

        outputs = value_at(document, "run", "outputs") or {}
        absent = [name for name, digest in outputs.items() if digest == "missing"]
        if absent and watch.ending and not watch.ending.exit_code and not os.environ.get(GUARD_VARIABLE):
            _log.warning("These declared outputs are not there: %s", printable(listing(absent)))
        if self._limits and watch.usage.contents != self._saved_sources:
            self._saved_sources = dict(watch.usage.contents)
            self.run.save_code(sources_as_saved(document, self._saved_sources, self._limits))
