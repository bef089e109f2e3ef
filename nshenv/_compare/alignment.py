"""Lining records up before they are compared: the same file under another name, and what only some could know."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from packaging.utils import canonicalize_name

from .._model.fields import FieldTable
from .._model.markers import Kind
from .._model.paths import FieldPath, dotted
from .._probes.packages import version_by_value
from .._regex import regex
from .._storage.facts import Cause, Facts, Unknown, unlisted
from .._storage.formats.conversion import CONDITIONAL_PIN
from .._storage.values import APPENDED, is_incidental
from .divergence import comparable_digests
from .results import is_told_to_resume, looks_like_checkpoint

_INPUTS: FieldPath = ("inputs",)
_SOURCES: FieldPath = ("run", "sources")
_OUTPUTS: FieldPath = ("run", "outputs")
_METRICS: FieldPath = ("run", "metrics")
_STEPS: FieldPath = ("run", "steps")
_ARGUMENTS: FieldPath = ("run", "arguments")
_PACKAGES: FieldPath = ("python_packages",)
_OTHER_TOOLS_PATCH: FieldPath = ("git", "partial_changes_sha256")
_IS_DIRTY: FieldPath = ("git", "is_dirty")
_SHARE_OF_RARE = 0.1
_MOST_RARE_FILES = 50
_BUILT_FOR_PYTHON = regex(r"(^|_|[0-9])py([0-9_]|h[0-9a-f])")
_ENDING = regex(r"(\.post[0-9]+|\+).*")
_PIP_NAMES = {
    "pytorch": "torch", "torchtriton": "triton", "pytorch_geometric": "torch-geometric", "pyg": "torch-geometric",
    "matplotlib-base": "matplotlib", "msgpack-python": "msgpack", "py-xgboost": "xgboost", "pytables": "tables",
    "python-graphviz": "graphviz", "python-tzdata": "tzdata", "python-xxhash": "xxhash", "brotli-python": "brotli",
    "numpy": "numpy", "scipy": "scipy", "torchaudio": "torchaudio", "torchvision": "torchvision",
}  # fmt: skip
"""By conda's name, the packages that pip calls otherwise, and the main ones, for an export without builds."""


def _paired(records: Sequence[Facts], above: FieldPath, roles: Sequence[Mapping[str, object]]) -> list[Facts]:
    """Give one name to the keys that alone play one role in their records, and are not under one name already.

    Args:
        roles: For each record, the role of each key that may have another name elsewhere. A role that is text
            becomes the name; for any other, the first record's key does.
    """
    holders = Counter(key for table in roles for key in table)
    players: dict[object, list[tuple[int, str]]] = {}
    for index, table in enumerate(roles):
        for key, role in table.items():
            if holders[key] < len(records):
                players.setdefault(role, []).append((index, key))
    new_keys: list[dict[str, str]] = [{} for _ in records]
    for role, keys in players.items():
        if 1 < len(keys) == len(dict(keys)):
            for index, key in keys:
                new_keys[index][key] = role if isinstance(role, str) else keys[0][1]
    return [facts.renamed(above, new) if new else facts for facts, new in zip(records, new_keys, strict=True)]


def _moved_files(records: Sequence[Facts]) -> list[Facts]:
    """Pair the inputs and sources that are equal, and lay in each run's own folder or outside the checkout."""
    own_folders = {"/"}
    for facts in records:
        if facts.value("base_dir") and facts.value("git", "root"):
            own_folders.add(os.path.relpath(facts.value("base_dir"), facts.value("git", "root")) + "/")

    def may_move(name: str) -> bool:
        return any(name[: index + 1] in own_folders for index, letter in enumerate(name) if letter == "/")

    for above, digest_fields in ((_INPUTS, [("sha256",), ("sample_sha256",)]), (_SOURCES, [()])):
        roles = []
        for facts in records:
            table = {}
            for name in filter(may_move, facts.keys(*above)):
                digests = [facts.value(*above, name, *field) for field in digest_fields]
                if any(digests):
                    table[name] = (os.path.basename(name), next(filter(None, digests)))
            roles.append(table)
        records = _paired(_arguments_that_name(records, roles), above, roles)
    return list(records)


