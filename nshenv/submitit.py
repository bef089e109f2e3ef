"""Submitting through submitit with frozen code, a check of the environment, and a record per attempt."""

import os
import pickle
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from typing_extensions import TypedDict, Unpack

from ._attempt.drift import SAME_ON_EVERY_RANK
from ._attempt.options import OnDrift, Options
from ._attempt.program import OwnAttempt
from ._code import frozen
from ._compare.check import Expectation
from ._compare.rule import Rule, Terms
from ._model.document import Document
from ._observer import submitted
from ._probes import interpreter
from ._sections.capture import capture_document
from ._sections.root import EnvironmentConfig
from ._sections.snapshot import EnvironmentSnapshotConfig
from ._system import environ
from ._system.errors import MissingExtraError, NshenvError
from ._system.files import PathLike
from ._system.text import as_list, listing
from ._system.time_limit import deadline_in
from ._watch.logs import Ranks
from ._workspace import import_hook, snapshot
from .cluster import clean_env

__all__ = ["map_array", "submit"]

try:
    import cloudpickle
    import submitit
    from submitit.core.utils import DelayedSubmission, JobPaths
except ModuleNotFoundError as error:
    raise MissingExtraError("submitit") from error

_Result = TypeVar("_Result")


class _Options(TypedDict, total=False):
    """The keywords of `submit` and `map_array`, which `submit` describes."""

    lock: EnvironmentConfig | PathLike | None
    on_drift: OnDrift
    ignore: Terms
    root: PathLike | None
    include: str | Iterable[str]
    exclude: str | Iterable[str]


@dataclass(repr=False)
class _Guarded:
    """What submitit runs. The user's call stays pickled until the imports are frozen and checked."""

    folder: Path
    snapshot: Path
    options: Options
    file_list: Path
    has_checkpoint: bool = False
    call: bytes = b""

    def around(self, call: DelayedSubmission) -> "_Guarded":
        pickled = cloudpickle.dumps((call.function, call.args, call.kwargs))
        return replace(self, has_checkpoint=hasattr(call.function, "checkpoint"), call=pickled)

    def __call__(self) -> Any:
        job = submitit.JobEnvironment()
        own_folder = str(self.snapshot / frozen.OWN_FOLDER)
        # PYTHONPATH does not reach a job that was submitted with `--export=NONE` or in `executor.batch()`.
        with snapshot.enter(self.snapshot, chdir=False):
            if own_folder not in sys.path and job.name() != "debug":
                import_hook.activate(own_folder)
            OwnAttempt(self.options, self.folder / job.job_id, Ranks(job.global_rank, job.num_tasks)).begin()
            with snapshot.checking_reads(self.file_list):
                function, args, kwargs = pickle.loads(self.call)
                self._running = DelayedSubmission(function, *args, **kwargs)
                return self._running.result()

    @property
    def checkpoint(self) -> Callable[[], DelayedSubmission | None]:
        # submitit requeues a job that timed out only if it has this attribute.
        if not self.has_checkpoint:
            raise AttributeError("checkpoint")
        return self._checkpoint

    def _checkpoint(self) -> DelayedSubmission | None:
        if not hasattr(self, "_running"):
            return DelayedSubmission(self)
        call = self._running._checkpoint_function()
        return None if call is None else DelayedSubmission(self.around(call))


def _added_at_run_time(document: Document) -> list[str]:
    """Return the packages in folders that the program put on `sys.path`. A job is checked before it can do so."""
    at_start = set(map(os.path.realpath, interpreter.ask(sys.executable, deadline_in(60)).path))
    folders = {name: str(item.get("path")) for name, item in (document["python_packages"] or {}).items()}
    return [f"python_packages.{name}" for name in folders if os.path.realpath(folders[name]) not in at_start]


@contextmanager
def _submitting(executor: object, fn: object, arguments: object, given: _Options) -> Iterator[_Guarded]:
    if not (isinstance(executor, submitit.Executor) and callable(fn)):
        raise NshenvError("submit and map_array take an executor, then a function, then its arguments")
    unknown = listing(name for name in given if name not in _Options.__annotations__)
    if unknown:
        raise NshenvError(f"unknown option {unknown}; give your function keywords with functools.partial")
    options = Options.parse({}, given.get("lock"), given.get("on_drift", "warn"), given.get("ignore", ()))
    included = as_list(given.get("include"))
    excluded = as_list(given.get("exclude"))
    logs = JobPaths.get_first_id_independent_folder(executor.folder)
    folder = Path(os.path.realpath(logs)) / "nshenv"
    code = EnvironmentSnapshotConfig.from_current_environment().snapshot_dir
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    # A job that submits a job hands on its own frozen code.
    if code is None or not frozen.is_snapshot(code):
        code = folder / "snapshots" / name
        snapshot.take(code, given.get("root"), include=included, exclude=excluded, outputs=logs)
    file_list = folder / "submitted" / f"{name}.json"
    # A partial or a `CommandFunction` holds arguments of its own.
    held = [getattr(fn, attribute, None) for attribute in ("args", "keywords", "command")]
    snapshot.write_list(file_list, code, [arguments, *held], excluded)
    # Without this, `git status` in the project would list every file of every snapshot.
    (folder / ".gitignore").write_text("*\n")
    with snapshot.enter(code, chdir=False), clean_env(), environ.replaced({submitted.VARIABLE: None}):
        expected = options.lock
        if expected is None:
            document = capture_document(git_root=code, base_dir=logs)
            rule = Rule(SAME_ON_EVERY_RANK, (*options.rule.ignore, *_added_at_run_time(document)))
            expected = Expectation("what was submitted", document, rule)
        yield _Guarded(folder, code, replace(options, lock=expected, capture={"git_root": code}), file_list)


def submit(
    executor: submitit.Executor, fn: Callable[..., _Result], /, *args: Any, **options: Unpack[_Options]
) -> "submitit.Job[_Result]":
    """`executor.submit(fn, *args)`, on a snapshot of the code as it is now.

    The job fails at once if Python, packages or code are not what was submitted, and later if it reads a
    config or a script that has been edited since. Each attempt is recorded in
    `<executor's folder>/nshenv/<job id>/`. For keyword arguments, use `functools.partial`.

    Options:
        lock: A lock or a record to check the job against, in place of what was submitted.
        on_drift: "warn", "error" or "ignore", for differences between the job's attempts.
        ignore: Kinds and path patterns that may differ.
        root, include, exclude: As for `CodeSnapshot`. The job may read edits to an excluded file.

    Example:
        job = submit(submitit.AutoExecutor("logs"), train, config)
    """
    with _submitting(executor, fn, args, options) as guarded:
        return executor.submit(guarded.around(DelayedSubmission(fn, *args)))


def map_array(
    executor: submitit.Executor,
    fn: Callable[..., _Result],
    /,
    *iterables: Iterable[Any],
    **options: Unpack[_Options],
) -> "list[submitit.Job[_Result]]":
    """`executor.map_array(fn, *iterables)`, with one snapshot for the whole array. See `submit`.

    Example:
        jobs = map_array(submitit.AutoExecutor("logs"), train, [0.1, 0.3])
    """
    calls = [DelayedSubmission(fn, *args) for args in zip(*iterables, strict=False)]
    with _submitting(executor, fn, [call.args for call in calls], options) as guarded:
        return executor.submit_array([guarded.around(call) for call in calls])
