"""A program that records itself: a plain loop, or a trainer through its callback."""

import contextlib
import json
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from typing_extensions import TypeVar, Unpack

from .._code.patch import Patch
from .._code.saved_code import SavedCode, loaded_sources
from .._compare.compare import compare
from .._compare.rule import Terms, warn_of_empty_terms
from .._model.document import Document, edited, to_json
from .._observer.observer import observers
from .._probes.invocation import python_command
from .._probes.launcher import process_group
from .._probes.request import CaptureOptions
from .._probes.torch import noting_callers_threads
from .._secrets.redaction import mask_within, own_secrets
from .._sections.root import EnvironmentConfig
from .._sections.table import FIELDS
from .._storage.checkpoints import CHECKPOINT_TAG
from .._storage.facts import Facts
from .._storage.numbering import DEFAULT_FILENAME, attempt_number
from .._storage.run import Opener, Run
from .._system.errors import NshenvError, warn
from .._system.files import PathLike, sha256_of
from .._system.time_limit import POLL, deadline_in, or_warning, remaining
from .._watch.launch import Paths, WatchedCommand, declare
from .._watch.logs import Ranks
from .._watch.processes import Ending, Process
from .._watch.report import project_of, started
from ..cluster._gather import gather_as_json
from .attempt import Attempt
from .options import OnDrift, Options

_Record = TypeVar("_Record", bound=EnvironmentConfig, default=EnvironmentConfig)
_T = TypeVar("_T")
_TIME_TO_BEGIN_WATCH = 10.0
_PAUSE_BEFORE_STOPPING = 0.5
_OWN_TO_EACH_NODE = ("context", "seed", "run")

_log = logging.getLogger("nshenv")


class Keywords(CaptureOptions, total=False):
    """The lesser options of `record_run`, which describes them."""

    ignore: Terms
    include: Terms
    patch: bool
    max_file_size: int
    max_patch_size: int


class AllKeywords(Keywords, total=False):
    lock: EnvironmentConfig | PathLike | None
    on_drift: OnDrift


def _or_unwatched(step: Callable[[], _T]) -> _T | None:
    return or_warning("The run is not watched", deadline_in(_TIME_TO_BEGIN_WATCH), step)


def _with_loaded_sources(document: Document) -> Document:
    """Return this process's record with the digests of the user's modules, which need no git to be compared."""
    project = project_of(document)
    digests = {}
    for path in loaded_sources(document):
        with contextlib.suppress(OSError):
            digests[project.name_of(path)] = sha256_of(path)
    values = {"loaded_sources": mask_within(dict(sorted(digests.items())), own_secrets())}
    return edited(document, values, now_known=["loaded_sources"])


