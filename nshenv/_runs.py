"""One record for each attempt of a run, and the drift between attempts."""

import contextlib
import inspect
import itertools
import logging
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from ._compare.diff import blind_spots, compare
from ._compare.gate import Gate, MismatchError
from ._compare.sources import REFUSED_SUFFIX, Source
from ._reproduce import export
from ._reproduce.patch import Limits, beside
from ._reproduce.record_patch import code_rule_of, patch_or_warning
from ._sections import launcher
from ._sections.markers import Kind
from ._sections.root import EnvironmentConfig
from ._sections.selection import Selection, Terms
from ._sections.snapshot import live_code_warnings
from ._storage.load import load
from ._storage.save import save
from ._system import environ
from ._system.code_rule import EXPORT_HEADER, FROZEN_REQUIREMENTS
from ._system.errors import NshenvError, describe
from ._system.files import AlreadyExistsError, PathLike, write_atomically
from ._system.text import listing, printable
from .cluster._gather import process_group

OnDrift = Literal["warn", "error", "ignore"]
DEFAULT_FILENAME = "environment.json"
_INSTALLED = ("packages", "python")
SAME_ON_EVERY_RANK = ("code", *_INSTALLED)
_SIGNIFICANT = tuple(kind.value for kind in Kind if kind.is_significant)
_MOST_ATTEMPTS_BACK = 10

_log = logging.getLogger("nshenv")


def check_capture_options(options: Mapping[str, Any]) -> None:
    """A misspelt option must fail at once, not cost the record when the job has started."""
    known = inspect.signature(EnvironmentConfig.from_current_environment).parameters
    if unknown := [name for name in options if name not in known]:
        raise NshenvError(f"unknown option {listing(unknown)}; those of a capture are {', '.join(known)}")


def warn(what: str, error: Exception) -> None:
    _log.warning("%s", printable(f"{what}: {describe(error)}"))


@dataclass(frozen=True)
class Policy:
    """What may stop an attempt."""

    on_drift: OnDrift = "warn"
    ignore: Terms = ()
    gate: Gate | None = None

    def __post_init__(self) -> None:
        if self.on_drift not in get_args(OnDrift):
            raise NshenvError(f'on_drift is {self.on_drift!r}; it must be "warn", "error" or "ignore"')
        object.__setattr__(self, "ignore", Selection.parse(EnvironmentConfig, (), self.ignore).ignore)

    @classmethod
    def of(cls, lock: Source | None, on_drift: OnDrift, ignore: Terms) -> "Policy":
        return cls(on_drift, ignore, None if lock is None else Gate.open(lock))

    def judge(
        self,
        nodes: Sequence[EnvironmentConfig],
        earlier: Iterable[EnvironmentConfig],
        kinds: Sequence[str] = _SIGNIFICANT,
    ) -> MismatchError | None:
        """The error that must stop this attempt, if any.

        The first node's record is the attempt's own. `earlier` has the accepted attempts, newest first.
        """
        try:
            if self.gate:
                for record in nodes:
                    self.gate.enforce(record)
            if self.on_drift != "ignore":
                self._refuse_drift(nodes, earlier, kinds)
        except MismatchError as error:
            return error
        return None

    def _refuse_drift(
        self, nodes: Sequence[EnvironmentConfig], earlier: Iterable[EnvironmentConfig], kinds: Sequence[str]
    ) -> None:
        now, selection = nodes[0], self._selection(kinds)
        for number, before in enumerate(itertools.islice(earlier, _MOST_ATTEMPTS_BACK)):
            gaps = blind_spots(before, selection)
            if lost := listing(path for path in blind_spots(now, selection) if path not in gaps):
                _log.warning("Drift cannot be measured for %s, which this attempt could not read", lost)
            self._hold(
                before, now, ["an earlier attempt" if number else "the attempt before", "this one"], selection
            )
            # Under "warn", that the nodes differ is warning enough.
            if self.on_drift == "error" and not number:
                for index, node in enumerate(nodes[1:], 1):
                    self._hold(
                        before, node, ["the attempt before", f"node {index}"], self._selection(_INSTALLED)
                    )
            if not gaps:
                return
            # What that attempt could not read is compared with the last one that could.
            selection = Selection(tuple(gaps), selection.ignore)

    def _selection(self, kinds: Sequence[str]) -> Selection:
        return Selection((), (*self.ignore, *(kind.value for kind in Kind if kind.value not in kinds)))

    def _hold(
        self, before: EnvironmentConfig, now: EnvironmentConfig, labels: list[str], selection: Selection
    ) -> None:
        if not (drift := compare([before, now], labels, selection)):
            return
        message = f"The run's environment has drifted. {drift}"
        if any(change.path == "git.changes_sha256" for change in drift.changes):
            message += f"\n  Uncommitted now: {listing(_uncommitted(before, now), 8) or 'nothing'}"
        if self.on_drift == "error":
            raise MismatchError(f'{message}\nTo accept this, run once with on_drift="warn".', drift)
        _log.warning("%s", message)


