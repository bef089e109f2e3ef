"""The watch: following a run in a thread, and collecting what its logs and its processes tell."""

import ast
import contextlib
import json
import os
import resource
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._code import frozen
from .._observer import log
from .._observer.observer import Observer, observers
from .._probes.inputs import BUDGET_SECONDS, Project, add_hub_entry, as_paths, split_files_of_suffix
from .._probes.interpreter import KnownPython
from .._probes.params import flatten
from .._secrets.redaction import redact
from .._storage.values import Number, last_numbers
from .._system import environ
from .._system.arguments import is_python, paths_named_by
from .._system.errors import describe
from .._system.files import PathLike, read_text
from .._system.time_limit import POLL, deadline_in, in_background, or_warning
from . import preload
from .classify import Category, Classifier, Use, Used
from .hugging_face import hub_entry_of_url, is_cache_being_built
from .logs import Entry, LogFolder
from .processes import Ending, Process, Programs, Role, is_launcher, reads_configs
from .steps import Steps, end_descendants
from .usage import Usage

Paths = PathLike | Iterable[PathLike]

# All in seconds.
_LONGEST_PAUSE = 0.2
_FIRST_SAVE = 60.0
_LONGEST_BETWEEN_SAVES = 1800.0
_WAIT_FOR_RANKS = 10.0
_TIME_TO_DECLARE = 10.0
_TIME_TO_FINISH = 20.0

_MOST_PROCESSES = 2000
"""Past this many, only a Python that runs another program than all before it is kept."""
_MOST_SHARED_VARIABLES = 200
_ENTRIES_BETWEEN_ANSWERS = 200
_USES = {
    log.READ: Use.OPEN,
    log.UPDATED: Use.OPEN,
    log.SOURCE: Use.SOURCE,
    log.EARLIER_SOURCE: Use.SOURCE,
    log.LIBRARY: Use.LIBRARY,
}
_CHANGES = (log.WRITTEN, log.UPDATED, log.MADE, log.MOVED, log.REMOVED)
_START_TIME_FIELD = 19


class WatchedCommand(NamedTuple):
    """The command that a watch follows."""

    argv: list[str]
    cwd: str
    project: Project


def _process_start_ns() -> int:
    """Return when this process started. psutil's answer may be a second early, which is too much here."""
    status = read_text("/proc/self/stat")
    if not status:
        import psutil

        return int(psutil.Process().create_time() * 1e9)
    ticks = int(status.rpartition(")")[2].split()[_START_TIME_FIELD]) + 1
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return int((booted + ticks / os.sysconf("SC_CLK_TCK")) * 1e9)


