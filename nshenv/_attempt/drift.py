"""Drift: what differs between an attempt and the one before it, other than through being resumed."""

import functools
import itertools
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._compare.causes import EDITS, edited_files
from .._compare.change import Change
from .._compare.check import MismatchError
from .._compare.compare import compare
from .._compare.results import asks_to_resume
from .._compare.rule import Rule
from .._model.document import Document, edited, value_at
from .._model.markers import Kind
from .._model.paths import dotted
from .._probes.inputs import BUDGET_SECONDS, Budget, Digest, input_entry
from .._regex import regex
from .._sections.table import FIELDS
from .._storage.facts import Cause, Facts, Unknown
from .._system.text import listing
from .._system.time_limit import deadline_in, or_warning
from .._watch.arguments import Arguments, in_common
from .._watch.report import project_of
from .._watch.usage import digest_or_reason
from .options import Options
from .own_files import OwnFiles, started_at

INSTALLED = ("packages", "python")
SAME_ON_EVERY_RANK = ("code", *INSTALLED)
KNOWN_WITHOUT_PYTHON = ("code", "inputs")
EVERY_KIND = tuple(kind.value for kind in Kind if kind.is_significant and kind is not Kind.RESULTS)

_MOST_ATTEMPTS_BACK = 10
_SETTING = regex(r"(?:run\.arguments|run\.variables|environment_variables|params)\.(.*)", re.DOTALL)

_log = logging.getLogger("nshenv")


class DriftError(MismatchError):
    """Drift that is an error."""


def _has_ended(document: Document) -> bool:
    return value_at(document, "run", "ended_at") is not None


def _with_run(document: Document, name: str, value: Any) -> Document:
    """Return a watched run's record in which one field of `run` has a known value."""
    return edited(document, {"run": document["run"] | {name: value}}, now_known=[f"run.{name}"])


def _with_common_arguments(before: Document, now: Document) -> tuple[Document, Document]:
    """Return two records with the arguments of only those steps of a script that both have come to."""
    old = value_at(before, "run", "arguments")
    new = value_at(now, "run", "arguments")
    if not old or not new:
        return before, now
    old = in_common(old, new)
    new = in_common(new, old)
    if old["program"] != new["program"] and before["run"]["command"] == now["run"]["command"]:
        old = new  # One script, of which they saw different steps.
    # How often a step ran is no drift: a resumed script may skip what is done.
    old = {key: value for key, value in old.items() if type(value) is not int}
    new = {key: value for key, value in new.items() if type(value) is not int}
    return _with_run(before, "arguments", old), _with_run(now, "arguments", new)


def _unknown_to(one: Facts, other: Facts, rule: Rule, causes: Sequence[Cause]) -> list[str]:
    """Return the parts of the environment that count, that `other` has, and that `one` could not read or lacks."""
    names = {}
    for path, field, _ in other.known():
        if path[0] == "run" or path[:1] in FIELDS.gathered or not rule.counts(path, field.kind):
            continue
        gap = one.at(path)
        if isinstance(gap, Unknown) and gap.cause in causes:
            names[gap.name] = True
    return list(names)


def _is_same_content(recorded: Mapping[str, Any], found: Mapping[str, Any]) -> bool:
    for name in ("sha256", "sample_sha256"):
        if recorded.get(name) and found.get(name):
            return bool(recorded[name] == found[name])
    return False


def _is_resume_flag(value: Any) -> bool:
    """Return whether a job script's variable is empty, or holds only a flag to resume, such as `--resume last.pt`."""
    match = re.fullmatch(r"(--?[\w.-]+)([= ]\S+)?", str(value).strip())
    return not value or bool(match and asks_to_resume(match[1]))


