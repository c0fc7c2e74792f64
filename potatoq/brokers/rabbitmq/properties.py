"""A message's properties and headers, as AMQP encodes them."""

from struct import Struct
from struct import error as StructError
from typing import Any

from amqp import Message as AmqpMessage
from amqp.exceptions import FrameSyntaxError
from amqp.serialization import decode_properties_basic, loads

from potatoq.exceptions import PublishError
from potatoq.protocol.message import UnreadableMessage

_HAS_HEADERS = 0x20
_NO_TIME_LIMITS, _EMPTY_TABLE = b"A\0\0\0\2VV", b"F\0\0\0\0"
_read_size, _read_integer, _read_float = (Struct(code).unpack_from for code in (">I", ">i", ">d"))


def encode_properties(**properties: Any) -> bytes:
    try:
        return bytes(AmqpMessage(**properties)._serialize_properties())
    except (FrameSyntaxError, StructError, TypeError, ValueError, AttributeError) as error:
        raise PublishError(
            "AMQP cannot carry this message. Headers hold text, 64-bit numbers, times, lists and dicts, a "
            f"priority is 0 to 255, and an id has at most 255 bytes ({type(error).__name__})."
        ) from None


def decode_properties(encoded: bytes) -> dict[str, Any]:
    try:
        try:
            return _decode_a_tasks(encoded)
        except ValueError:
            properties: dict[str, Any] = decode_properties_basic(encoded, 0)[0]
            return properties
    except Exception as error:  # such as a timestamp that Python cannot hold
        raise UnreadableMessage(f"its AMQP headers cannot be read ({type(error).__name__})") from error


def _decode_a_tasks(encoded: bytes) -> dict[str, Any]:
    """py-amqp takes longer over a task's headers than a slot over the rest of a small task."""
    if encoded[0] < 0xE0:
        raise ValueError("It lacks a content type, an encoding or headers.")
    start = 3 + encoded[2]
    start += 1 + encoded[start]
    end = start + 4 + _read_size(encoded, start)[0]
    others = b"%c%b%b" % (encoded[0] ^ _HAS_HEADERS, encoded[1:start], encoded[end:])
    properties: dict[str, Any] = decode_properties_basic(others, 0)[0]
    properties["application_headers"] = _plain_table(encoded, start + 4, end)
    return properties


def _plain_table(encoded: bytes, at: int, end: int) -> dict[str, Any]:
    table: dict[str, Any] = {}
    while at < end:
        name_end = at + 1 + encoded[at]
        name, kind = encoded[at + 1 : name_end].decode(), chr(encoded[name_end])
        at = name_end + 1
        if kind == "V":
            table[name] = None
        elif kind == "S":
            start = at + 4
            at = start + _read_size(encoded, at)[0]
            table[name] = encoded[start:at].decode()
        elif kind == "I":
            table[name], at = _read_integer(encoded, at)[0], at + 4
        elif kind == "t":
            table[name], at = bool(encoded[at]), at + 1
        elif kind == "d":
            table[name], at = _read_float(encoded, at)[0], at + 8
        elif encoded.startswith(_NO_TIME_LIMITS, name_end):
            table[name], at = [None, None], name_end + len(_NO_TIME_LIMITS)
        elif encoded.startswith(_EMPTY_TABLE, name_end):
            table[name], at = {}, name_end + len(_EMPTY_TABLE)
        elif kind in "AF":
            (table[name],), at = loads(kind, encoded, at)
        else:
            raise ValueError("A header has a rare type.")
    return table