class OwnAttempt(Attempt):
    """The attempt of this very process. It joins an enclosing watch that records into the same file."""

    def __init__(self, options: Options, run_dir: PathLike, ranks: Ranks) -> None:
        super().__init__(options, run_dir, ranks)
        self._is_remote = "://" in os.fspath(run_dir)
        self._declared = options.capture
        self._joined = next(filter(self._records_here, observers()), None)
        if self._joined:
            self._own_file = Path(self._joined.setting.record)
            # That watch has written the patch already, and records the variables as the process was given them.
            self._limits = None
            changed = self._joined.start_variables.items() ^ os.environ.items()
            self._no_drift = [f"environment_variables.{name}" for name, _ in changed]

    def _records_here(self, observer: Any) -> bool:
        above, name = os.path.split(observer.setting.record)
        is_named_so = attempt_number(name, self.options.filename) is not None
        return is_named_so and os.path.realpath(above) == os.path.realpath(self.folder)

    def capture(self, **found: Any) -> Document:
        self._declared = {**self.options.capture, **found}
        document = super().capture(**found)
        if self.may_be_uploaded:
            document = FIELDS.without_personal(document, authors_only=True)
        failure = "The loaded sources are not recorded"
        return or_warning(failure, self.deadline, lambda: _with_loaded_sources(document)) or document

    def record(self) -> Any:
        """Return the record of the start as a model of the user's class; None on other ranks than 0."""
        if not self.document:
            return None
        captured = Run.of(self._captured).document
        added = [name for name in FIELDS.top if self.document.get(name) != captured.get(name)]
        model = Run(self.document).record
        return self._captured.model_copy(update={name: getattr(model, name) for name in added})

    def _add_to_folder(self, patch: Patch | None, saved: SavedCode | None) -> None:
        if self._joined:
            refusal = str(self.refusal) if self.refusal else None
            record = json.dumps(self.document)
            self._joined.note(joined=record, refusal=refusal, may_be_uploaded=self.may_be_uploaded)
            if self.may_be_uploaded:
                self._await_privacy(Path(self._joined.setting.record))
        elif self._is_remote:
            _log.warning("The run's directory is a URL, and nshenv writes its files to local folders only")
        else:
            super()._add_to_folder(patch, saved)

    def _await_privacy(self, file: Path) -> None:
        """Wait until the enclosing watch has taken its code and the authors out of what may be uploaded."""
        left_out = set(FIELDS.without_personal({}, authors_only=True)["not_recorded"])
        while remaining(self.deadline):
            if left_out.issubset(json.loads(file.read_bytes()).get("not_recorded") or ()):
                return
            time.sleep(POLL)
        _log.warning(
            "The enclosing watch's patch is still in the output folder, so push_to_hub may upload it"
        )

    def _as_started(self, document: Document) -> tuple[WatchedCommand, Document]:
        command = WatchedCommand(*python_command(), project_of(document))
        main = Process(command.argv, command.cwd, sys.executable)
        return command, started(document, command, main, self.ranks.size)

    def _decide(self, nodes: list[Document], watch: bool, is_async: bool = False) -> WatchedCommand | None:
        """Judge and write the attempt, given the records of its nodes. Return the command to watch, if any."""
        has_own_watch = watch and not self._joined and not self._is_remote
        own = nodes[0] if nodes else {}
        command = None
        if has_own_watch or self._joined:
            command, own = _or_unwatched(lambda: self._as_started(own)) or (None, own)
        if nodes:
            self.refuse(self.judge([own, *nodes[1:]], variables=os.environ if has_own_watch else None))
        elif self.writes:
            self.refuse(self.options.unchecked_lock())
        if nodes and self.writes:
            if self.options.rule.include:
                warn_of_empty_terms([Facts(nodes[0])], self.options.rule, "so none can stop the run")
            if not self._joined:
                # A watch that records into another folder is told too.
                declare(self._declared.get("params"), self._declared.get("inputs") or ())
            self.write(own if has_own_watch else nodes[0], is_async=is_async and not (watch or self._joined))
        return command if has_own_watch else None

    def _start(self, command: WatchedCommand | None, unseen: Sequence[str] = ()) -> None:
        """Raise if the attempt may not run, and else watch it. `unseen` is what the watch is known to miss."""
        if self.refusal:
            raise self.refusal
        if command is None:
            declare(outputs=self.options.outputs)
        elif self.run or not self.writes:  # Or else there is no record to complete.
            watch = _or_unwatched(lambda: self.make_watch(command, self.folder))
            if watch:
                watch.usage.unseen.update(unseen)
                watch.start_from_within()
        for observer in observers():
            observer.carefully(observer.add_model, self._declared.get("model"))

    def begin(self, *, watch: bool = False) -> None:
        """Begin the attempt of a rank that acts alone, and raise if it may not run."""
        nodes = [self.capture()] if self.writes or self.options.can_refuse else []
        self._start(self._decide(nodes, watch))

    def end(self, ending: Ending | None) -> None:
        """Wait for a write in the background, and complete the watch. None is an unknown end."""
        if self._writer:
            self._writer.join()  # It gives up at the deadline.
        if self.watch:
            self.watch.finish(ending)
            if drift := self.late_drift():
                _log.warning("%s", drift)


