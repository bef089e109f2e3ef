"""Putting what a watch collected into the attempt's record."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from typing import Any

from .._model import capture
from .._model.document import Document, edited, value_at
from .._model.markers import Kind
from .._model.types import moment_text
from .._probes.inputs import BUDGET_SECONDS, Budget, Digest, Project, input_entry
from .._probes.metadata import local_path
from .._probes.params import THE_REST
from .._probes.torch import blas_among
from .._secrets.redaction import mask_within, redact, redact_arguments, secrets_in
from .._sections.table import FIELDS
from .._system.text import encodable, listing
from .._system.time_limit import deadline_in
from .arguments import Arguments
from .classify import PACKAGE_FILE, Place, Used, ancestors, is_within, outermost
from .launch import Watch, WatchedCommand
from .processes import Ending, Process, Role
from .usage import FOUND_OPEN, DigestOrReason, digest_or_reason

_NOT_ENDED = "it did not end"
_MAX_ERROR = 500
_MOST_INPUTS = 1000
_MOST_SOURCES = 3000
_MOST_WRITTEN = 1000
_MOST_FOLDERS = 100


def project_of(document: Document) -> Project:
    """Return the folders from which a record's paths are relative."""
    root = value_at(document, "git", "root")
    if not root or not os.path.exists(root):
        return Project((os.getcwd(),))
    with capture.join():
        return Project.find(root)


def started(
    document: Document, command: WatchedCommand, main: Process | None, world_size: int | None
) -> Document:
    """Return a record as it is when its watch begins."""
    arguments = Arguments(command.project, document.get("base_dir"))
    run: dict[str, Any] = dict.fromkeys(FIELDS.top["run"].inner or ())
    run.update(
        command=redact_arguments(command.argv),
        cwd=command.cwd,
        started_at=moment_text(datetime.now(timezone.utc)),
        arguments=arguments.of_run(command.argv, command.cwd, main, ()),
        interpreter_flags=main.flags if main else None,
        world_size=world_size,
        unseen=[_NOT_ENDED],
    )
    later = [f"run.{name}" for name, value in run.items() if value is None]
    return edited(document, {"run": encodable(run)}, now_known=["run"], not_recorded=later)


def _digest_of_all(items: object) -> str:
    return hashlib.sha256(ascii(items).encode()).hexdigest()