class Watch:
    """All that is known of a run so far. One thread at a time may use it, and no failure of its own reaches the run."""

    def __init__(self, command: WatchedCommand, run_dir: Path, logs: LogFolder) -> None:
        self.command = command
        self.logs = logs
        self.library = preload.library()
        self.usage = Usage(Classifier((*command.project.folders, command.cwd), str(run_dir), logs.started_ns))
        self.usage.writes.are_all_seen = self.library is not None
        self.programs = Programs()
        self.steps = Steps()
        self.save: Callable[[], None] = lambda: None
        """Is called now and then, and at the end, on the rank that has a record to write."""
        self.may_run: Callable[[Process], bool] = lambda _: True
        """Hears of each new Python process."""
        self.ending: Ending | None = None
        """None while the run goes on, or if it is not known to have ended."""
        self.processes: list[Process] = []
        """The Pythons in which the observer has started."""
        self.unobserved: dict[str, Process] = {}
        """Those that ran the user's code without it, by their script."""
        self.params: dict[str, Any] | None = None
        self.metrics: dict[str, Number] = {}
        """Those that were declared, or that a trainer logged."""
        self.problems: dict[str, str] = {}
        self.joined: dict[str, Any] = {}
        """What a `record_run` or a callback that joined the attempt has said, such as its record."""
        self.peak_memory = 0
        self.standard_input: os.stat_result | None = None
        """The command's, unless it is a file."""
        self.redirected_file: str | None = None
        """The file that is the command's standard input."""
        self.own_start_ns = 0
        """For a watch from within, when its process started."""
        self._running: dict[tuple[str, int], Process] = {}
        self._starting: dict[tuple[str, int], str] = {}
        """The interpreter of each Python whose observer has not been heard from."""
        self._known_programs: set[str] = set()
        self._shared_variables: dict[str, dict[str, str]] = {}
        self._caches_being_built: set[str] = set()
        self._writes = bool(logs.setting.record)
        self._process_id = os.getpid()
        self._stop_observing = contextlib.ExitStack()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def variables(self) -> dict[str, str]:
        """Return the variables by which the watch reaches the processes that are started with them."""
        return self.logs.setting.as_variables(self.library)

    def python_paths(self) -> set[str]:
        """Return the folders from which its Pythons import."""
        known = (process.python for process in self.processes if isinstance(process.python, KnownPython))
        return {os.path.abspath(entry) for python in known for entry in python.description.path}

    def main_process(self) -> Process | None:
        """Return the process that stands for the run, which for a watch from within is this one."""
        if self.own_start_ns:
            return next((process for process in self.processes if process.id == os.getpid()), None)
        return max([*self.processes, *self.unobserved.values()], key=Process.weight, default=None)

    # The notes of Python's observer

    def _variables_in(self, note: dict[str, Any]) -> dict[str, str]:
        """Return a process's variables, which its note gives as a difference from a shared set."""
        if "shared" in note:
            name, entries = note["shared"]
            self._shared_variables[name] = dict(entry.split("=", 1) for entry in entries)
            if len(self._shared_variables) > _MOST_SHARED_VARIABLES:
                del self._shared_variables[next(iter(self._shared_variables))]
        name, added, removed = note["variables"]
        shared = self._shared_variables[name]
        if not added and not removed:
            return shared
        kept = {key: value for key, value in shared.items() if key not in removed}
        return kept | dict(entry.split("=", 1) for entry in added)

    def _add_process(self, key: tuple[str, int], note: dict[str, Any]) -> None:
        usage = self.usage
        process = Process.from_note(note, self._variables_in(note))
        self._starting.pop(key, None)
        self.programs.add_python(key, process)
        usage.classifier.add_python((note["interpreter"][3], note["base_prefix"]), process.variables)
        usage.classifier.add_working_folder(process.cwd)
        snapshot = frozen.snapshot_on(process.variables.get("PYTHONPATH", "").split(os.pathsep))
        if snapshot and str(snapshot) not in usage.writes.snapshots:
            usage.writes.snapshots.append(str(snapshot))
        program = repr((process.python, process.argv[: 2 if process.argv[:1] == ["-m"] else 1]))
        if len(self.processes) < _MOST_PROCESSES or program not in self._known_programs:
            self._known_programs.add(program)
            self.processes.append(process)
            self._running[key] = process
        if not process.has_library and process.role > Role.WORKER:
            for path in paths_named_by(process.argv[1:], process.cwd):
                usage.add_named(path, Use.ARGUMENT)
        may_run = True
        try:
            may_run = self.may_run(process)
        finally:
            if process.is_waiting:
                self.logs.answer(key, may_run)

    def _declare(self, note: dict[str, Any]) -> None:
        if note["params"] is not None:
            self.params = {**(self.params or {}), **json.loads(note["params"])}
        self.problems |= note["problems"]
        self.usage.writes.declared.update(note["outputs"])
        for path in note["inputs"]:
            if "://" in path:
                self.usage.unseen.add(f"its input {redact(path)} is a URL, which has no digest")
            else:
                self.usage.add_named(path, Use.DECLARATION)

    def _take_note(self, key: tuple[str, int], note: dict[str, Any]) -> None:
        self.peak_memory = max(self.peak_memory, note.get("peak_memory", 0))
        for name, text in note.get("metrics", {}).items():
            self.metrics |= last_numbers({name: int(text) if text.lstrip("-").isdigit() else float(text)})
        if "process" in note:
            self._add_process(key, note)
        elif "outputs" in note:
            self._declare(note)
        elif "marked" in note:
            self.steps.add(key[1], note)
        elif "stops" in note and not self.own_start_ns:
            end_descendants()
        elif "hub" in note:
            for entry in filter(None, map(hub_entry_of_url, note["hub"])):
                add_hub_entry(self.usage.hub, *entry)
        elif "joined" in note:
            # A later one does not take back a refusal.
            self.joined = self.joined | {name: value for name, value in note.items() if value}
        elif "update" in note and key in self._running:
            vars(self._running[key]).update(note["update"])

    # The entries on files and programs

    def _take_use(self, entry: Entry, tool: str | None) -> None:
        use = _USES[entry.kind]
        if use is Use.OPEN and self._caches_being_built:
            use = Use.FOR_CACHE
        if tool and entry.kind == log.READ and reads_configs(tool) and "-packages/" not in entry.text:
            tool = None
        used = Used.logged(entry, use, tool)
        if entry.kind == log.EARLIER_SOURCE and self.own_start_ns < used.modified_ns:
            used.result = "it was edited after the process started, and loaded before the watch began"
            used.needs_digest = False
        category = self.usage.add(used)
        process = self._running.get(entry.process)
        if process and use is Use.SOURCE:
            process.has_sources = process.has_sources or category is Category.SOURCE
            process.package_files += category is Category.PACKAGE
        # The observer starts before any of the user's code, unless Python was told to ignore its variables.
        if (
            category is Category.SOURCE
            and entry.process in self._starting
            and self.logs.is_own(entry.process[0])
        ):
            python = self._starting.pop(entry.process)
            command = self.command.argv if is_python(self.command.argv[0]) else [python, used.path]
            process = Process(command, self.command.cwd, python, dict(os.environ), has_sources=True)
            self.unobserved.setdefault(used.path, process)

    def _take_change(self, entry: Entry) -> None:
        if entry.kind == log.REMOVED or not self.usage.classifier.by_place(entry.text):
            self.usage.writes.add(entry)
        if entry.kind == log.MADE and is_cache_being_built(entry.text):
            self._caches_being_built.add(entry.text)
        elif entry.kind in (log.MOVED, log.MADE):
            self._caches_being_built.discard(f"{entry.text}.incomplete")

    def _take_entry(self, entry: Entry) -> None:
        tool = self.programs.tool_of(entry.process)
        if entry.kind == log.NOTE:
            if self.logs.is_own(entry.process[0]):
                text = log.unseal(bytes.fromhex(entry.text), self.logs.setting.key).decode()
                self._take_note(entry.process, ast.literal_eval(text))
        elif entry.kind == log.MISSED:
            self.usage.unseen.add(entry.text)
        elif entry.kind == log.PROCESS:
            self.programs.add_process(entry)
            self._running.pop(entry.process, None)
            self._starting.pop(entry.process, None)
            if entry.changed_ns:
                self._starting[entry.process] = entry.text
        elif entry.kind == log.LISTED and not tool:
            self.usage.add_listed(entry.text)
        elif entry.kind == log.EXECUTED:
            self.add_program(entry.text, tool)
        # An empty file that is opened for an update has just been made.
        elif entry.kind in _USES and (entry.size or entry.kind != log.UPDATED):
            self._take_use(entry, tool)
        if entry.kind in _CHANGES and not tool:
            self._take_change(entry)

    def add_program(self, name: str, tool: str | None = None) -> None:
        """Note a program that is being started, by the command or by a tool of it."""
        path = os.path.abspath(shutil.which(name) or name)
        if os.path.isfile(path):
            self.programs.add_start(path, tool)
            if not is_launcher(path):
                self.usage.add(Used.of(path, Use.OPEN, os.stat(path)))

    def _enough(self) -> Iterator[str]:
        """Yield where the processes need log no more, as `log.ENOUGH` spells it."""
        for data_set in self.usage.classifier.data_sets:
            folder, suffix = split_files_of_suffix(data_set)
            yield f"R{folder}/" if suffix is None else f"R{folder}/*{suffix.removeprefix('other')}"
        for folder in self.usage.writes.crowded:
            yield f"W{folder}/"
            if folder in self.usage.writes.made_folders:
                yield f"R{folder}/"

    def _read_logs(self) -> bool:
        """Take in what was logged since the last call. Return whether there was anything."""
        count = 0
        for count, entry in enumerate(self.logs.new_entries(), 1):
            try:
                self._take_entry(entry)
            except Exception as error:
                self.usage.unseen.add(f"a log's entry could not be used ({type(error).__name__})")
            if count % _ENTRIES_BETWEEN_ANSWERS == 0:
                self.logs.say_enough(self._enough())
        self.usage.take_digests()
        self.logs.say_enough(self._enough())
        return count > 0

    # Following

    def _carefully(self, step: Callable[[], object]) -> object:
        """Return what a step returns. If it fails, the record says so."""
        try:
            return step()
        except Exception as error:
            self.usage.unseen.add(f"watching failed: {describe(error)[:200]}")
            return None

    def _follow(self, first_step: Callable[[], object]) -> None:
        """Read the logs often while they grow, and save ever more seldom."""
        began = time.monotonic()
        self._carefully(first_step)
        pause = POLL
        next_save = began + _FIRST_SAVE
        while not self._stopping.wait(pause):
            before = time.monotonic()
            joined = self.joined
            has_news = self._carefully(self._read_logs)
            now = time.monotonic()
            # A thousand ranks' logs take a while even to list.
            pause = POLL if has_news else max(min(1.1 * pause, _LONGEST_PAUSE), min(20 * (now - before), 10))
            if now >= next_save or self.joined is not joined:
                self._carefully(self.save)
                next_save = now + min(now - began, _LONGEST_BETWEEN_SAVES)

    def start(self, first_step: Callable[[], object] = lambda: None) -> None:
        """Begin to follow the logs. `first_step` is work that need not delay the command."""
        if self._writes or self.logs.is_gated:
            self._thread = in_background(lambda: self._follow(first_step), or_now=False)
        if self._thread is None:
            self.logs.open_gate()  # Nobody would answer.

    def start_from_within(self) -> None:
        """Begin to observe this process, and those that it starts."""
        self.own_start_ns = _process_start_ns()
        self.usage.writes.are_all_seen = False
        try:
            observer = Observer(self.logs.setting, False, self.command.argv, self.command.cwd)
        except OSError as error:
            if error.errno is None:
                raise  # It is a signal handler's.
            self.usage.unseen.add(f"its log could not be written ({error.strerror})")
        else:
            self._stop_observing.callback(observer.stop)
            observer.add_loaded_modules()
        self._stop_observing.enter_context(environ.replaced(self.variables()))
        self.start()

    def _save_last(self, ending: Ending | None, last_step: Callable[[], object]) -> None:
        if self._thread:
            self._thread.join()
        if not self._writes:
            return
        watched = 1 + self.logs.await_other_ranks(_WAIT_FOR_RANKS if ending and not ending.exit_code else 0)
        size = self.logs.ranks.size
        if watched < size:
            self.usage.unseen.add(f"only {watched} of its {size} ranks were watched to their end")
        self._carefully(last_step)
        self._carefully(self._read_logs)
        if not self.logs.is_whole():
            cause = "as when the disk is full or the run deletes its own folder"
            self.usage.unseen.add(f"a process could not write to the watch's log, {cause}")
        # A killed process has not told its own peak. Each child's begins at that of its parent, which is ours.
        largest, own = (
            resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_CHILDREN, resource.RUSAGE_SELF)
        )
        if self.library and not self.own_start_ns and largest > own:
            self.peak_memory = max(self.peak_memory, largest << 10)
        self.usage.add_only_listed(self.python_paths())
        self.usage.hasher.finish(BUDGET_SECONDS)
        self.ending = ending
        self.save()

    def finish(self, ending: Ending | None, last_step: Callable[[], object] = lambda: None) -> None:
        """Complete the record, and remove the logs. With no `ending`, the record says that the run did not end."""
        if os.getpid() != self._process_id:
            return  # This process was forked meanwhile.
        self._stop_observing.close()
        self._stopping.set()
        try:
            failure = "The run's record could not be completed"
            or_warning(failure, deadline_in(_TIME_TO_FINISH), lambda: self._save_last(ending, last_step))
        finally:
            self.usage.hasher.finish(0)
            or_warning("The watch's logs could not be removed", deadline_in(0), self.logs.close)


