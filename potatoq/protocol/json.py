"""Kombu's JSON, type markers included, without building a new codec for each call."""

import json
from typing import Any

from kombu.utils.json import JSONEncoder, object_hook

_decode_plain = json.JSONDecoder().decode
_decode_marked = json.JSONDecoder(object_hook=object_hook).decode
_encode = JSONEncoder().encode


def dumps(value: Any) -> bytes:
    """Return the very bytes that Kombu would write: old Celery compares chord members by them."""
    text: str = _encode(value)
    return text.encode()


def loads(data: bytes) -> Any:
    text = data.decode()
    # The hook is a Python call for every object, and most documents hold no marker.
    return _decode_marked(text) if "__type__" in text else _decode_plain(text)
