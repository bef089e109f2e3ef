"""What the callbacks add to an attempt: a record from each node, and drift from the checkpoint being resumed."""

import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .._compare.compare import compare
from .._compare.rule import Rule
from .._model.document import Document
from .._probes.schedulers.launcher import process_group
from .._probes.torch import noting_callers_threads
from .._storage.checkpoints import CHECKPOINT_TAG
from .._storage.facts import Facts
from .._storage.run import Opener, Run
from .._system.errors import NshenvError, warn
from .._system.time_limit import deadline_in, or_warning
from ..cluster._gather import gather_as_json
from .attempt import Attempt
from .ranks import Team

_MERGED = ("params", "inputs")
"""What a trainer finds of these has the user's among them. Any other option of the user's wins."""
_OWN_TO_EACH_NODE = ("context", "seed", "run")

_log = logging.getLogger("nshenv")


class Resumed(NamedTuple):
    """The checkpoint from which a trainer goes on."""

    text: object
    """What it holds under nshenv's key; None if nothing."""


def _attempts_up_to(resumed: Resumed | None, attempt: Attempt) -> Iterator[Document]:
    """Yield the attempt that wrote the checkpoint, and then those before it."""
    if resumed is None:
        return
    if not isinstance(resumed.text, str):
        if attempt.options.on_drift == "error":
            _log.warning("Drift cannot be measured: this callback did not write a record into the checkpoint")
        return
    try:
        saved = (
            Opener().from_text(resumed.text.removeprefix(CHECKPOINT_TAG), "the checkpoint's record").document
        )
    except NshenvError as error:
        warn("Drift cannot be measured", error)
        return
    if saved.get("run"):
        # A checkpoint holds the record of the start. The one in the folder also has what the watch saw.
        in_folder = attempt.accepted_before()
        for document in in_folder:
            if document.get("captured_at") == saved.get("captured_at"):
                yield document
                yield from in_folder
                return
    yield saved


def _warn_if_nodes_differ(nodes: list[Document], rule: Rule) -> None:
    labels = [Run(node).node for node in nodes]
    if None in labels or len(set(labels)) < len(labels):
        labels = [f"node {index}" for index in range(len(nodes))]
    facts = [Facts(node) for node in nodes]
    between = compare(facts, rule.ignoring(*_OWN_TO_EACH_NODE), list(map(str, labels)), noun="nodes")
    if between.significant:
        _log.warning("The nodes of this run differ. %s", between)


def begin_training(
    attempt: Attempt,
    team: Team,
    resumed: Resumed | None,
    find_options: Callable[[], Mapping[str, Any]],
    *,
    watch: bool,
    is_async: bool = False,
) -> None:
    """Begin an attempt on every rank of a trainer. Rank 0 judges for all.

    `find_options` gives the options of the capture that the trainer knows. It may run the user's code.
    """
    given = attempt.options.capture

    def capture() -> Document:
        # The time starts here, since the wait for the other ranks is not nshenv's.
        attempt.deadline = deadline_in(attempt.options.timeout)
        found = {key: value for key, value in find_options().items() if key in _MERGED or key not in given}
        return attempt.capture_self(**found)

    nodes: list[Document] = []
    if team.may_span_nodes and process_group():
        texts = gather_as_json(capture)
        if attempt.writes:
            nodes = [json.loads(text) for text in texts.values()]
    elif attempt.writes:
        with noting_callers_threads():
            own = or_warning("The environment was not recorded", math.inf, capture)
        nodes = [own] if own else []
    if len(nodes) > 1:
        failure = "The nodes could not be compared"
        or_warning(failure, math.inf, lambda: _warn_if_nodes_differ(nodes, attempt.options.rule))

    # A trainer is often given its data ready-made. Whoever names the inputs has seen to that.
    unseen = []
    if given.get("inputs") is None:
        unseen.append("data that it read before training began was neither watched nor named in inputs=")
    attempt.earlier = lambda: _attempts_up_to(resumed, attempt)
    attempt.begin(nodes, team=team, watch=watch, unseen=unseen, is_async=is_async)