def _arguments_that_name(records: Sequence[Facts], roles: Sequence[Mapping[str, object]]) -> Sequence[Facts]:
    """Do not compare an argument that names, in each record, the file with one role."""
    if not all(roles):
        return records
    gaps = []
    for flag in records[0].keys(*_ARGUMENTS):
        values = [str(facts.value(*_ARGUMENTS, flag)) for facts in records]
        named = {table.get(value) for table, value in zip(roles, values, strict=True)}
        if len(set(values)) > 1 and len(named) == 1 and None not in named:
            gaps.append(Unknown(dotted((*_ARGUMENTS, flag)), Cause.IRRELEVANT))
    return [facts.but(gaps=gaps) for facts in records] if gaps else records


def _shortest_endings(names: set[str]) -> dict[str, str]:
    """Return the fewest last steps of each path that tell it from the others."""
    endings = {name: [name[index:] for index in range(len(name)) if name[index - 1] == "/"] for name in names}
    counts = Counter(ending for own in endings.values() for ending in own)
    shortest = {}
    for name, own in endings.items():
        shortest[name] = min((ending for ending in own if counts[ending] == 1), key=len, default=name)
    return shortest


def _rough_role(name: str, facts: Facts) -> tuple[str, str]:
    """Return an output's suffix, and the word with which the script begins a file's name, such as `model`."""
    stem, suffix = os.path.splitext(os.path.basename(name))
    given = re.split(r"[^\w.-]", " ".join(facts.value("run", "command") or ()))
    word = re.match(r"[A-Za-z]{3,}", stem)
    return suffix, word[0] if word and suffix and stem not in given and stem + suffix not in given else ""


def _outputs_by_role(records: Sequence[Facts]) -> list[Facts]:
    """Pair `out/a/model.pt` with `out/b/model.pt`; and of what is left, `model-a.pt` with `model-b.pt`."""
    by_ending = [_shortest_endings(facts.keys(*_OUTPUTS)) for facts in records]
    records = _paired(records, _OUTPUTS, by_ending)
    rough = [{name: _rough_role(name, facts) for name in facts.keys(*_OUTPUTS)} for facts in records]
    records = _paired(records, _OUTPUTS, rough)
    # An output that only some runs declared may well have been written by the others. Any other may be a cache.
    undeclared = {_OUTPUTS: unlisted(dotted(_OUTPUTS), Cause.NOT_HELD)}
    return [facts.but(partial=undeclared | facts.partial) for facts in records]


def _inexact_inputs(records: Sequence[Facts]) -> list[Facts]:
    """Take an input that was too large to hash for the same if its time is too. Its size is in its samples' digest."""
    settled = []
    for name in records[0].keys(*_INPUTS):
        times = {facts.value(*_INPUTS, name, "modified") for facts in records}
        if len(times) == 1 and None not in times:
            settled.append(Unknown(f"inputs.{name}.sha256", Cause.WITHHELD, "it was too large to hash"))
    return [facts.but(gaps=settled) if settled else facts for facts in records]


def _inputs_that_others_could_miss(records: Sequence[Facts]) -> list[Facts]:
    """Do not take an input for absent in a run whose watch saw less than another's, or that had it in a cache."""
    ways: dict[str, set[str]] = {}
    for facts in records:
        for name in facts.keys(*_INPUTS):
            ways.setdefault(name, set()).add(facts.value(*_INPUTS, name, "found_by"))
    caches = [facts.values_under("run", "caches") for facts in records]
    uncertain = {"glimpse": Cause.NOT_HELD}
    if all(table == caches[0] for table in caches):
        uncertain["cache"] = Cause.IRRELEVANT
    causes = {
        name: uncertain[min(found)] for name, found in ways.items() if found and found <= uncertain.keys()
    }
    sights = [(facts.is_watched, facts.value("run", "watched_by") == "library") for facts in records]
    best_sight = max(sights, default=(False, False))
    # The library does not guess from arguments, as the audit hook must.
    guessed = [
        Unknown(f"inputs.{name}", Cause.NOT_HELD) for name, found in ways.items() if found == {"argument"}
    ]
    aligned = []
    for facts, sight in zip(records, sights, strict=True):
        missed = causes.keys() - facts.keys(*_INPUTS)
        if missed:
            facts = facts.but(gaps=[Unknown(f"inputs.{name}", causes[name]) for name in missed])
        if guessed and sight[1]:
            facts = facts.but(gaps=guessed)
        if sight < best_sight:
            facts = facts.but(partial={_INPUTS: unlisted("inputs", Cause.NOT_HELD)} | facts.partial)
        aligned.append(facts)
    return aligned


