"""One attempt of a run: capturing, judging, writing and watching it."""

import contextlib
import itertools
import json
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._code.patch import Patch
from .._code.record_patch import KeptCode, keeping_code, patch_or_warning
from .._code.saved_code import SavedCode, has_no_repository, saved_or_warning, sources_as_saved
from .._compare.check import MismatchError
from .._compare.rule import warn_of_empty_terms
from .._model.document import Document, to_json, value_at
from .._observer.log import GUARD_VARIABLE
from .._probes.invocation import python_command
from .._probes.snapshot import live_code_warnings
from .._sections.capture import capture_document
from .._sections.table import FIELDS
from .._storage.attempts import NewRun, accepted_in
from .._storage.checkpoints import CHECKPOINT_TAG
from .._storage.facts import Facts
from .._storage.run import Run
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.text import listing, printable
from .._system.time_limit import POLL, deadline_in, half_of, in_background, most_of, or_warning, remaining
from .._watch.launch import Watch, declare, enclosing_observer
from .._watch.logs import Ranks
from .._watch.processes import Process
from .._watch.report import Ending, WatchedCommand, project_of, started, with_joined, with_loaded_sources
from .drift import EVERY_KIND, INSTALLED, SAME_ON_EVERY_RANK, Drift, DriftError
from .options import Options
from .ranks import Team, is_same_attempt

_TIME_TO_BEGIN_WATCH = 10.0
_NOT_WATCHED = "The run is not watched"
TOO_LATE = "This was known only after the job had begun, so it was not stopped."

_log = logging.getLogger("nshenv")


