"""Kombu's JSON envelope, in which brokers that do not speak AMQP keep a message."""

from binascii import a2b_base64, b2a_base64
from os import urandom

from kombu.exceptions import EncodeError

from potatoq.protocol import json
from potatoq.protocol.limits import ENVELOPE_TOO_LARGE, MAX_ENVELOPE_BYTES
from potatoq.protocol.message import Message, UnreadableMessage


def pack(message: Message, exchange: str, routing_key: str) -> bytes:
    """Return the envelope, with every property whose absence would stop a Celery worker."""
    properties = {
        "delivery_mode": 2,
        "priority": 0,
        **message.properties,
        "delivery_info": {"exchange": exchange, "routing_key": routing_key},
        "body_encoding": "base64",
        # Kombu files unacknowledged messages under the tag, so each publish needs its own.
        "delivery_tag": urandom(16).hex(),
    }
    raw = json.dumps_compactly(
        {
            "body": b2a_base64(message.body, newline=False).decode(),
            "content-encoding": message.content_encoding,
            "content-type": message.content_type,
            "headers": message.headers,
            "properties": properties,
        }
    )
    if len(raw) > MAX_ENVELOPE_BYTES:
        raise EncodeError(ENVELOPE_TOO_LARGE)
    return raw


def unpack(raw: bytes) -> Message:
    if len(raw) > MAX_ENVELOPE_BYTES:
        raise UnreadableMessage(ENVELOPE_TOO_LARGE)
    try:
        envelope = json.loads(raw)
        properties, headers = envelope["properties"], envelope.get("headers") or {}
        encoded = properties.get("body_encoding") == "base64"
        body = a2b_base64(envelope["body"]) if encoded else envelope["body"].encode()
    except Exception as error:  # a registered type marker can raise anything
        raise UnreadableMessage(f"not a Kombu envelope ({type(error).__name__})") from error
    if not isinstance(headers, dict):
        raise UnreadableMessage("the envelope's headers are not an object")
    content_type, encoding = envelope.get("content-type"), envelope.get("content-encoding")
    return Message(body, str(content_type or ""), str(encoding or "utf-8"), headers, properties)