def _inputs_that_others_made(records: Sequence[Facts]) -> list[Facts]:
    """Pass over a file that one run downloaded or prepared, and that the next found there. A checkpoint is no such."""
    written = [
        facts.values_under(*_OUTPUTS) | facts.values_under("run", "other_outputs") for facts in records
    ]
    made = {(path[2], digest) for table in written for path, digest in table.items()}
    if not made or any(map(is_told_to_resume, records)):
        return list(records)
    shared = set()
    for facts in records:
        for name in facts.keys(*_INPUTS) - facts.keys(*_OUTPUTS):
            is_cached = "cache/" in name or not looks_like_checkpoint(name)
            if (name, facts.value(*_INPUTS, name, "sha256")) in made and is_cached:
                shared.add(name)
    aligned = []
    for facts, table in zip(records, written, strict=True):
        own = shared.intersection(path[2] for path in table) - facts.keys(*_INPUTS) if shared else ()
        gaps = [Unknown(f"inputs.{name}", Cause.IRRELEVANT) for name in own]
        aligned.append(facts.without(_OUTPUTS, own).but(gaps=gaps) if own else facts)
    return aligned


def _own_files(records: Sequence[Facts]) -> Sequence[Facts]:
    """Among many runs that each have files of their own, number those files, so that each is no column by itself."""
    for above in (_INPUTS, _SOURCES, _OUTPUTS):
        names = [facts.keys(*above) for facts in records]
        holders = Counter(name for own in names for name in own)
        rare = {name for name, count in holders.items() if count < _SHARE_OF_RARE * len(records)}
        if len(rare) <= _MOST_RARE_FILES:
            continue
        numbered = []
        for facts, own in zip(records, names, strict=True):
            new_keys = {name: f"(own file {number})" for number, name in enumerate(sorted(own & rare), 1)}
            numbered.append(facts.renamed(above, new_keys))
        records = numbered
    return records


def _metrics_that_count(records: Sequence[Facts]) -> list[Facts]:
    """Leave out times and speeds; and all metrics if the results were declared, and those are equal."""
    names = {name for facts in records for name in facts.keys(*_METRICS)}
    if not names:
        return list(records)
    outputs = [facts.values_under(*_OUTPUTS) for facts in records]
    is_declared = any(facts.value("run", "are_outputs_declared") for facts in records)
    is_settled = is_declared and all(table == outputs[0] for table in outputs)
    left_out = names if is_settled else set(filter(is_incidental, names))
    # Another run may well have computed a metric that it did not write down.
    unwritten = {_METRICS: unlisted(dotted(_METRICS), Cause.IRRELEVANT)}
    return [facts.without(_METRICS, left_out).but(partial=facts.partial | unwritten) for facts in records]


def _outputs_by_value(records: Sequence[Facts]) -> list[Facts]:
    """Give one digest to the outputs that differ only in times, paths, spelling, or what was there before the run."""
    first_seen: dict[str, str] = {}
    aligned = []
    for facts in records:
        same = {}
        for (*_, name), values in facts.values_under("run", "output_values").items():
            digest = facts.value(*_OUTPUTS, name) or "inexact"
            if values.startswith(APPENDED):
                digest = values.removeprefix(APPENDED)
            same[(*_OUTPUTS, name)] = first_seen.setdefault(
                values, values if digest.startswith("inexact") else digest
            )
        aligned.append(facts.changed(same) if same else facts)
    return aligned


