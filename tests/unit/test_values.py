"""A script's plain values come back as they were, and its variables follow another process's."""

from collections import Counter, defaultdict, deque

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_ntp import values
from megatron_ntp.snapshots.variables import Variables

KEYS = st.none() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)
PLAIN = st.recursive(
    KEYS | st.booleans() | st.sets(st.integers(), max_size=1),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS | st.tuples(KEYS), inner)
        | st.lists(inner).map(lambda items: deque(items, 3))
    ),
    max_leaves=8,
)


@given(PLAIN)
def test_a_value_keeps_its_types(value):
    assert repr(values.loads(values.dumps(value))) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        ["tensor", "int"],
        Counter("aab"),
        defaultdict(list, a=[1]),
        torch.arange(6, dtype=torch.bfloat16).view(2, 3).T,
        torch.tensor(True),
        torch.empty(0, 3),
        numpy.float32(0.1),
        numpy.eye(2, dtype=int),
        float("nan"),
    ],
    ids=repr,
)
def test_so_do_tensors_arrays_and_collections(value):
    assert repr(values.loads(values.dumps(value, 100))) == repr(value)


def test_what_is_not_plain_is_named():
    looped = []
    looped.append(looped)
    for value, why in [
        ({"a": [print]}, "builtin_function"),
        (torch.nn.Parameter(torch.ones(1)), "Parameter"),
        (torch.zeros(2000), "too large"),
        ([0] * 100, "too large"),
    ]:
        with pytest.raises(values.NotPlain, match=why):
            values.dumps(value, 100)
    with pytest.raises(values.NotPlain, match="contains itself"):
        values.dumps(looped)


ENTRIES = st.dictionaries(st.sampled_from("abcd"), st.integers(0, 2) | st.lists(st.integers(0, 1)))


@given(ENTRIES, ENTRIES, ENTRIES)
def test_changes_take_a_dictionary_to_the_same_state_from_any_other(start, theirs, ours):
    sender, receiver = dict(start), dict(start)
    followed = [Variables(entries, 1000) for entries in (sender, receiver)]
    for entries, later in ((sender, theirs), (receiver, ours)):
        entries.clear()
        entries.update(later)
    followed[1].apply(followed[0].changes())
    assert receiver == theirs


def test_what_has_not_changed_or_is_not_plain_stays_a_ranks_own():
    sender, receiver = ({"rank": rank, "seen": [], "file": None} for rank in (0, 1))
    followed = [Variables(entries, 1000) for entries in (sender, receiver)]
    sender["seen"].append(7)
    sender["file"], receiver["file"] = object(), (own := object())
    followed[1].apply(followed[0].changes())
    assert receiver == {"rank": 1, "seen": [7], "file": own}
