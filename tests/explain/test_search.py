"""The search alone, against made-up faults."""

import functools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nshenv._bisect.search import smallest_bad, to_blame
from nshenv._bisect.trials import Verdict

ITEMS = list(range(30))


def judge_of(cause, needs=None):
    """Bad if it has all of `cause`. With the first of `needs` and not the second, it cannot be judged."""

    @functools.cache
    def judge(mix):
        if needs and needs[0] in mix and needs[1] not in mix:
            return Verdict.UNKNOWN
        return Verdict.BAD if cause <= mix else Verdict.GOOD

    return lambda mix: judge(frozenset(mix)), judge.cache_info


@given(st.sets(st.sampled_from(ITEMS), min_size=1, max_size=4))
def test_it_finds_exactly_the_cause_in_few_trials(cause):
    judge, calls = judge_of(frozenset(cause))
    assert set(smallest_bad(ITEMS, judge)) == cause
    assert calls().misses <= len(cause) * (math.ceil(math.log2(len(ITEMS))) + 2)


@given(st.sampled_from(ITEMS), st.lists(st.sampled_from(ITEMS), min_size=2, max_size=2, unique=True))
def test_what_only_lets_a_mix_start_is_never_blamed(culprit, needs):
    judge, _ = judge_of(frozenset([culprit]), tuple(needs))
    assert to_blame(smallest_bad(ITEMS, judge), judge) == [culprit]


@pytest.mark.slow
def test_the_likely_items_are_tried_first():
    judge, calls = judge_of(frozenset([1]))
    assert (smallest_bad(ITEMS, judge, likely=2), calls().misses) == ([1], 3)
