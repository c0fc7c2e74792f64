"""Our reading of a task's headers agrees with py-amqp's."""

from datetime import datetime
from decimal import Decimal

import pytest
from amqp.serialization import decode_properties_basic

from potatoq.brokers.rabbitmq.properties import decode_properties, encode_properties
from potatoq.protocol.message import UnreadableMessage

PLAIN = [
    None,
    "",
    "żółć",
    "x" * 300,
    0,
    -7,
    True,
    False,
    0.5,
    [None, 3],
    [None, None],
    {},
    {"a": {"b": ["c"]}},
]
RARE = [b"\xff", 2**40, Decimal("1.5"), datetime(2030, 1, 2)]


def encoded(headers, **more):
    properties = {"content_type": "application/json", "content_encoding": "utf-8", **more}
    return encode_properties(application_headers=headers, priority=3, correlation_id="id", **properties)


@pytest.mark.parametrize("value", PLAIN + RARE, ids=lambda value: repr(value)[:20])
@pytest.mark.parametrize("more", [{}, {"content_type": None}, {"content_encoding": ""}], ids=str)
def test_every_type_of_header_is_read_as_py_amqp_reads_it(value, more):
    properties = encoded({"before": 1, "ü": value, "after": "end"}, **more)
    ours, theirs = decode_properties(properties), decode_properties_basic(properties, 0)[0]
    assert ours == theirs
    assert repr(ours["application_headers"]) == repr(theirs["application_headers"])


def test_properties_that_are_cut_short_are_unreadable():
    whole = encoded({str(number): value for number, value in enumerate(PLAIN)})
    for length in range(len(whole) - len("id")):
        with pytest.raises(UnreadableMessage):
            decode_properties(whole[:length])
