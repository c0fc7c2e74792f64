"""Celery's helpers for storing values as text."""

import base64

from potatoq.protocol.failures import UnpickleableExceptionWrapper
from potatoq.protocol.failures import pickleable as get_pickleable_exception

__all__ = ["UnpickleableExceptionWrapper", "b64decode", "b64encode", "get_pickleable_exception"]


def b64encode(s: str | bytes) -> str:
    return base64.b64encode(s.encode() if isinstance(s, str) else s).decode()


def b64decode(s: str | bytes) -> bytes:
    return base64.b64decode(s)
