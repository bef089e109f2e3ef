"""Putting what a watch collected into the attempt's record."""

import contextlib
import os
from datetime import datetime, timezone
from typing import Any, NamedTuple

from .._code.saved_code import loaded_sources
from .._model import capture
from .._model.document import Document, edited, merged, value_at
from .._model.markers import Scope
from .._model.types import moment_text
from .._probes.digests import Budget
from .._probes.inputs import Project
from .._probes.torch import blas_among
from .._secrets.redaction import mask_within, own_secrets, redact, redact_arguments, secrets_in
from .._sections.table import FIELDS
from .._system.files import sha256_of
from .._system.text import encodable, listing
from .arguments import Arguments
from .files import FileFields
from .logs import Collector
from .processes import Process, Role

_NOT_ENDED = "it did not end"
_MAX_ERROR = 500


class WatchedCommand(NamedTuple):
    """The command that a watch follows."""

    argv: list[str]
    cwd: str
    project: Project


class Ending(NamedTuple):
    """How a run ended."""

    exit_code: int
    error: tuple[str, str] | None = None
    """The class and message of its exception, if the watch itself saw that."""


def project_of(document: Document) -> Project:
    """Return the folders from which a record's paths are relative."""
    root = value_at(document, "git", "root")
    if not root or not os.path.exists(root):
        return Project((os.getcwd(),))
    with capture.join():
        return Project.find(root)


def with_loaded_sources(document: Document) -> Document:
    """Return this process's record with the digests of the user's modules, which need no git to be compared."""
    project = project_of(document)
    digests = {}
    for path in loaded_sources(document):
        with contextlib.suppress(OSError):
            digests[project.name_of(path)] = sha256_of(path)
    values = {"loaded_sources": mask_within(dict(sorted(digests.items())), own_secrets())}
    return edited(document, values, now_known=["loaded_sources"])


def with_joined(document: Document, inner: Document) -> Document:
    """Return a watch's record with what a `record_run` or a callback within the run knows better."""
    from_within = {*FIELDS.top_names(Scope.PROGRAM), "problems", "not_recorded"}
    from_outside = [name for name in FIELDS.top if name not in from_within]
    from_outside += [name for name in ("params", "inputs") if inner.get(name) is None]
    result = merged(inner, document, from_outside)
    if result["inputs"] is not None:
        result["inputs"] = (document.get("inputs") or {}) | result["inputs"]
    return result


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


