"""The quick ways through JSON give the values that Kombu's own would."""

import enum
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kombu.utils import json as kombu_json

from potatoq.protocol import json

leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**200), 2**200),
    st.floats(),
    st.text(st.characters()),
    st.sampled_from(["\ud800", "__type__"]),
    st.binary(),
    st.datetimes(),
    st.dates(),
    st.uuids(),
    st.decimals(allow_nan=False),
)
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(values)
def test_either_side_reads_what_the_other_writes(value):
    written = kombu_json.dumps(value)
    # By repr, which tells 1 from 1.0 and takes NaN for NaN.
    meaning = repr(kombu_json.loads(written))
    assert repr(json.loads(written.encode())) == meaning
    assert repr(kombu_json.loads(json.dumps_compactly(value))) == meaning


class Colour(enum.Enum):
    RED = 1


@dataclass
class Point:
    x: int


@pytest.mark.parametrize("value", [{1}, Colour.RED, Point(1), object()])
def test_what_kombu_refuses_is_refused(value):
    with pytest.raises(TypeError, match="not JSON serializable"):
        json.dumps_compactly({"header": value})
