"""Putting what a watch collected into the attempt's record."""

import hashlib
import os
import stat
import time
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from .._model import capture
from .._model.document import Document, edited, value_at
from .._model.types import moment_text
from .._probes.inputs import Digest, Project, input_entry
from .._probes.metadata import local_path
from .._probes.params import THE_REST
from .._probes.torch import blas_among
from .._secrets.redaction import mask_within, redact, redact_arguments, secrets_in
from .._sections.table import FIELDS
from .._system.text import encodable, listing
from .arguments import Arguments
from .classify import PACKAGE_FILE, Category, Use, Used
from .hugging_face import cache_name
from .launch import Watch, WatchedCommand
from .metrics import metrics_of
from .outputs import Outputs
from .paths import ancestors, is_within
from .processes import Ending, Process, Role
from .usage import DigestOrReason
from .writes import first_entries

_NOT_ENDED = "it did not end"
_MAX_ERROR = 500
_MOST_INPUTS = 1000
_MOST_SOURCES = 3000
# These open their files through Python, or open none. nshenv itself loads the last three.
_OPENS_NO_FILE_NATIVELY = {"numpy", "torch", "markupsafe", "pydantic-core", "psutil", "pyyaml"}


def project_of(document: Document) -> Project:
    """Return the folders from which a record's paths are relative."""
    root = value_at(document, "git", "root")
    if not root or not os.path.exists(root):
        return Project((os.getcwd(),))
    with capture.join():
        return Project.find(root)


