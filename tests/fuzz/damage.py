"""What the fuzz tests share: their budget, and ways to cut and damage an input."""

import gc
import json
import os
import time
from itertools import pairwise

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st

SEED = os.environ.get("FUZZ_SEED")
"""Set by scripts/fuzz, which also gets ten times the examples."""

DEEP = "[" * 100_000
"""More than any JSON parser follows."""

JUNK = [None, True, 0, -1, 1.5, 10**400, float("inf"), "", "x", "7" * 5000, "\ud800", "a\0", DEEP]
JUNK += [[], [None], ["x"], [{}], [[1]], {}, {"x": 1}, {"type": "x"}, {"text": 1}]

PLACES = st.integers(0, 9999)
CUTS = st.lists(PLACES, max_size=12)
SWAPS = st.lists(st.tuples(PLACES, st.sampled_from(range(len(JUNK) + 1))), min_size=1, max_size=2)


def fuzz(examples):
    chosen = settings(
        max_examples=examples * (10 if SEED else 1),
        derandomize=not SEED,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(int(SEED))(chosen(test)) if SEED else chosen(test)


def texts(*pieces, most=12):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


def splices(*pieces):
    """For `spliced`: where, how much goes, and what comes in."""
    return st.lists(st.tuples(PLACES, st.integers(0, 8), st.sampled_from(pieces)), min_size=1, max_size=3)


def spliced(text, edits):
    for place, length, piece in edits:
        place %= len(text) + 1
        text = text[:place] + piece + text[place + length :]
    return text


def cut(whole, cuts):
    places = sorted({0, len(whole), *(place % (len(whole) + 1) for place in cuts)})
    return [whole[start:end] for start, end in pairwise(places)]


def swapped(value, swaps):
    """A copy of JSON data in which some values, at any depth, are junk or missing."""
    value = json.loads(json.dumps(value))
    for place, which in swaps:
        if slots := list(_slots(value)):
            owner, key = slots[place % len(slots)]
            if which == len(JUNK):
                del owner[key]
            else:
                owner[key] = json.loads(json.dumps(JUNK[which]))
    return value


def _slots(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _slots(value[key])


def assert_linear(work, size):
    """Eight times the input costs eight times the CPU if all is well, and 64 times if it is quadratic."""

    def cost(size, times):
        start = time.thread_time()
        for _ in range(times):
            work(size)
        return time.thread_time() - start

    # Both readings are of the same length, so that a coarse clock or a busy neighbour spoils them alike.
    gc.disable()  # a collection's cost depends on the tests that ran before
    try:
        assert any((whole := cost(size, 1)) < 0.1 or whole < 4 * cost(size // 8, 8) for _ in range(5))
    finally:
        gc.enable()