def marks_of(facts: Facts) -> Any:
    """Return a run's marks. One that was told to resume began at an unknown step, unless its optimizer tells."""
    tracks = facts.value(*_STEPS)
    if not tracks or not is_told_to_resume(facts):
        return tracks
    return [{**track, "start": track.get("start") or None} for track in tracks]


def _common_marks(records: Sequence[Facts]) -> list[Facts]:
    """Put a digest of the marks that all runs have in place of each run's marks."""
    with_marks = [facts for facts in records if facts.value(*_STEPS)]
    if not with_marks:
        return list(records)
    digests = iter(comparable_digests(list(map(marks_of, with_marks))) or [""] * len(with_marks))
    aligned = []
    for facts in records:
        digest = next(digests) if facts.value(*_STEPS) else ""
        gaps = [] if digest else [Unknown(dotted(_STEPS), Cause.IRRELEVANT)]
        aligned.append(facts.changed({_STEPS: digest}).but(gaps=gaps))
    return aligned


def _inexact_outputs(records: Sequence[Facts]) -> list[Facts]:
    """Do not compare an output's digest with the digest of its samples, which another run had no time to better."""
    gaps = []
    for name in records[0].keys(*_OUTPUTS):
        digests = {facts.value(*_OUTPUTS, name) for facts in records} - {None, "missing"}
        if len({digest.startswith("inexact") for digest in digests}) > 1:
            gaps.append(Unknown(f"run.outputs.{name}", Cause.FAILED, "only one run had time to hash it"))
    return [facts.but(gaps=gaps) if gaps else facts for facts in records]


def _steps_of_a_script(records: Sequence[Facts]) -> list[Facts]:
    """Do not compare the arguments of a script's steps with those of a run that has not seen them all.

    A watch adds each further Python step under its name, with how often it ran.
    """
    types = {type(value) for facts in records for value in facts.values_under(*_ARGUMENTS).values()}
    commands = {repr(facts.value("run", "command")) for facts in records if facts.is_watched}
    if int not in types or len(commands) > 1:
        return list(records)
    too_early = Unknown(dotted(_ARGUMENTS), Cause.TOO_EARLY, "not all of the script's steps were seen")
    return [
        facts if facts.value("run", "exit_code") == 0 else facts.but(gaps=[too_early]) for facts in records
    ]


def _conda_exports(records: Sequence[Facts]) -> list[Facts]:
    """Compare the `pip:` lists of conda exports whole. Each has all that pip installed, if not all that Python has."""
    if not all(_PACKAGES in facts.partial and facts.keys("conda", "packages") for facts in records):
        return list(records)
    return [
        facts.but(partial={path: gap for path, gap in facts.partial.items() if path != _PACKAGES})
        for facts in records
    ]


def _with_versions(facts: Facts, versions: Mapping[str, str], records: Sequence[Facts]) -> Facts:
    """Return facts that know the versions of some more packages, and nothing else that the records have of those."""
    if not versions:
        return facts
    other = facts.changed({(*_PACKAGES, name, "version"): version for name, version in versions.items()})
    settled = {dotted((*_PACKAGES, name, *field)) for name in versions for field in ((), ("version",))}
    # A record that knew no version at all says so in one pattern, beside what it says of each package.
    settled |= {dotted(_PACKAGES), dotted((*_PACKAGES, "*", "version"))}
    other.gaps = {pattern: gap for pattern, gap in facts.gaps.items() if pattern not in settled}
    rest = {(*_PACKAGES, name, "commit") for name in versions}
    for record, name in itertools.product(records, versions):
        rest.update(path[:3] for path in record.values_under(*_PACKAGES, name) if path[2] != "version")
    return other.but(gaps=[Unknown(dotted(path), Cause.IRRELEVANT) for path in sorted(rest)])