def started(
    document: Document,
    command: WatchedCommand,
    main: Process | None,
    world_size: int | None,
    began: float | None = None,
) -> Document:
    """Return a record as it is when its watch begins, which by default is now."""
    arguments = Arguments(command.project, document.get("base_dir"))
    run: dict[str, Any] = dict.fromkeys(FIELDS.top["run"].inner or ())
    run.update(
        command=redact_arguments(command.argv),
        cwd=command.cwd,
        started_at=moment_text(datetime.fromtimestamp(began or time.time(), timezone.utc)),
        arguments=arguments.of_run(command.argv, command.cwd, main, ()),
        interpreter_flags=main.flags if main else None,
        world_size=world_size,
        has_raw_bytes=encodable(command.argv) != command.argv,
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
        self._classifier = watch.usage.classifier
        self._writes = watch.usage.writes
        self._project = Project((*self._writes.snapshots, *watch.command.project.folders))
        self._main = watch.main_process()
        processes = [*watch.processes, *watch.unobserved.values()]
        self._processes = sorted(processes, key=lambda process: process.started)
        self._secrets = secrets_in([os.environ, *(process.variables for process in processes)])
        self._sources = self._not_produced(self._usage.sources)
        self._found_inputs = self._inputs_among(self._usage.inputs)
        self._outputs = Outputs(self._classifier, self._name_of, self._project.folders)
        self._problems = dict(watch.problems)
        self._not_recorded: list[str] = []

    def _not_produced(self, files: Mapping[str, Used]) -> dict[str, Used]:
        """Return those of some files that the run did not write. Another host's log may have told so late."""
        of_use = self._classifier.of_use
        return {path: used for path, used in files.items() if of_use(used).category is not Category.PRODUCT}

    def _inputs_among(self, files: Mapping[str, Used]) -> dict[str, Used]:
        inputs = {}
        for path, used in files.items():
            is_source = path in self._usage.sources and used.use is not Use.DECLARATION
            if not is_source and self._classifier.of_use(used).category is Category.INPUT:
                inputs[path] = used
        return inputs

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
        cells = (cell for process in self._watch.processes for cell in process.cells)
        for number, cell in enumerate(cells, 1):
            results[f"<cell {number}>"] = Digest("file", sha256=hashlib.sha256(os.fsencode(cell)).hexdigest())
        return self._digests("sources", results)

    def _library_digests(self) -> dict[str, str]:
        """Return the digest of each of the user's shared libraries that is no Python module."""
        modules = {os.path.realpath(path) for path in self._usage.sources}
        loaded = self._not_produced(self._usage.libraries)
        results = {os.path.basename(path): loaded[path].result for path in loaded if path not in modules}
        return self._digests("libraries", results)

    def _cache_digests(self) -> dict[str, str]:
        """Return a digest of the rows that the run read from each cache, be that new or old."""
        parts: dict[str, list[DigestOrReason]] = {}
        for path, used in self._usage.caches.items():
            parts.setdefault(str(cache_name(path)), []).append(used.result)
        results: dict[str, DigestOrReason] = {}
        for name, items in parts.items():
            rows = sorted({str(item.sha256) for item in items if isinstance(item, Digest)})
            reasons = [item for item in items if isinstance(item, str)]
            results[name] = reasons[0] if reasons else Digest("cache", sha256=_digest_of_all(rows))
        return self._digests("caches", results)

    def _listed_folders(self) -> dict[str, str]:
        """Return digests of the names in each folder of data that the run listed: sorted, and as they came."""
        digests = {}
        for folder in self._usage.folders_of_data(self._watch.python_paths()):
            names = [entry.name for entry in first_entries(folder)]
            digests[self._name_of(folder)] = (
                f"{_digest_of_all(sorted(names))[:12]} {_digest_of_all(names)[:12]}"
            )
        return digests

    def _inputs(self, declared: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Return the declared inputs and those that the watch found, without what an enclosing one covers."""
        found = self._found_inputs
        is_exact = {
            path: isinstance(used.result, Digest) and used.result.is_exact for path, used in found.items()
        }
        for name, fields in declared.items():
            is_exact[self._project.path_of(name)] = bool(fields.get("is_exact"))

        inputs = {name: input_entry(digest, "open") for name, digest in self._usage.hub.items()}
        for path, used in sorted(found.items()):
            above = [is_exact[folder] for folder in ancestors(path) if folder in is_exact]
            is_covered = any(above) or (above and path in self._classifier.data_sets)
            name = self._name_of(path)
            if name in declared or (is_covered and used.use is not Use.DECLARATION):
                continue
            if isinstance(used.result, Digest):
                inputs[name] = input_entry(used.result, used.use.value)
            else:
                self._problems[f"inputs.{name}"] = used.result
                inputs[name] = dict.fromkeys(FIELDS.top["inputs"].inner or ()) | {"found_by": used.use.value}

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

    def _is_output(self, path: str) -> bool:
        """Return whether a path is where the run writes, and holds nothing that it read."""
        opened = [file for file, used in self._found_inputs.items() if used.use is not Use.ARGUMENT]
        if any(is_within(file, path) for file in (*opened, *self._sources)):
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
        if state["switches"] is None:
            self._not_recorded.append("run.torch_switches")
        elif "num_threads" not in state["switches"]:
            self._not_recorded.append("run.torch_switches.num_threads")
        return fields

    def _ending_fields(self, ending: Ending) -> dict[str, Any]:
        errors = sorted(item.error for item in self._processes if item.error and item.role is not Role.TOOL)
        error = ending.error or (errors[0][1:] if errors and ending.exit_code else None)
        last_line = None
        if error:
            lines = redact(error[1], self._secrets).strip().splitlines()
            last_line = (f"{error[0]}: {lines[-1].strip()}" if lines else error[0])[:_MAX_ERROR]
        results, others = self._outputs.digests()
        return {
            "ended_at": moment_text(datetime.now(timezone.utc)),
            "exit_code": ending.exit_code,
            "error": last_line,
            "uncaught_errors": sorted({name for _, name, _ in errors}),
            "outputs": self._digests("outputs", results),
            "other_outputs": self._digests("other_outputs", others),
            "output_values": self._outputs.digests_of_values(),
        }

    def _seed_fields(self, main: Process) -> dict[str, Any]:
        if self._watch.own_start_ns:
            # It may have set others before the watch began.
            self._not_recorded += [
                f"run.seeds.{name}" for name in ("random", "numpy") if name not in main.seeds
            ]
        with_code = [process for process in self._processes if process.has_sources]
        return {
            "seeds": main.seeds,
            "unseeded": sorted({item for process in with_code for item in process.unseeded}),
        }

    def _escaped(self) -> dict[str, str]:
        """Return why each program's files or seeds could not be seen, by its name."""
        without_observer = "Python was given -I, -E or -S, so its seeds and variables are unknown"
        scripts = map(self._name_of, self._watch.unobserved)
        return self._watch.programs.escaped() | dict.fromkeys(scripts, without_observer)

    def _unseen(self, document: Document) -> list[str]:
        """Return the reasons why the watch is known to have missed something."""
        watch = self._watch
        reasons = sorted(self._usage.unseen)
        if watch.ending is None:
            reasons.append(_NOT_ENDED)
        reasons += (
            f"{name} escaped the watch ({reason})" for name, reason in sorted(self._escaped().items())
        )
        if self._writes.is_overflowing:
            reasons.append("it wrote more files than can be followed")

        if watch.own_start_ns:
            native = sorted(self._usage.packages.compiled - _OPENS_NO_FILE_NATIVELY)
            # Whoever names the inputs has seen to that.
            is_declared = any(used.use is Use.DECLARATION for used in self._usage.inputs.values())
            if native and not is_declared and not document.get("inputs"):
                reasons.append(
                    f"only `nshenv run` sees the files of native code, such as {listing(native, 3)}"
                )
        elif not watch.library:
            reasons.append(
                "nshenv's native library is missing or cannot be loaded, so only Python's files were seen"
            )
        elif not watch.programs.count and not self._escaped():
            reasons.append("no process of the run was observed")

        main = self._main
        given = watch.standard_input
        if main and given and main.standard_input == given.st_ino:
            is_piped = stat.S_ISFIFO(given.st_mode) and self._usage.variables.may_read_standard_input
            if is_piped or main.argv[:1] in ([], ["-"]):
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
            "watched_by": "library" if watch.library and not watch.own_start_ns else "audit hook",
            "arguments": arguments.of_run(watch.command.argv, watch.command.cwd, main, self._processes),
            "sources": self._source_digests(),
            "packages": self._packages(document),
            "edited_files": self._digests("edited_files", self._usage.packages.edited),
            "libraries": self._library_digests(),
            "system_libraries": sorted(self._usage.system_libraries),
            "caches": self._cache_digests(),
            "listed_folders": self._listed_folders(),
            "metrics": metrics_of(self._outputs.with_numbers(), watch.metrics),
            "steps": watch.steps.of_run(main.id if main else None),
            "standard_input": watch.redirected_file and self._name_of(watch.redirected_file),
            "peak_memory": watch.peak_memory or None,
            "escaped": sorted(watch.programs.escaped()),
            "unseen": self._unseen(document),
            **self._outputs.places(),
            **self._torch_fields(),
        }
        if main and main in watch.processes:
            fields["interpreter_flags"] = main.flags
            fields["variables"] = arguments.variables(
                self._usage.variables.of_process(main.variables), main.cwd
            )
            fields |= self._seed_fields(main)
        elif main is None and watch.library:
            fields["variables"] = arguments.variables(self._usage.variables.of_process({}), watch.command.cwd)
        else:
            self._not_recorded += [
                f"run.{name}" for name in ("variables", "seeds", "torch_seed", "torch_switches")
            ]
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

        # Only the mark of a whole field goes. Those of single inputs and parameters still hold.
        marks = [path for path in document.get("not_recorded") or () if path not in values]
        switches = fields.get("torch_switches") or {}
        document = self._with_late_facts({**document, "not_recorded": marks}, switches)
        problems = mask_within(encodable(self._problems), self._secrets)
        return edited(document, values, now_known=["run"], not_recorded=self._not_recorded, problems=problems)
