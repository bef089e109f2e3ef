"""Whether runs came to the same results, and what to suspect if they did not and nothing recorded differs."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from .._model.document import spelling
from .._storage.facts import Facts

Results = Literal["equal", "different"]

RESUMING = re.compile(r"(?i).*(resum|ckpt[-_]path|from[-_]checkpoint).*")
"""Matches the name of a flag, a variable or a parameter that asks to resume."""


def results_of(records: Sequence[Facts]) -> Results | None:
    """Return how the aligned records' exit codes and declared outputs compare; None if that is not known."""
    outputs = [facts.values_under("run", "outputs") for facts in records]
    exit_codes = {facts.value("run", "exit_code") for facts in records}
    if len(exit_codes - {None}) > 1:
        return "different"
    for path in set().union(*outputs):
        if len({table[path] for table in outputs if path in table}) > 1:
            return "different"
    has_failure = any(gap.name.startswith("run.outputs") for facts in records for gap in facts.failures())
    digests = outputs[0].values()
    are_exact = bool(digests) and not any(
        digest == "missing" or digest.startswith("inexact") for digest in digests
    )
    is_same_set = all(table.keys() == outputs[0].keys() for table in outputs)
    return "equal" if are_exact and is_same_set and not has_failure and None not in exit_codes else None


def _asks_to_resume(facts: Facts) -> bool:
    settings = facts.values_under("run", "arguments") | facts.values_under("params")
    return any(
        RESUMING.fullmatch(path[-1]) and spelling(value) != "false" for path, value in settings.items()
    )


def suspects(records: Sequence[Facts]) -> Iterator[str]:
    """Yield what may have made the results differ, although no record shows it."""
    if any(facts.value("run", "is_torch_seeded") is False for facts in records):
        yield "torch was never seeded"
    if any(facts.at(("environment_variables", "PYTHONHASHSEED")) in (None, "random") for facts in records):
        yield "PYTHONHASHSEED was unset, so the order of sets varies"
    if any(map(_asks_to_resume, records)):
        yield "a run was told to resume"
    for facts in records:
        if facts.value("hardware", "gpu_count") and facts.value("torch", "deterministic_algorithms") is False:
            yield "GPU kernels were allowed to be nondeterministic"
            break
    for reason in sorted({reason for facts in records for reason in facts.unseen}):
        yield f"a watch missed some of its run, as {reason}"
    yield "randomness and reads that a watch does not see, such as an unseeded `random` or native code's files"