class Attempt:
    """The stages of recording an attempt. Nothing but a refusal and the job's own signals comes out of them.

    A program that records itself calls `capture_self`, `begin` and `end`. `nshenv run` takes the stages one by one,
    since it learns only later which Python it records.
    """

    def __init__(
        self,
        options: Options,
        run_dir: PathLike,
        ranks: Ranks,
        *,
        may_be_uploaded: bool = False,
        may_join: bool = True,
    ) -> None:
        """`may_be_uploaded` is for a `Trainer`'s output folder, which `push_to_hub` makes public."""
        self.options = options
        self.ranks = ranks
        self.writes = ranks.own == 0
        self.deadline = deadline_in(options.timeout)
        """For capturing, judging and writing."""
        self.folder = Path(run_dir)
        # Without a working directory a relative folder stays so, and writing to it fails with a warning.
        with contextlib.suppress(FileNotFoundError):
            self.folder = Path(os.path.abspath(run_dir))
        self.document: Document | None = None
        """The record as it was at the start; None on other ranks than 0."""
        self.run: NewRun | None = None
        """The attempt's files, once they are written."""
        self.refusal: NshenvError | None = None
        self.checkpoint_text: str | None = None
        """The record as a trainer's checkpoints hold it, on every rank."""
        self.earlier: Callable[[], Iterator[Document]] = self.accepted_before
        """Yields what drift is measured against, newest first."""
        self.describe: Callable[[Document, Process], Document] = lambda document, _: document
        """Adds the environment of the process that turned out to be the run."""
        self._is_remote = "://" in os.fspath(run_dir)
        self._may_be_uploaded = may_be_uploaded
        self._joined = enclosing_observer(self.folder, options.filename) if may_join else None
        self._given: Mapping[str, Any] = {}
        self._captured: Any = None
        self._kept: KeptCode | None = None
        self._writer: threading.Thread | None = None
        self._watch: Watch | None = None
        self._saved_sources: dict[str, bytes] = {}

    # Capturing

    def capture(self, **found: Any) -> Document:
        """Return a record, and keep the changed code that it read for the patch. `found` overrides the options."""
        self._given = {"base_dir": self.folder, "builds": True, **self.options.capture, **found}
        given = {**self._given, "timeout": remaining(most_of(self.deadline))}
        # An enclosing watch has written the patch already.
        with keeping_code(self.options.limits if self.writes and not self._joined else None) as self._kept:
            if self.options.cls is None:
                return capture_document(**given)
            self._captured = self.options.cls.from_current_environment(**given)
            return Run.of(self._captured).document

    def capture_self(self, **found: Any) -> Document:
        """Return the record of the program that runs in this process."""
        document = self.capture(**found)
        if self._may_be_uploaded:
            document = FIELDS.without_personal(document, authors_only=True)
        failure = "The loaded sources are not recorded"
        return or_warning(failure, self.deadline, lambda: with_loaded_sources(document)) or document

    def record(self) -> Any:
        """Return the record of the start as a model of the user's class; None on other ranks than 0."""
        if self.document is None:
            return None
        captured = Run.of(self._captured).document
        added = [name for name in FIELDS.top if self.document.get(name) != captured.get(name)]
        model = Run(self.document).record
        return self._captured.model_copy(update={name: getattr(model, name) for name in added})

    # Judging

    def accepted_before(self) -> Iterator[Document]:
        """Yield the folder's other attempts that were allowed to run, newest first."""
        own_file = self.run.file if self.run else None
        if self._joined:
            own_file = Path(self._joined.setting.record)
        deadline = half_of(self.deadline)
        for run in accepted_in(self.folder, self.options.filename, deadline, besides=own_file):
            yield run.document

    def _check_drift(
        self, nodes: Sequence[Document], kinds: Sequence[str], variables: Mapping[str, str] | None
    ) -> None:
        """Warn of drift, or raise it. Another rank than 0 checks only what every rank has in common."""
        ignore = []
        if self._joined:
            # The enclosing watch records the variables as the process was given them.
            given = self._joined.start_variables
            changed = [name for name in {*given, *os.environ} if given.get(name) != os.environ.get(name)]
            ignore = [f"environment_variables.{name}" for name in changed]
        earlier = self.earlier()
        if not self.writes:
            newest = list(itertools.islice(earlier, 2 if self.options.on_drift == "error" else 0))
            kinds = [kind for kind in kinds if kind in SAME_ON_EVERY_RANK]
            if newest and is_same_attempt(newest[0], nodes[0]):
                # Rank 0 has accepted the code, and may since have written files that count as code.
                kinds = [kind for kind in kinds if kind in INSTALLED]
                del newest[0]
            earlier = iter(newest)
        drift = Drift(self.options, nodes[0], earlier, self.folder, self.deadline)
        drift.check(nodes[1:], kinds, ignore, variables)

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
        expectation = self.options.lock if lock else None

        def find_mismatch() -> list[NshenvError | None]:
            try:
                if expectation:
                    for document in nodes:
                        expectation.enforce(Facts(document))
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

    def refuse(self, mismatch: NshenvError) -> None:
        """Note that the attempt may not run, in words that say so and what to do."""
        message = f"{mismatch}\nThe job was not started."
        if isinstance(mismatch, DriftError):
            message += f" To accept the change, run once with {self.options.spell('on_drift', 'warn')}."
        self.refusal = NshenvError(message)
        if isinstance(mismatch, MismatchError):
            self.refusal = MismatchError(message, mismatch.diff)

    def late_drift(self) -> NshenvError | None:
        """Return the drift that only the completed record shows, if drift is an error."""
        if self.options.on_drift != "error" or self.run is None or self.run.is_refused:
            return None
        self.deadline = deadline_in(self.options.timeout)
        return self.judge([self.run.document], lock=False)

    # Writing

    def _await_privacy(self, file: Path) -> None:
        """Wait until the enclosing watch has taken its code and the authors out of what may be uploaded."""
        while True:
            saved = json.loads(file.read_bytes())
            if FIELDS.without_personal(saved, authors_only=True) == saved:
                return
            if not remaining(self.deadline):
                _log.warning("The enclosing watch has yet to take its patch out of what push_to_hub uploads")
                return
            time.sleep(POLL)

    def _add_to_folder(self, document: Document, patch: Patch | None, saved: SavedCode | None) -> None:
        for warning in live_code_warnings(document):
            _log.warning("%s", printable(f"In this run, {warning}"))
        refusal = str(self.refusal) if self.refusal else None
        if self._joined:
            self._joined.note(
                joined=json.dumps(document), refusal=refusal, may_be_uploaded=self._may_be_uploaded
            )
            if self._may_be_uploaded:
                self._await_privacy(Path(self._joined.setting.record))
        elif self._is_remote:
            _log.warning("The run's directory is a URL, and nshenv writes its files to local folders only")
        else:
            run = NewRun(self.folder, self.options.filename, document, may_be_uploaded=self._may_be_uploaded)
            run.write(patch, saved, refusal)
            self.run = run

    def write(self, document: Document, *, with_unpushed: bool = True, is_async: bool = False) -> None:
        """Write the attempt's files, or hand its record to the enclosing watch. A failure is a warning."""
        self.document = document
        kept = self._kept
        self._kept = None
        deadline = most_of(self.deadline)
        saved: list[SavedCode | None] = [None]
        thread = None
        if kept and with_unpushed:
            # This and the patch both wait for git, so they are made side by side.
            thread = in_background(lambda: saved.append(saved_or_warning(document, kept.limits, deadline)))
        patch = patch_or_warning(document, kept, deadline)
        if thread:
            thread.join()

        def add() -> None:
            failure = "The run goes on without its environment record"
            or_warning(failure, self.deadline, lambda: self._add_to_folder(document, patch, saved[-1]))

        if is_async and not self.refusal and not self._joined:
            self._writer = in_background(add)
        else:
            add()

    def save_unpushed(self) -> None:
        """Add what `write` left out without `with_unpushed`. Commits cannot change, so a job need not wait for this."""
        if self.run and self.document and self.options.limits:
            deadline = deadline_in(self.options.timeout)
            self.run.save_code(saved_or_warning(self.document, self.options.limits, deadline))

    # Watching

    def make_watch(
        self, command: WatchedCommand, *, logs_in: Path | None = None, is_gated: bool = False
    ) -> Watch:
        """Return a watch that keeps this attempt's record up to date once it is started."""
        file = self.run.file if self.run else None
        watch = Watch(command, self.folder, self.ranks, file, self.save, logs_in=logs_in, is_gated=is_gated)
        watch.collector.add_outputs(list(self.options.outputs))
        if self.options.limits and self.document and has_no_repository(self.document):
            watch.usage.room_for_contents = self.options.limits.patch
        self._watch = watch
        return watch

    def save(self, ending: Ending | None = None) -> None:
        """Replace the attempt's record by one with all that its watch knows now."""
        watch = self._watch
        if watch is None or self.run is None or self.document is None:
            return
        document = self.document
        main = watch.main_process()
        if main:
            document = self.describe(document, main)
        collector = watch.collector
        if collector.joined:
            document = with_joined(document, json.loads(collector.joined["joined"]))
        if collector.may_be_uploaded:
            self.run.keep_code_from_upload()
            document = FIELDS.without_personal(document, authors_only=True)
        document = watch.report(document, ending)
        self.run.replace(document, str(self.refusal) if self.refusal else collector.refusal)

        outputs = value_at(document, "run", "outputs") or {}
        absent = [name for name, digest in outputs.items() if digest == "missing"]
        if absent and ending and not ending.exit_code and not os.environ.get(GUARD_VARIABLE):
            _log.warning("These declared outputs are not there: %s", printable(listing(absent)))
        if self.options.limits and watch.usage.contents != self._saved_sources:
            self._saved_sources = dict(watch.usage.contents)
            self.run.save_code(sources_as_saved(document, self._saved_sources, self.options.limits))

    # A program that records itself

    def _as_started(self, document: Document) -> Document:
        def start() -> Document:
            argv, cwd = python_command()
            main = Process(os.getpid(), "", 0.0, argv, cwd, {}, sys.executable)
            return started(document, WatchedCommand(argv, cwd, project_of(document)), main, self.ranks.count)

        return or_warning(_NOT_WATCHED, deadline_in(_TIME_TO_BEGIN_WATCH), start) or document

    def _watch_self(self, unseen: Sequence[str]) -> None:
        if self.writes and not (self.run and self.run.document.get("run")):
            return  # There is no record to complete.

        def prepare() -> Watch:
            return self.make_watch(WatchedCommand(*python_command(), project_of(self.document or {})))

        watch = or_warning(_NOT_WATCHED, deadline_in(_TIME_TO_BEGIN_WATCH), prepare)
        if watch:
            watch.usage.unseen.update(unseen)
            watch.start_from_within()

    def begin(
        self,
        nodes: list[Document] | None = None,
        *,
        team: Team | None = None,
        watch: bool = False,
        unseen: Sequence[str] = (),
        is_async: bool = False,
    ) -> None:
        """Judge and write this process's attempt, and raise if it may not run. An enclosing watch is joined.

        Args:
            nodes: The records that this rank judges, if the caller has captured them.
            team: Through which rank 0 decides for all ranks. Without one, each rank acts alone.
            unseen: What the watch is known to miss.
        """
        if nodes is None:
            nodes = [self.capture_self()] if self.writes or self.options.can_refuse else []
        has_own_watch = watch and not self._joined and not self._is_remote
        mismatch = self.options.unchecked_lock() if self.writes else None
        if nodes:
            own = self._as_started(nodes[0]) if has_own_watch or self._joined else nodes[0]
            mismatch = self.judge([own, *nodes[1:]], variables=os.environ if has_own_watch else None)
        if mismatch:
            self.refuse(mismatch)
        if nodes and self.writes:
            if self.options.rule.include:
                warn_of_empty_terms([Facts(nodes[0])], self.options.rule, "so none can stop the run")
            if not self._joined:
                # A watch that records into another folder is told too.
                declare(self._given.get("params"), self._given.get("inputs") or ())
            self.write(own if has_own_watch else nodes[0], is_async=is_async and not watch)
        if team:
            text = CHECKPOINT_TAG + to_json(self.document) if self.document else None
            self.checkpoint_text, self.refusal = team.agree_on((text, self.refusal), self.ranks)
        if self.refusal:
            raise self.refusal
        if has_own_watch:
            self._watch_self(unseen)
        elif self.options.outputs:
            declare(outputs=self.options.outputs)

    def end(self, ending: Ending | None) -> None:
        """Wait for a write in the background, and complete the watch. None is an unknown end."""
        if self._writer:
            self._writer.join()  # It gives up at the deadline.
        if self._watch:
            self._watch.finish(ending)
            mismatch = self.late_drift()
            if mismatch:
                _log.warning("%s\n%s", mismatch, TOO_LATE)
        self._writer = None
        self._watch = None