def declare(
    params: object = None, inputs: Paths = (), outputs: Paths = (), metrics: Mapping[str, Any] | None = None
) -> None:
    """Add to the watch that is under way, be it `nshenv run` or `nshenv.watch`. With none, do nothing.

    Args:
        params: Hyperparameters, as for a capture. A later value replaces an earlier one of the same key.
        inputs: Files and folders that the run reads, such as those that only a static program opens.
        outputs: Files and folders whose digests are taken when the run ends.
        metrics: Numbers, or tensors of one number, by name. A later value replaces an earlier one.

    Example:
        nshenv.declare(params={"lr": 0.1}, metrics={"loss": loss})
    """
    for observer in observers() if metrics else ():
        observer.carefully(observer.add_metrics, metrics)
    if not observers() or (params is None and not inputs and not outputs):
        return

    def read() -> dict[str, object]:
        values, failures = ({}, {}) if params is None else flatten(params)
        return {
            "params": None if params is None else json.dumps(values),
            "problems": {f"params.{key}": describe(error) for key, error in failures.items()},
            "inputs": as_paths(inputs),
            "outputs": as_paths(outputs),
        }

    note = or_warning("What was declared is not recorded", deadline_in(_TIME_TO_DECLARE), read)
    for observer in observers():
        if note:
            observer.note(**note)
        else:
            observer.carefully(observer.log.write, log.MISSED, "a declaration could not be read")