def _uncommitted(before: EnvironmentConfig, now: EnvironmentConfig) -> list[str]:
    """The files behind a change of the digest, as far as the records tell: the newly listed ones first."""
    if now.git is None or now.git.root is None:
        return []
    new_code = filter(code_rule_of(now, now.git.root).is_code, now.git.untracked_files or ())
    git = before.git
    old = set() if git is None else {*(git.changed_files or ()), *(git.untracked_files or ())}
    return sorted([*(now.git.changed_files or ()), *new_code], key=old.__contains__)


class History:
    """The attempts in a run's directory: `environment.json`, `environment_v1.json` and so on."""

    def __init__(self, folder: PathLike, filename: str = DEFAULT_FILENAME) -> None:
        if os.path.basename(filename) != filename or not filename.endswith(".json"):
            raise NshenvError(f"filename is {filename!r}; it must be a plain name that ends with .json")
        self._is_remote = "://" in os.fspath(folder)
        self.folder, self._stem = Path(os.path.abspath(folder)), filename.removesuffix(".json")

    def _file(self, number: int, stem: str | None = None, suffix: str = ".json") -> Path:
        return self.folder / f"{stem or self._stem}{f'_v{number}' if number else ''}{suffix}"

    def _numbers(self) -> list[int]:
        pattern = re.compile(re.escape(self._stem) + r"(?:_v([0-9]{1,9}))?\.json")
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        return sorted(int(match[1] or 0) for match in map(pattern.fullmatch, names) if match)

    def accepted(self) -> Iterator[EnvironmentConfig]:
        """The attempts that were allowed to run and can be read, newest first."""
        try:
            for file in map(self._file, reversed(self._numbers())):
                try:
                    if not file.with_suffix(REFUSED_SUFFIX).exists():
                        yield load(file)
                except NshenvError as error:
                    warn("An earlier record is passed over", error)
        except OSError as error:
            warn("Earlier records cannot be read", error)

    def _claim(self, requirements: bytes) -> Path:
        """Whoever creates the requirements file owns its number."""
        number = max(self._numbers(), default=-1)
        while True:
            record = self._file(number := number + 1)
            if not (os.path.lexists(beside(record)) or os.path.lexists(record.with_suffix(REFUSED_SUFFIX))):
                try:
                    write_atomically(self._file(number, FROZEN_REQUIREMENTS, ".txt"), requirements)
                    return record
                except AlreadyExistsError:
                    continue

    def add(self, record: EnvironmentConfig, patch: bytes | None, refusal: Exception | None) -> None:
        """Write an attempt's files. A failure is a warning."""
        for warning in live_code_warnings(record.problems):
            _log.warning("%s", printable(f"In this run, {warning}"))
        if self._is_remote:
            _log.warning("The run's directory is a URL, and nshenv writes its files to local folders only")
            return
        try:
            requirements = export.as_requirements(record).text
        except Exception as error:
            warn("The requirements could not be listed", error)
            requirements = f"{EXPORT_HEADER}. The packages could not be listed; see the record.\n"
        try:
            file = self._claim(requirements.encode())
            # The record comes last, so that whoever sees it sees its patch and its verdict too.
            if refusal:
                write_atomically(file.with_suffix(REFUSED_SUFFIX), f"{refusal}\n".encode())
            if patch:
                write_atomically(beside(file), patch)
            save(record, file)
        except Exception as error:
            warn("The run goes on without its environment record", error)