def _conditional_pins(records: Sequence[Facts]) -> list[Facts]:
    """Compare the versions that a list pins under markers, unless a marker that failed explains the difference."""
    pins: dict[str, dict[int, list[str]]] = {}
    for index, facts in enumerate(records):
        for match in filter(None, map(CONDITIONAL_PIN.fullmatch, facts.gaps)):
            pins.setdefault(match[1], {})[index] = match[2].split()
    versions: list[dict[str, str]] = [{} for _ in records]
    for name, choices in pins.items():
        others = (facts for index, facts in enumerate(records) if index not in choices)
        installed = [facts.value(*_PACKAGES, name, "version") for facts in others]
        spelled = {}
        for index, allowed in choices.items():
            by_value = set(map(version_by_value, allowed))
            fitting = (version for version in installed if version and version_by_value(version) in by_value)
            spelled[index] = next(fitting, " or ".join(allowed))
        # Where the marker fails, a whole list still rules out any other version. A partial one does not.
        is_whole = all(_PACKAGES not in records[index].partial for index in choices)
        is_decided = all(installed) and (is_whole or not installed or set(spelled.values()) <= set(installed))
        if is_decided or len(set(spelled.values())) > 1:
            for index, version in spelled.items():
                versions[index][name] = version
    return [_with_versions(facts, own, records) for facts, own in zip(records, versions, strict=True)]


def _python_packages_of_conda(facts: Facts) -> dict[str, str]:
    """Return the version of each Python package that conda installed, by the name that pip knows it by."""
    versions = {}
    for name in sorted(facts.keys("conda", "packages")):
        version, build = (facts.value("conda", "packages", name, field) for field in ("version", "build"))
        # conda's `tzdata` or `zstd` is not the Python package of that name.
        if version and (name in _PIP_NAMES or _BUILT_FOR_PYTHON.search(build or "")):
            versions[_PIP_NAMES.get(name) or str(canonicalize_name(name))] = version
    return versions


def _conda_beside_pip(records: Sequence[Facts]) -> list[Facts]:
    """Compare a conda export's Python packages with those of records that have no conda packages to compare."""
    if not any(_PACKAGES in facts.partial for facts in records):
        return list(records)
    without_conda = [facts for facts in records if not facts.values_under("conda", "packages")]
    aligned = []
    for facts in records:
        versions = {}
        of_conda = _python_packages_of_conda(facts) if _PACKAGES in facts.partial else {}
        for name in of_conda.keys() - facts.keys(*_PACKAGES):
            listed = list(filter(None, (other.value(*_PACKAGES, name, "version") for other in without_conda)))
            # conda's version lacks an ending such as `+cu121` or `.post300`.
            own = version_by_value(of_conda[name])
            fitting = (item for item in listed if own in map(version_by_value, (item, _ENDING.sub("", item))))
            if listed:
                versions[name] = next(fitting, of_conda[name])
        aligned.append(_with_versions(facts, versions, records))
    return aligned


def aligned(records: Sequence[Facts]) -> list[Facts]:
    """Return the records as they are to be compared with each other."""
    for step in (
        _moved_files,
        _inputs_that_others_made,
        _outputs_by_value,
        _common_marks,
        _outputs_by_role,
        _own_files,
        _inexact_outputs,
        _metrics_that_count,
        _inexact_inputs,
        _inputs_that_others_could_miss,
        _steps_of_a_script,
        _conda_exports,
        _conda_beside_pip,
        _conditional_pins,
    ):
        records = step(records)
    return list(records)


def with_kinds_for(records: Sequence[Facts], table: FieldTable) -> FieldTable:
    """Return the table, with the context fields that stand for the code where another tool saved a patch."""
    with_patch = []
    for facts in records:
        digest = facts.at(("git", "changes_sha256"))
        if (
            facts.value(*_OTHER_TOOLS_PATCH)
            and isinstance(digest, Unknown)
            and digest.cause is not Cause.FAILED
        ):
            with_patch.append(facts)
    paths = [_OTHER_TOOLS_PATCH] if len(with_patch) == len(records) else []
    has_clean_checkout = any(facts.value(*_IS_DIRTY) is False for facts in records)
    if has_clean_checkout and any(facts.value(*_IS_DIRTY) for facts in with_patch):
        paths.append(_IS_DIRTY)
    return table.extended({path: replace(table.templates[path], kind=Kind.CODE) for path in paths})
