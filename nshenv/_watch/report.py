"""Putting what a watch collected into the attempt's record."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

from .._model.annotations import hidden_fields
from .._probes.digests import Budget
from .._probes.inputs import Project
from .._probes.torch import blas_among
from .._secrets.redaction import mask_within, redact, redact_arguments, secrets_in
from .._sections.root import EnvironmentConfig
from .._sections.run import EnvironmentRunConfig
from .._system.text import encodable, listing
from .arguments import Arguments
from .editing import edited
from .files import Files
from .logs import Collector
from .processes import Process, Role

_Record = TypeVar("_Record", bound=EnvironmentConfig)

NOT_ENDED = "it did not end"
_MAX_ERROR = 500


@dataclass(frozen=True)
class Ending:
    """How a run ended."""

    exit_code: int
    error: tuple[str, str] | None = None
    """The class and message of its exception, if the watch itself saw that."""


def started(
    record: _Record,
    command: list[str],
    cwd: str,
    main: Process | None,
    project: Project,
    world_size: int | None,
) -> _Record:
    """Return a record as it is when its watch begins."""
    run = EnvironmentRunConfig(
        command=encodable(redact_arguments(command)),
        cwd=encodable(Path(cwd)),
        started_at=datetime.now(timezone.utc),
        arguments=encodable(
            Arguments(project, record.base_dir, lambda _: False).of_run(command, cwd, main, ())
        ),
        interpreter_flags=main.flags if main else None,
        world_size=world_size,
        unseen=[NOT_ENDED],
    )
    later = [name for name in EnvironmentRunConfig.model_fields if getattr(run, name) is None]
    return edited(record, {"run": run}, now_known=["run"], not_recorded=(f"run.{name}" for name in later))


class Report:
    """The fields that one collector's findings come to."""

    def __init__(self, collector: Collector, project: Project, main: Process | None) -> None:
        self._collector, self._usage, self._project, self._main = collector, collector.usage, project, main
        self._everyone = sorted(
            [*collector.processes.values(), *collector.unobserved.values()], key=lambda item: item.started
        )
        self._secrets = secrets_in([os.environ, *(process.variables for process in self._everyone)])
        self._files = Files(collector, project, self._secrets)

    def _torch_state(self) -> dict[str, Any] | None:
        """Return the main process's seed and switches; if it set no seed, those of a worker that did."""
        own = self._main.torch if self._main else None
        workers = (process.torch for process in self._everyone if process.role is Role.WORKER)
        seeded = [
            state
            for state in (*workers, *self._collector.forked_torch.values())
            if state and state["seed"] is not None
        ]
        if own and own["seed"] is not None:
            return own
        return min(seeded, key=lambda state: state["seed"]) if seeded else own

    def _torch_fields(self) -> dict[str, Any]:
        state = self._torch_state()
        if state is None:
            return {}
        is_final = self._main is not None and self._main.has_ended
        if state["seed"] is None:
            self._files.not_recorded.append("run.torch_seed")
        if "num_threads" not in state["switches"]:
            self._files.not_recorded.append("run.torch_switches.num_threads")
        is_seeded = state["seed"] is not None or (False if is_final else None)
        return {
            "torch_seed": state["seed"],
            "is_torch_seeded": is_seeded,
            "torch_switches": state["switches"],
        }

    def _errors(self) -> list[tuple[float, str, str]]:
        return sorted(
            process.error for process in self._everyone if process.error and process.role is not Role.TOOL
        )

    def _error(self, ending: Ending) -> str | None:
        """Return the last line of the first exception that ended one of the run's processes."""
        errors = self._errors()
        error = ending.error or (errors[0][1:] if errors and ending.exit_code else None)
        if error is None:
            return None
        lines = redact(error[1], self._secrets).strip().splitlines()
        return (f"{error[0]}: {lines[-1].strip()}" if lines else error[0])[:_MAX_ERROR]

    def _unseen(self, ending: Ending | None) -> list[str]:
        reasons = sorted(self._usage.unseen) + ([] if ending else [NOT_ENDED])
        escaped = sorted(
            {
                " ".join(redact_arguments(process.argv[: 1 + (process.argv[0] == "-m")]))
                for process in self._collector.unobserved.values()
            }
        )
        if escaped:
            reasons.append(
                f"Python ran {listing(escaped, 3)} unobserved: PYTHONPATH was replaced, or -I, -E or -S was given"
            )
        elif not any(process.role > Role.TOOL for process in self._everyone):
            reasons.append("no Python process of the run was observed")
        main = self._main
        if main and (main.argv[:1] in ([], ["-"]) or (main.is_piped and self._usage.may_read_standard_input)):
            reasons.append("it may have read from standard input, which has no digest")
        others = {
            process.python
            for process in self._everyone
            if process.role is Role.PROGRAM and process.has_sources
        }
        if len({os.path.dirname(python) for python in others}) > 1:
            reasons.append(
                f"it ran under several interpreters, of which one is described: {listing(sorted(others), 3)}"
            )
        return reasons

    def _run(
        self, record: EnvironmentConfig, command: list[str], cwd: str, ending: Ending | None, budget: Budget
    ) -> dict[str, Any]:
        usage, main = self._usage, self._main
        arguments = Arguments(self._project, record.base_dir, self._files.is_output)
        fields = {
            "arguments": arguments.of_run(command, cwd, main, self._everyone),
            "interpreter_flags": main.flags if main else None,
            "variables": arguments.variables(usage.variable_names, main) if main else None,
            "sources": self._files.sources(),
            "packages": self._files.packages(record),
            "edited_files": self._files.edited_files(),
            "libraries": self._files.libraries(),
            "system_libraries": sorted(usage.system_libraries),
            "written_folders": self._files.written_folders(),
            "expected_folders": self._files.expected_folders(),
            "written_outside": self._files.written_outside(),
            "peak_memory": self._collector.peak_memory or None,
            "unseen": self._unseen(ending),
            **self._torch_fields(),
        }
        if ending:
            fields |= {
                "ended_at": datetime.now(timezone.utc),
                "exit_code": ending.exit_code,
                "error": self._error(ending),
                "uncaught_errors": sorted({name for _, name, _ in self._errors()}),
                "outputs": self._files.outputs(budget),
            }
        return dict(mask_within(encodable(fields), self._secrets))

    def _with_late_facts(self, record: _Record, switches: Mapping[str, Any]) -> _Record:
        """Return a record with the torch switches and the BLAS that its capture came too early for."""
        unknown, values = record.not_recorded or (), {}
        late = {name: value for name, value in switches.items() if f"torch.{name}" in unknown}
        if record.torch is not None and late:
            values["torch"] = record.torch.model_copy(update=late)
        known = [f"torch.{name}" for name in late if values]
        if record.hardware is not None and self._main and self._main.has_ended:
            libraries = (
                *self._usage.package_libraries,
                *self._usage.system_libraries,
                *self._usage.libraries,
            )
            values["hardware"] = record.hardware.model_copy(update={"blas": blas_among(libraries)})  # type: ignore[assignment]
            known.append("hardware.blas")
        return edited(record, values, now_known=known)

    def complete(
        self,
        record: _Record,
        run: EnvironmentRunConfig,
        command: list[str],
        cwd: str,
        ending: Ending | None,
        budget: Budget,
    ) -> _Record:
        """Return the record with all that is known of its run. Without an `ending`, the run is still going."""
        fields = self._run(record, command, cwd, ending, budget)
        values = {
            "run": EnvironmentRunConfig(**(vars(run) | fields)),
            "inputs": self._files.inputs(record.inputs or {}),
        }
        if not any(process.role > Role.TOOL for process in self._collector.processes.values()):
            self._files.not_recorded += [
                f"run.{name}"
                for name in ("sources", "edited_files", "variables", "torch_seed", "torch_switches")
            ]
        if self._collector.params is not None:
            values["params"] = dict(sorted({**(record.params or {}), **self._collector.params}.items()))
        self._files.problems |= {
            f"params.{key}": message for key, message in self._collector.param_failures.items()
        }
        # Only the mark of a whole field goes. Those of single inputs and parameters still hold.
        filled = values.keys() - hidden_fields(type(record))
        record = record.model_copy(update={"not_recorded": sorted({*(record.not_recorded or ())} - filled)})
        record = self._with_late_facts(record, fields.get("torch_switches", {}))
        problems = mask_within(encodable(self._files.problems), self._secrets)
        return edited(
            record, values, now_known=["run"], not_recorded=self._files.not_recorded, problems=problems
        )