def _step_of(record: EnvironmentConfig) -> tuple[object, ...] | None:
    job, restarts = record.slurm, getattr(record.launcher, "restart_count", None)
    if job is None or job.step_id is None:
        return None
    return job.raw_job_id, job.restart_count, job.step_id, restarts


def _launch_time() -> float:
    """When this rank began, which for a wrapper script is before Python did."""
    import psutil

    began, rank = time.time(), environ.text("RANK")
    with contextlib.suppress(psutil.Error, OSError):
        began = (own := psutil.Process()).create_time()
        for parent in itertools.takewhile(
            lambda item: rank and item.environ().get("RANK") == rank, own.parents()
        ):
            began = parent.create_time()
    return began


def _is_this_attempt(saved: EnvironmentConfig, own: EnvironmentConfig) -> bool:
    """Whether rank 0 saved it within this SLURM step, or since this rank began."""
    if (step := _step_of(own)) and step == _step_of(saved):
        return True
    return saved.captured_at is not None and saved.captured_at.timestamp() >= _launch_time()


def record_attempt(
    record: EnvironmentConfig, history: History, policy: Policy, limits: Limits | None, *, writes: bool
) -> None:
    if writes:
        refusal = policy.judge([record], history.accepted())
        history.add(record, patch_or_warning(record, limits) if limits else None, refusal)
    else:
        earlier = list(itertools.islice(history.accepted(), 2)) if policy.on_drift == "error" else []
        if earlier and _is_this_attempt(earlier[0], record):
            # Rank 0 has accepted the code, and may since have written files that count as code.
            refusal = policy.judge([record], earlier[1:], _INSTALLED)
        else:
            refusal = policy.judge([record], earlier, SAME_ON_EVERY_RANK)
    if refusal:
        raise refusal


def _own_rank() -> int:
    if distributed := process_group():
        return int(distributed.get_rank())
    try:
        # Lightning's launcher and submitit's local one set no RANK. Only whether this is rank 0 matters.
        others = map(environ.integer, ("LOCAL_RANK", "NODE_RANK", "SUBMITIT_LOCAL_GLOBALRANK"))
        return launcher.rank() or next(filter(None, others), 0)
    except NshenvError:
        return 0


def record_run(
    run_dir: PathLike,
    *,
    lock: Source | None = None,
    on_drift: OnDrift = "warn",
    ignore: Terms = (),
    filename: str = DEFAULT_FILENAME,
    patch: bool = True,
    max_file_size: int = Limits.untracked_file,
    max_patch_size: int = Limits.patch,
    rank: int | None = None,
    **options: Any,
) -> EnvironmentConfig | None:
    """Record this attempt of a run, and hold it against the attempt before and against `lock`.

    Call it on every rank or on rank 0 alone; it is no collective. Rank 0 writes and gets the record,
    and the others get None. It raises only for a broken lock, or for drift under `on_drift="error"`.

    Args:
        ignore: Kinds and path patterns that do not count as drift.
        max_file_size: The largest untracked file in the patch, in bytes.
        max_patch_size: The largest patch, in bytes.
        rank: This process's rank, if neither a process group nor a launcher tells it.
        options: Passed to `EnvironmentConfig.from_current_environment`, such as `model` or `seed`.
    """
    check_capture_options(options)
    run_dir = os.path.expanduser(run_dir)
    history, policy = History(run_dir, filename), Policy.of(lock, on_drift, ignore)
    writes = (_own_rank() if rank is None else int(rank)) == 0
    if not writes and policy.gate is None and on_drift != "error":
        return None
    record = EnvironmentConfig.from_current_environment(**{"base_dir": run_dir, **options})
    record_attempt(
        record, history, policy, Limits(max_file_size, max_patch_size) if patch else None, writes=writes
    )
    return record if writes else None