class Drift:
    """Compares one attempt with those before it."""

    def __init__(
        self,
        options: Options,
        now: Document,
        earlier: Iterator[Document],
        run_dir: Path,
        deadline: float,
    ) -> None:
        """`earlier` yields the accepted attempts, newest first. No more of them are read than are needed."""
        self._options = options
        self._now = now
        self._earlier, self._all_earlier = itertools.tee(itertools.islice(earlier, _MOST_ATTEMPTS_BACK))
        self._run_dir = run_dir
        self._budget = Budget(min(deadline, deadline_in(BUDGET_SECONDS)))

    @functools.cached_property
    def _files(self) -> OwnFiles:
        return OwnFiles(self._now, list(self._all_earlier), self._run_dir, project_of(self._now))

    def check(
        self,
        other_nodes: Sequence[Document],
        kinds: Sequence[str],
        ignore: Sequence[str],
        variables: Mapping[str, str] | None,
    ) -> None:
        """Warn of drift in some kinds, or raise `DriftError` if it is an error."""
        passed_over = [kind.value for kind in Kind if kind.value not in kinds]
        rule = self._options.rule.ignoring(*ignore, *passed_over)
        is_error = self._options.on_drift == "error"
        hashes_again = is_error and not _has_ended(self._now)
        for number, before in enumerate(self._earlier):
            now = self._now
            if variables is not None and number == 0:
                now = self._with_variables(before, now, variables)
            if hashes_again:
                now = self._with_files_hashed(before, now, rule)
            if number == 0 and not _has_ended(now):
                self._warn_of_unknowns(Facts(before), Facts(now), rule)
            label = "an earlier attempt" if number else "the attempt before"
            self._react(before, now, [label, "this one"], rule)
            # Under "warn", that the nodes differ is warning enough.
            if is_error and number == 0:
                for index, node in enumerate(other_nodes, 1):
                    installed = Rule(INSTALLED, within=self._options.rule.ignoring(*ignore))
                    self._react(before, node, ["the attempt before", f"node {index}"], installed)

            # What that attempt could not read, or had not come to, is compared with the last one that knows it.
            gaps = _unknown_to(Facts(before), Facts(now), rule, (Cause.FAILED, Cause.NOT_HELD))
            known = []
            if hashes_again and before.get("run") and before["run"].get("exit_code") != 0:
                gaps += ["inputs", "run.sources"]
                known += [f"inputs.{name}" for name in before.get("inputs") or ()]
                known += [f"run.sources.{name}" for name in before["run"].get("sources") or ()]
            if not gaps:
                return
            rule = Rule(tuple(gaps), tuple(known), within=rule)

    def _warn_of_unknowns(self, before: Facts, now: Facts, rule: Rule) -> None:
        # A watch learns more as its run goes on.
        causes = [Cause.FAILED] if before.is_watched else [Cause.FAILED, Cause.NOT_HELD]
        names = _unknown_to(now, before, rule, causes)
        for name in sorted(now.keys("inputs") & before.keys("inputs")):
            times = {facts.value("inputs", name, "modified") for facts in (before, now)}
            # It was too large to hash, and its samples do not show every edit.
            if len(times) > 1 and rule.selects(("inputs", name), Kind.INPUTS):
                names.append(f"inputs.{name}")
        if names:
            fields = listing(names)
            _log.warning(
                "Drift cannot be measured for %s, which this attempt could not read or lacks", fields
            )

    # What this attempt will find, going by what the one before used

    def _with_variables(self, before: Document, now: Document, variables: Mapping[str, str]) -> Document:
        names = value_at(before, "run", "variables")
        program = value_at(now, "run", "arguments", "program")
        if not names or program != value_at(before, "run", "arguments", "program"):
            return now
        arguments = Arguments(project_of(now), now.get("base_dir"))
        given = arguments.variables(
            {name: variables[name] for name in names if name in variables}, now["cwd"]
        )
        if any(path.startswith("inputs.") and ".env" in path for path in before.get("not_recorded") or ()):
            given = names | given  # The others may come from that file, which shows only as the job runs.
        return _with_run(now, "variables", given)

    def _input_as_it_is(self, name: str, before: Document) -> dict[str, Any] | None:
        """Return the fields of an input that an attempt recorded; None if it is not there, or cannot be read."""
        files = self._files
        digest = digest_or_reason(files.path_of(name), self._budget, files.not_written_by(before))
        if not isinstance(digest, Digest) or digest.type == "missing":
            return None  # The job may yet fetch it.
        return input_entry(digest, before["inputs"][name].get("found_by"))

    def _inputs_as_they_are(
        self, before: Document, declared: Mapping[str, Any], rule: Rule
    ) -> dict[str, Any]:
        inputs = dict(declared)
        # The smallest get the budget first.
        for name, recorded in sorted(before["inputs"].items(), key=lambda item: item[1].get("size") or 0):
            has_moved = any(_is_same_content(recorded, fields) for fields in declared.values())
            if name in declared or has_moved or recorded.get("type") not in ("file", "folder"):
                continue
            if not rule.selects(("inputs", name), Kind.INPUTS) or self._files.is_own(name):
                continue
            fields = self._input_as_it_is(name, before)
            if fields:
                inputs[name] = fields
        return inputs

    def _with_files_hashed(self, before: Document, now: Document, rule: Rule) -> Document:
        """Return this attempt's record with the digests of the files that the one before used, as they are now."""

        def hash_again() -> Document:
            result = now
            names = value_at(before, "run", "sources") or ()
            names = [name for name in names if rule.selects(("run", "sources", name), Kind.CODE)]
            if names and now.get("run"):
                sources = {}
                for name in names:
                    digest = digest_or_reason(self._files.source_path_of(name), self._budget)
                    if isinstance(digest, Digest) and digest.sha256:
                        sources[name] = digest.sha256
                result = _with_run(result, "sources", sources)
            if before.get("inputs"):
                inputs = self._inputs_as_they_are(before, now.get("inputs") or {}, rule)
                marks = [path for path in result.get("not_recorded") or () if path != "inputs"]
                marks += [f"inputs.{name}.sha256" for name in inputs if inputs[name].get("is_exact") is False]
                result = {**result, "inputs": inputs, "not_recorded": marks}
            return result

        failure = "The files of the attempt before could not be checked"
        return or_warning(failure, self._budget.deadline, hash_again) or now

    # What is no drift

    def _names_own_file(self, value: Any) -> bool:
        is_path = isinstance(value, str) and re.search(r"/|\.[A-Za-z]", value) and "\0" not in value
        return bool(is_path) and self._files.is_named_by(value)

    def _names_moved_input(self, values: Sequence[Any], before: Document) -> bool:
        """Return whether a setting names the same data in another place, such as a copy on this node's disk."""
        if not all(isinstance(value, str) and os.path.isabs(value) for value in values):
            return False
        old, new = values
        recorded = value_at(before, "inputs", old)
        if not recorded or os.path.basename(old) != os.path.basename(new):
            return False
        digest = digest_or_reason(new, self._budget)
        return isinstance(digest, Digest) and _is_same_content(recorded, input_entry(digest, None))

    def _is_same_input(self, name: str, before: Document, now: Document) -> bool:
        """Return whether an input that differs between two records is no drift."""
        if self._files.is_own(name):
            return True
        recorded = value_at(before, "inputs", name)
        if name not in (now.get("inputs") or ()):
            # A resumed run need not read again what its start did, such as the initial weights.
            return "://" in name or os.path.exists(self._files.path_of(name)) or not _has_ended(now)
        if recorded and recorded.get("type") == "folder":
            # The attempt before may have left a cache in it.
            return _is_same_content(recorded, self._input_as_it_is(name, before) or {})
        return False

    def _is_drift(self, change: Change, before: Document, now: Document) -> bool:
        setting = _SETTING.fullmatch(change.path)
        if setting:
            names_checkpoint = all(value is None or self._names_own_file(value) for value in change.values)
            holds_flags = change.path.startswith("run.variables.") and all(
                map(_is_resume_flag, change.values)
            )
            is_resuming = asks_to_resume(setting[1]) or names_checkpoint or holds_flags
            return not is_resuming and not self._names_moved_input(change.values, before)
        if change.path == dotted(EDITS):
            # The run may have written a file that passes for code, such as `metrics.json`.
            files = edited_files([Facts(before), Facts(now)])
            return not files or not all(map(self._files.is_output, files))
        if change.path.startswith("run.sources."):
            # One of the two attempts may just not have loaded it.
            path = self._files.source_path_of(change.path.removeprefix("run.sources."))
            if change.values[0] is None:
                return os.path.exists(path) and os.stat(path).st_ctime >= started_at(before)
            return change.values[1] is not None
        if change.path.startswith("inputs."):
            name = change.path.removeprefix("inputs.").rpartition(".")[0]
            return not self._is_same_input(name, before, now)
        return True

    def _react(self, before: Document, now: Document, labels: list[str], rule: Rule) -> None:
        """Warn of any drift between two records, or raise if it is an error."""
        before, now = _with_common_arguments(before, now)
        diff = compare([Facts(before), Facts(now)], rule, labels)
        changes = [change for change in diff.significant if self._is_drift(change, before, now)]
        if not changes:
            return
        diff = replace(diff, changes=changes, not_compared=[], _obstacles=())
        message = f"The run's environment has drifted. {diff}"
        if self._options.on_drift == "error":
            if any(change.kind is not Kind.ROUNDING or change.is_included for change in changes):
                raise DriftError(message, diff)
            if _has_ended(now):
                return  # It was said at the start.
            option = self._options.spell("include", "rounding")
            message += f"\nThe run goes on. To stop it for this, add {option}."
        _log.warning("%s", message)