class Report:
    """The fields that one collector's findings come to."""

    def __init__(self, collector: Collector, command: WatchedCommand, main: Process | None) -> None:
        self._collector = collector
        self._usage = collector.usage
        self._command = command
        self._main = main
        processes = [*collector.processes.values(), *collector.unobserved.values()]
        self._processes = sorted(processes, key=lambda process: process.started)
        self._secrets = secrets_in([os.environ, *(process.variables for process in processes)])
        self._files = FileFields(collector, command.project, self._secrets)

    def _torch_state(self) -> dict[str, Any] | None:
        """Return the main process's seed and switches; if it set no seed, those of a worker that did."""
        own = self._main.torch if self._main else None
        if own and own["seed"] is not None:
            return own
        states = [process.torch for process in self._processes if process.role is Role.WORKER]
        states += self._collector.forked_torch.values()
        seeded = [state for state in states if state and state["seed"] is not None]
        return min(seeded, key=lambda state: state["seed"]) if seeded else own

    def _torch_fields(self) -> dict[str, Any]:
        state = self._torch_state()
        if state is None:
            return {}
        fields = {"torch_seed": state["seed"], "torch_switches": state["switches"]}
        if state["seed"] is not None:
            fields["is_torch_seeded"] = True
        else:
            self._files.not_recorded.append("run.torch_seed")
            if self._main and self._main.has_ended:
                fields["is_torch_seeded"] = False
        if "num_threads" not in state["switches"]:
            self._files.not_recorded.append("run.torch_switches.num_threads")
        return fields

    def _ending_fields(self, ending: Ending, budget: Budget) -> dict[str, Any]:
        own_processes = [process for process in self._processes if process.role is not Role.TOOL]
        errors = sorted(process.error for process in own_processes if process.error)
        error = ending.error
        if error is None and errors and ending.exit_code:
            error = errors[0][1:]
        return {
            "ended_at": moment_text(datetime.now(timezone.utc)),
            "exit_code": ending.exit_code,
            "error": self._last_line(*error) if error else None,
            "uncaught_errors": sorted({name for _, name, _ in errors}),
            "outputs": self._files.outputs(budget),
        }

    def _last_line(self, error_class: str, message: str) -> str:
        lines = redact(message, self._secrets).strip().splitlines()
        text = f"{error_class}: {lines[-1].strip()}" if lines else error_class
        return text[:_MAX_ERROR]

    def _unseen(self, ending: Ending | None) -> list[str]:
        """Return the reasons why the watch is known to have missed something."""
        reasons = sorted(self._usage.unseen)
        if ending is None:
            reasons.append(_NOT_ENDED)

        escaped = set()
        for process in self._collector.unobserved.values():
            program = process.argv[:2] if process.argv[0] == "-m" else process.argv[:1]
            escaped.add(" ".join(redact_arguments(program)))
        if escaped:
            names = listing(sorted(escaped), 3)
            reasons.append(
                f"Python ran {names} unobserved: PYTHONPATH was replaced, or -I, -E or -S was given"
            )
        elif not any(process.role > Role.TOOL for process in self._processes):
            reasons.append("no Python process of the run was observed")

        main = self._main
        if main and (main.argv[:1] in ([], ["-"]) or (main.is_piped and self._usage.may_read_standard_input)):
            reasons.append("it may have read from standard input, which has no digest")

        programs = [process for process in self._processes if process.role is Role.PROGRAM]
        pythons = sorted({process.python for process in programs if process.has_sources})
        if len(set(map(os.path.dirname, pythons))) > 1:
            reasons.append(
                f"it ran under several interpreters, of which one is described: {listing(pythons, 3)}"
            )
        return reasons

    def _run_fields(self, document: Document, ending: Ending | None, budget: Budget) -> dict[str, Any]:
        files = self._files
        main = self._main
        arguments = Arguments(self._command.project, document.get("base_dir"), files.is_output)
        fields = {
            "arguments": arguments.of_run(self._command.argv, self._command.cwd, main, self._processes),
            "sources": files.sources(),
            "packages": files.packages(document),
            "edited_files": files.edited_files(),
            "libraries": files.libraries(),
            "system_libraries": sorted(self._usage.system_libraries),
            "written_paths": files.written_paths(),
            "written_folders": files.written_folders(),
            "expected_folders": files.expected_folders(),
            "written_outside": files.written_outside(),
            "peak_memory": self._collector.peak_memory or None,
            "unseen": self._unseen(ending),
            **self._torch_fields(),
        }
        if main:
            fields["interpreter_flags"] = main.flags
            fields["variables"] = arguments.variables(self._usage.variable_names, main.variables, main.cwd)
        if ending:
            fields |= self._ending_fields(ending, budget)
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

    def complete(self, document: Document, ending: Ending | None, budget: Budget) -> Document:
        """Return a record that `started` gave, with all that is known of its run."""
        files = self._files
        fields = self._run_fields(document, ending, budget)
        values = {"run": document["run"] | fields, "inputs": files.inputs(document.get("inputs") or {})}
        if self._collector.params is not None:
            params = (document.get("params") or {}) | self._collector.params
            values["params"] = dict(sorted(params.items()))
        for key, message in self._collector.param_failures.items():
            files.problems[f"params.{key}"] = message
        if not any(process.role > Role.TOOL for process in self._collector.processes.values()):
            only_an_observer_sees = ("sources", "edited_files", "variables", "torch_seed", "torch_switches")
            files.not_recorded += [f"run.{name}" for name in only_an_observer_sees]

        # Only the mark of a whole field goes. Those of single inputs and parameters still hold.
        marks = [path for path in document.get("not_recorded") or () if path not in values]
        document = self._with_late_facts(
            {**document, "not_recorded": marks}, fields.get("torch_switches", {})
        )
        problems = mask_within(encodable(files.problems), self._secrets)
        return edited(document, values, now_known=["run"], not_recorded=files.not_recorded, problems=problems)
