"""Kombu's JSON, type markers included. msgspec does the work wherever it gives the same values."""

import json
from typing import Any

import msgspec.json
from kombu.utils.json import JSONEncoder, object_hook

_decode = json.JSONDecoder(object_hook=object_hook).decode
_encode = JSONEncoder().encode
_decode_quickly = msgspec.json.Decoder().decode
_encode_quickly = msgspec.json.Encoder().encode


def dumps(value: Any) -> bytes:
    """Return the very bytes that Kombu would write: old Celery compares chord members by them."""
    text: str = _encode(value)
    return text.encode()


def dumps_compactly(value: Any) -> bytes:
    """Return bytes that mean what Kombu's would, in half the time if the value is plain."""
    try:
        data = _encode_quickly(value)
        # msgspec writes NaN as null, and dates, UUIDs and the like with no marker. This shows all of those.
        if _decode_quickly(data) == value:
            return data
    except Exception:  # a value's own comparison can raise anything
        pass
    return dumps(value)


def loads(data: bytes) -> Any:
    if b"__type__" not in data:
        try:
            return _decode_quickly(data)
        except msgspec.DecodeError:
            pass  # Python also writes NaN, infinities and lone surrogates
    return _decode(data.decode())