def _with_rest_as_one(inputs: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return no more inputs than a record lists, folders first, and one entry for all the others."""
    items = sorted(inputs.items(), key=lambda item: (item[1]["type"] == "file", item[0]))
    listed = dict(items[:_MOST_INPUTS])
    rest = [(name, fields["sha256"], fields["sample_sha256"]) for name, fields in items[_MOST_INPUTS:]]
    if rest:
        listed[THE_REST] = input_entry(Digest("rest", None, len(rest), _digest_of_all(rest)), "open")
    return listed


class Report:
    """The fields that one watch's findings come to, and what could not be known of them."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._usage = watch.usage
        self._places = watch.usage.places
        self._writes = watch.usage.writes
        self._project = Project((*self._writes.snapshots, *watch.command.project.folders))
        self._main = watch.main_process()
        processes = [*watch.processes.values(), *watch.unobserved.values()]
        self._processes = sorted(processes, key=lambda process: process.started)
        self._secrets = secrets_in([os.environ, *(process.variables for process in processes)])
        self._sources = self._not_produced(self._usage.sources)
        self._reads = self._not_produced(self._usage.reads)
        self._problems = dict(watch.problems)
        self._not_recorded: list[str] = []

    def _not_produced(self, files: Mapping[str, Used]) -> dict[str, Used]:
        return {path: used for path, used in files.items() if not self._writes.produced(used)}

    def _name_of(self, path: str) -> str:
        match = PACKAGE_FILE.fullmatch(path)
        name = f"site-packages/{match['within']}" if match else self._project.name_of(path)
        return str(mask_within(name, self._secrets))

    def _digests(self, field: str, results: Mapping[str, DigestOrReason]) -> dict[str, str]:
        """Return the digests that could be taken, by name. Each other one is a problem."""
        known = []
        for name, result in sorted(results.items()):
            if isinstance(result, str):
                self._problems[f"run.{field}.{name}"] = result
            elif result.type == "missing":
                known.append((name, "missing"))
            else:
                known.append((name, result.sha256 or f"inexact:{result.sample_sha256}"))
        if len(known) > _MOST_SOURCES:
            known[_MOST_SOURCES:] = [(THE_REST, _digest_of_all(known[_MOST_SOURCES:]))]
        return dict(known)

    # What the run used

    def _source_digests(self) -> dict[str, str]:
        """Return the digest of each source that the run did not itself write, and of a notebook's cells."""
        results = {self._name_of(path): used.result for path, used in self._sources.items()}
        cells = (cell for process in self._watch.processes.values() for cell in process.cells)
        for number, cell in enumerate(cells, 1):
            results[f"<cell {number}>"] = Digest("file", sha256=hashlib.sha256(os.fsencode(cell)).hexdigest())
        return self._digests("sources", results)

    def _library_digests(self) -> dict[str, str]:
        """Return the digest of each of the user's shared libraries that is no Python module."""
        modules = {os.path.realpath(path) for path in self._usage.sources}
        loaded = self._not_produced(self._usage.libraries)
        results = {os.path.basename(path): loaded[path].result for path in loaded if path not in modules}
        return self._digests("libraries", results)

    def _is_input(self, used: Used) -> bool:
        if used.found_by == "declaration" or used.path in self._usage.data_sets:
            return True
        if used.found_by == "argument" and self._writes.touched(used.path):
            return False
        # An argument may have been looked at before its interpreter's folders were known.
        return self._places.place_of(used.path) is Place.USER and used.path not in self._usage.sources

    def _inputs(self, declared: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Return the declared inputs and those that the watch found, without what an enclosing one covers."""
        # The system names an open file by its real path, which the run may have reached through a link.
        reads = self._usage.reads
        opened = {os.path.realpath(path) for path in reads if reads[path].found_by != FOUND_OPEN}
        found = {}
        is_exact = {}
        for path, used in (self._usage.folders | self._reads).items():
            if not (used.found_by == FOUND_OPEN and path in opened) and self._is_input(used):
                found[path] = used
                is_exact[path] = isinstance(used.result, Digest) and used.result.is_exact
        for name, fields in declared.items():
            is_exact[self._project.path_of(name)] = bool(fields.get("is_exact"))

        inputs = {name: input_entry(digest, "open") for name, digest in self._usage.hub.items()}
        for path, used in sorted(found.items()):
            above = [is_exact[folder] for folder in ancestors(path) if folder in is_exact]
            is_covered = any(above) or (above and path in self._usage.data_sets)
            name = self._name_of(path)
            if name in declared or (is_covered and used.found_by != "declaration"):
                continue
            if isinstance(used.result, Digest):
                inputs[name] = input_entry(used.result, used.found_by)
            else:
                self._problems[f"inputs.{name}"] = used.result
                inputs[name] = dict.fromkeys(FIELDS.top["inputs"].inner or ()) | {"found_by": used.found_by}

        inputs = _with_rest_as_one(inputs)
        inexact = [f"{name}.sha256" for name in inputs if inputs[name]["is_exact"] is False]
        secret = set(map(self._name_of, self._usage.secret_files)).difference(inputs, declared)
        self._not_recorded += [f"inputs.{name}" for name in (*inexact, *secret)]
        return dict(sorted({**inputs, **declared}.items()))

    def _packages(self, document: Document) -> list[str]:
        """Return the packages that were used. One that lists no files cannot be shown to be unused."""
        used = set(self._usage.packages.used)
        # A snapshot's files stand for those of its checkout.
        names = map(self._project.name_of, self._sources)
        sources = [os.path.realpath(self._project.path_of(name)) for name in names]
        for name, package in (document.get("python_packages") or {}).items():
            folder = local_path(package.get("url")) if package.get("editable") else None
            if folder:
                real_folder = os.path.realpath(folder)
                is_used = any(is_within(path, real_folder) for path in sources)
            else:
                is_used = package.get("build") is None
            if is_used:
                used.add(name)
        return sorted(used)

    # What the run wrote

    def _left_behind(self, paths: Iterable[str]) -> list[str]:
        """Return those of some paths that are the user's and still there, but none in a folder of `tempfile`'s."""
        left = []
        for path in sorted(paths):
            folder = os.path.dirname(path)
            is_scratch = self._places.is_temporary(folder) and not self._places.is_broad(folder)
            if self._places.place_of(path) is Place.USER and not is_scratch and os.path.lexists(path):
                left.append(path)
        return left

    def _written_paths(self) -> list[str]:
        """Return the outermost folders that the run made, and the files that it wrote outside those."""
        made = self._writes.made_folders
        files = [path for path in self._writes.files if made.isdisjoint(ancestors(path))]
        paths = self._left_behind(outermost(made)) + self._left_behind(files)
        return sorted(map(self._name_of, paths[:_MOST_WRITTEN]))

    def _written_folders(self) -> list[str]:
        """Return the outermost folders that the run wrote to and left behind."""
        places = self._places
        own = (self._writes.made_folders | self._writes.outputs).difference(self._writes.snapshots)
        left = self._left_behind(outermost(own).union(self._writes.folders))
        folders = [folder for folder in left if os.path.isdir(folder) and not places.is_temporary(folder)]
        enclosing = {folder for folder in folders if not places.is_broad(folder)}
        names = [self._name_of(folder) for folder in folders if enclosing.isdisjoint(ancestors(folder))]
        return sorted(names, key=lambda name: (not os.path.isabs(name), name))[:_MOST_FOLDERS]

    def _expected_folders(self) -> list[str]:
        """Return the folders that the run wrote into and found there, which a rerun must provide."""
        made = self._writes.made_folders
        parents = {*self._writes.folders, *map(os.path.dirname, made | self._writes.outputs)}
        found_there = self._left_behind(path for path in parents if made.isdisjoint((path, *ancestors(path))))
        names = [self._name_of(folder) for folder in found_there if not self._places.is_broad(folder)]
        return sorted(names)[:_MOST_FOLDERS]

    def _written_outside(self) -> list[str]:
        """Return where the run's files lie outside the project, also if a link in the project leads there."""
        real_paths = map(os.path.realpath, self._writes.files)
        outside = (path for path in real_paths if not is_within(path, *self._project.folders))
        paths = set(self._left_behind(outside))
        while len(paths) > _MOST_FOLDERS:
            paths = set(map(os.path.dirname, paths))
        return sorted(paths)

    def _is_output(self, path: str) -> bool:
        """Return whether a path is where the run writes, and holds nothing that it read."""
        opened = [file for file, used in self._reads.items() if used.found_by != "argument"]
        if any(is_within(file, path) for file in (*opened, *self._usage.data_sets, *self._sources)):
            return False
        return self._writes.touched(path)

    # How it ran

    def _torch_fields(self) -> dict[str, Any]:
        """Return the main process's seed and switches; if it set no seed, those of a worker that did."""
        state = self._main.torch if self._main else None
        if state is None or state["seed"] is None:
            others = [process.torch for process in self._processes if process.role is Role.WORKER]
            others += [process.forked_torch for process in self._processes]
            seeded = [other for other in others if other and other["seed"] is not None]
            state = min(seeded, key=lambda other: other["seed"]) if seeded else state
        if state is None:
            return {}
        fields = {"torch_seed": state["seed"], "torch_switches": state["switches"]}
        if state["seed"] is None:
            self._not_recorded.append("run.torch_seed")
        if state["seed"] is not None or (self._main and self._main.has_ended):
            fields["is_torch_seeded"] = state["seed"] is not None
        if "num_threads" not in state["switches"]:
            self._not_recorded.append("run.torch_switches.num_threads")
        return fields

    def _ending_fields(self, ending: Ending) -> dict[str, Any]:
        errors = sorted(item.error for item in self._processes if item.error and item.role is not Role.TOOL)
        error = ending.error or (errors[0][1:] if errors and ending.exit_code else None)
        last_line = None
        if error:
            lines = redact(error[1], self._secrets).strip().splitlines()
            last_line = (f"{error[0]}: {lines[-1].strip()}" if lines else error[0])[:_MAX_ERROR]
        # The outputs get some time even if the inputs have taken all of it.
        budget = Budget(max(self._usage.hasher.end, deadline_in(BUDGET_SECONDS / 5)))
        paths = sorted(self._writes.outputs)
        outputs = {self._name_of(path): digest_or_reason(path, budget) for path in paths}
        return {
            "ended_at": moment_text(datetime.now(timezone.utc)),
            "exit_code": ending.exit_code,
            "error": last_line,
            "uncaught_errors": sorted({name for _, name, _ in errors}),
            "outputs": self._digests("outputs", outputs),
        }

    def _unseen(self) -> list[str]:
        """Return the reasons why the watch is known to have missed something."""
        reasons = sorted(self._usage.unseen)
        if self._watch.ending is None:
            reasons.append(_NOT_ENDED)

        escaped = set()
        for process in self._watch.unobserved.values():
            program = process.argv[:2] if process.argv[0] == "-m" else process.argv[:1]
            escaped.add(" ".join(redact_arguments(program)))
        if escaped:
            cause = "PYTHONPATH was replaced, or -I, -E or -S was given"
            reasons.append(f"Python ran {listing(sorted(escaped), 3)} unobserved: {cause}")
        elif not any(process.role > Role.TOOL for process in self._processes):
            reasons.append("no Python process of the run was observed")

        main = self._main
        if main and (main.argv[:1] in ([], ["-"]) or (main.is_piped and self._usage.may_read_standard_input)):
            reasons.append("it may have read from standard input, which has no digest")

        pythons = {item.python for item in self._processes if item.role is Role.PROGRAM and item.has_sources}
        if len(set(map(os.path.dirname, pythons))) > 1:
            names = listing(sorted(pythons), 3)
            reasons.append(f"it ran under several interpreters, of which one is described: {names}")
        return reasons

    def _run_fields(self, document: Document) -> dict[str, Any]:
        watch = self._watch
        main = self._main
        arguments = Arguments(self._project, document.get("base_dir"), self._is_output)
        fields = {
            "arguments": arguments.of_run(watch.command.argv, watch.command.cwd, main, self._processes),
            "sources": self._source_digests(),
            "packages": self._packages(document),
            "edited_files": self._digests("edited_files", self._usage.packages.edited),
            "libraries": self._library_digests(),
            "system_libraries": sorted(self._usage.system_libraries),
            "written_paths": self._written_paths(),
            "written_folders": self._written_folders(),
            "expected_folders": self._expected_folders(),
            "written_outside": self._written_outside(),
            "peak_memory": watch.peak_memory or None,
            "unseen": self._unseen(),
            **self._torch_fields(),
        }
        if main:
            fields["interpreter_flags"] = main.flags
            fields["variables"] = arguments.variables(self._usage.variable_names, main.variables, main.cwd)
        if watch.ending:
            fields |= self._ending_fields(watch.ending)
        return dict(mask_within(encodable(fields), self._secrets))

    def _with_late_facts(self, document: Document, switches: dict[str, Any]) -> Document:
        """Return a record with the torch switches and the BLAS that its capture came too early for."""
        unknown = document.get("not_recorded") or ()
        late = {name: value for name, value in switches.items() if f"torch.{name}" in unknown}
        if late and document.get("torch"):
            known = [f"torch.{name}" for name in late]
            document = edited(document, {"torch": document["torch"] | late}, now_known=known)
        if document.get("hardware") and self._main and self._main.has_ended:
            usage = self._usage
            blas = blas_among((*usage.package_libraries, *usage.system_libraries, *usage.libraries))
            hardware = document["hardware"] | {"blas": blas}
            document = edited(document, {"hardware": hardware}, now_known=["hardware.blas"])
        return document

    def complete(self, document: Document) -> Document:
        """Return a record that `started` gave, with all that is known of its run."""
        fields = self._run_fields(document)
        values = {"run": document["run"] | fields, "inputs": self._inputs(document.get("inputs") or {})}
        if self._watch.params is not None:
            values["params"] = dict(sorted(((document.get("params") or {}) | self._watch.params).items()))
        if not any(process.role > Role.TOOL for process in self._watch.processes.values()):
            # Of what a run gathers, only its results and its libraries show from outside.
            for path, field in FIELDS.gathered.items():
                if path[0] == "run" and field.kind is not Kind.RESULTS and path[1] != "libraries":
                    self._not_recorded.append(".".join(path))

        # Only the mark of a whole field goes. Those of single inputs and parameters still hold.
        marks = [path for path in document.get("not_recorded") or () if path not in values]
        switches = fields.get("torch_switches", {})
        document = self._with_late_facts({**document, "not_recorded": marks}, switches)
        problems = mask_within(encodable(self._problems), self._secrets)
        return edited(document, values, now_known=["run"], not_recorded=self._not_recorded, problems=problems)