class Training(OwnAttempt):
    """An attempt on every rank of a trainer. Rank 0 judges for all, and each takes part in the same collectives."""

    resumed: object = None
    """The record in the checkpoint from which it goes on: empty if that has none, and None if it begins afresh."""
    checkpoint_text: str | None = None
    """The record as its own checkpoints hold it, on every rank."""

    def earlier(self) -> Iterator[Document]:
        """Yield the attempt that wrote the checkpoint, and then those before it."""
        failure = "Drift cannot be measured"
        if not self.resumed or not isinstance(self.resumed, str):
            if self.resumed is not None and self.options.on_drift == "error":
                _log.warning("%s: this callback did not write a record into the checkpoint", failure)
            return
        try:
            text = self.resumed.removeprefix(CHECKPOINT_TAG)
            saved = Opener().from_text(text, "the checkpoint's record").document
        except NshenvError as error:
            warn(failure, error)
            return
        # A checkpoint holds the record of the start. The one in the folder also has what the watch saw.
        in_folder = super().earlier() if saved.get("run") else iter(())
        yield next((item for item in in_folder if item.get("captured_at") == saved.get("captured_at")), saved)
        yield from in_folder

    def _warn_if_nodes_differ(self, nodes: list[Document]) -> None:
        labels = [Run(node).node for node in nodes]
        if None in labels or len(set(labels)) < len(labels):
            labels = [f"node {index}" for index in range(len(nodes))]
        rule = self.options.rule.ignoring(*_OWN_TO_EACH_NODE)
        between = compare(list(map(Facts, nodes)), rule, list(map(str, labels)), noun="nodes")
        if between.significant:
            _log.warning("The nodes of this run differ. %s", between)

    def capture_nodes(self, find_options: Callable[[], Mapping[str, Any]], gathers: bool) -> list[Document]:
        """Return on rank 0 the record of this node or, if it `gathers`, of each one.

        `find_options` gives the options of the capture that the trainer knows, and may run the user's code. Its
        `params` and `inputs` have the user's among them. Any other option of the user's wins.
        """

        def capture() -> Document:
            # The time starts here, since the wait for the other ranks is not nshenv's.
            self.deadline = deadline_in(self.options.timeout)
            given = self.options.capture.keys() - {"params", "inputs"}
            return self.capture(**{key: value for key, value in find_options().items() if key not in given})

        nodes: list[Document] = []
        if gathers and process_group():
            texts = gather_as_json(capture).values()
            nodes = [json.loads(text) for text in texts if self.writes]
        elif self.writes:
            with noting_callers_threads():
                nodes = or_warning("The environment was not recorded", math.inf, lambda: [capture()]) or []
        if len(nodes) > 1:
            or_warning("The nodes could not be compared", math.inf, lambda: self._warn_if_nodes_differ(nodes))
        return nodes

    def begin_together(self, nodes: list[Document], team: Any, watch: bool, is_async: bool = False) -> None:
        """As `begin`, with rank 0's verdict. `team` has `broadcast` and `barrier`, as Lightning's strategies do."""
        command = self._decide(nodes, watch, is_async)
        self.checkpoint_text = CHECKPOINT_TAG + to_json(self.document) if self.document else None
        if team and self.ranks.size > 1:
            self.checkpoint_text, self.refusal = team.broadcast((self.checkpoint_text, self.refusal))
            if self.refusal:
                team.barrier()
                # A process aborts if it exits while gloo's thread still holds a collective's tensors.
                # That thread may need the GIL to let go of them, and torch offers no way to wait for it.
                time.sleep(_PAUSE_BEFORE_STOPPING)
        # A trainer is often given its data ready-made. Whoever names the inputs has seen to that.
        unseen = ["data that it read before training began was neither watched nor named in inputs="]
        self._start(command, unseen if self.options.capture.get("inputs") is None else ())


def record_run(
    run_dir: PathLike,
    *,
    filename: str = DEFAULT_FILENAME,
    rank: int | None = None,
    cls: type[_Record] = EnvironmentConfig,  # type: ignore[assignment]
    **options: Unpack[AllKeywords],
) -> _Record | None:
    """Record this attempt of a run, and check it against the attempt before and against `lock`.

    Call it on every rank or on rank 0 alone; it is no collective. Rank 0 writes and gets the record,
    and the others get None. It raises only for a broken lock, or for drift under `on_drift="error"`.

    Args:
        lock: A lock or a record that the run must match.
        on_drift: "warn" (the default), "error" or "ignore", for a difference from the attempt before.
        ignore: Kinds and path patterns that do not count as drift.
        include: Kinds and paths, such as `"rounding"`, whose drift is an error too.
        filename: Of the first record; later ones get `_v1`, `_v2` and so on.
        patch: Whether to write the uncommitted changes beside the record, as it does by default.
        max_file_size: The largest untracked file in the patch, in bytes; by default 1 MiB.
        max_patch_size: The largest patch, in bytes; by default 10 MiB.
        rank: This process's rank, if neither a process group nor a launcher tells it.
        cls: The subclass that captures the record.
        options: The rest go to `EnvironmentConfig.from_current_environment`, such as `model` or `seed`.
            Its `timeout` covers this whole call.

    Example:
        nshenv.record_run("runs/monday", params={"lr": 0.1}, inputs=["data/"], on_drift="error")
    """
    chosen = Options.of_keywords(options, filename, cls)
    attempt = OwnAttempt(chosen, os.path.expanduser(run_dir), Ranks.find(rank))
    attempt.begin()
    return cast("_Record | None", attempt.record())


@contextlib.contextmanager
def watch(
    run_dir: PathLike,
    outputs: Paths = (),
    *,
    filename: str = DEFAULT_FILENAME,
    rank: int | None = None,
    cls: type[_Record] = EnvironmentConfig,  # type: ignore[assignment]
    **options: Unpack[AllKeywords],
) -> Iterator[_Record | None]:
    """Record an attempt as `record_run` does, and when the block ends, add what it used and how it ended.

    It gives the record as it is at the start; None on other ranks than 0, whose reads join that record.

    Args:
        outputs: Files and folders whose digests are taken at the end. The rest is as for `record_run`.

    Example:
        with nshenv.watch("runs/monday", params={"lr": 0.1}):
            train()
    """
    chosen = Options.of_keywords(options, filename, cls, outputs)
    attempt = OwnAttempt(chosen, os.path.expanduser(run_dir), Ranks.find(rank))
    attempt.begin(watch=True)
    try:
        yield attempt.record()
    except BaseException as error:
        attempt.end(Ending.by(error))
        raise
    attempt.end(Ending(0))
