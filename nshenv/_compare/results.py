"""Whether runs came to the same results, and what to suspect if they did not and nothing recorded differs."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Literal

from .._regex import regex
from .._storage.facts import Cause, Facts

Results = Literal["equal", "different"]

# Matches the last part of a name in lower case, with `_` for `-`. `resume_lr` and `warm_restart` do not ask.
_ASKS_TO_RESUME = regex(
    r"""(?x) ((\w+_)?(auto)?resume | (auto_)?(restore|restart|continue))
             (_(from|if|exists?|last|latest|train|training|run|checkpoint|ckpt|state|path|dir|file|step|epoch|id|mode))*
    | (load|(\w+_)?from)_(checkpoint|ckpt) | ckpt_path"""
)
_OFF = ("false", "none", "null", "no", "0", "")
_CHECKPOINT = regex(r"(?i)ckpt|checkpoint|\.(safetensors|distcp)$|(^|/)(last|latest)[^/]*$")


def looks_like_checkpoint(name: str) -> bool:
    return bool(_CHECKPOINT.search(name))


@functools.lru_cache(maxsize=4096)
def asks_to_resume(name: str) -> bool:
    """Return whether a flag, a variable or a parameter of this name asks to resume."""
    last_part = re.split(r"[ .]", name)[-1].lstrip("-+~")
    return bool(_ASKS_TO_RESUME.fullmatch(last_part.lower().replace("-", "_")))


def is_told_to_resume(facts: Facts) -> bool:
    settings = facts.values_under("run", "arguments") | facts.values_under("params")
    return any(
        asks_to_resume(path[-1]) and str(value).lower() not in _OFF for path, value in settings.items()
    )


def results_of(records: Sequence[Facts]) -> Results | None:
    """Return how the aligned records' exit codes, outputs and metrics compare; None if that is not known."""
    outputs = [facts.values_under("run", "outputs") for facts in records]
    exit_codes = {facts.value("run", "exit_code") for facts in records}
    if len(exit_codes - {None}) > 1:
        return "different"
    metrics = [facts.values_under("run", "metrics") for facts in records]
    for path in set().union(*outputs, *metrics, [("run", "steps")]):
        values = {facts.at(path) for facts in records if facts.knows(*path)}
        if len(values - {None}) > 1:
            return "different"
    gaps = [gap for facts in records for gap in facts.gaps.values() if gap.cause is Cause.FAILED]
    has_failure = any(gap.name.startswith("run.outputs") for gap in gaps)
    digests = outputs[0].values()
    are_exact = bool(digests) and not any(digest.startswith(("missing", "inexact")) for digest in digests)
    is_same_set = all(table.keys() == outputs[0].keys() for table in outputs)
    return "equal" if are_exact and is_same_set and not has_failure and None not in exit_codes else None


def suspects(records: Sequence[Facts]) -> Iterator[str]:
    """Yield what may have made the results differ, although no record shows it."""
    for name in sorted(
        {name for facts in records for name, gap in facts.gaps.items() if gap.cause is Cause.FAILED}
    ):
        if name.startswith("inputs."):
            yield f"the input {name.removeprefix('inputs.').removesuffix('.sha256')}, whose content is unknown"
    if any(facts.value("run", "is_torch_seeded") is False for facts in records):
        yield "torch was never seeded"
    yield from sorted({item for facts in records for item in facts.value("run", "unseeded") or ()})
    for name in sorted(records[0].keys("run", "listed_folders")):
        digests = {facts.value("run", "listed_folders", name) for facts in records} - {None}
        if len({digest.partition(" ")[0] for digest in digests}) > 1:
            yield f"the folder {name}, which was listed, held other names"
        elif len(digests) > 1:
            yield f"the folder {name} was listed in another order"
    if any(facts.at(("environment_variables", "PYTHONHASHSEED")) in (None, "random") for facts in records):
        yield "PYTHONHASHSEED was unset, so the order of sets varies"
    if any(map(is_told_to_resume, records)):
        yield "a run was told to resume"
    with_gpus = [facts for facts in records if facts.value("hardware", "gpu_count")]
    if any(facts.value("torch", "deterministic_algorithms") is False for facts in with_gpus):
        yield "GPU kernels were allowed to be nondeterministic"
    for reason in sorted({reason for facts in records for reason in facts.unseen}):
        yield f"a watch missed some of its run, as {reason}"
    yield "what a watch does not see, such as the clock, the network or the timing of threads"
