"""Celery's remote control: commands and their replies."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from signal import Signals
from typing import TYPE_CHECKING, Any

from potatoq.protocol.message import Message, UnreadableMessage

if TYPE_CHECKING:
    from potatoq.protocol.serialization import Codec

_TRANSIENT = 1


@dataclass(frozen=True, slots=True)
class Command:
    """As it was sent: `method` and `arguments` may be anything, and the worker answers if they are wrong."""

    method: Any
    arguments: Any
    destination: Any = None
    pattern: str | None = None
    matcher: str | None = None
    ticket: Any = None
    reply_to: dict[str, str] | None = None  # exchange and routing_key

    def body(self) -> dict[str, Any]:
        names = ("method", "arguments", "destination", "pattern", "matcher")
        return {
            name: getattr(self, name) for name in names + (("ticket", "reply_to") if self.reply_to else ())
        }

    def addresses(self, node: str) -> bool:
        if self.destination:
            return (
                node in self.destination
                if isinstance(self.destination, list | tuple)
                else node == self.destination
            )
        try:
            return not (self.pattern and self.matcher) or matches(node, self.pattern, self.matcher)
        except Exception as error:  # each matcher has errors of its own
            raise UnreadableMessage(f"its pattern cannot be matched ({type(error).__name__})") from error


def read_command(body: Any) -> Command:
    if not isinstance(body, dict):
        raise UnreadableMessage("a control message must be an object")
    reply_to = body.get("reply_to")
    names = ("exchange", "routing_key")
    answerable = isinstance(reply_to, dict) and all(isinstance(reply_to.get(name), str) for name in names)
    return Command(
        body.get("method"),
        body.get("arguments") or {},
        body.get("destination"),
        body.get("pattern"),
        body.get("matcher"),
        body.get("ticket"),
        reply_to if answerable else None,
    )


def matches(node: str, pattern: str, matcher: str | None) -> bool:
    from kombu.matcher import match

    return bool(match(node, pattern, matcher))


def transient_message(codec: Codec, serializer: str, body: Any, headers: dict[str, Any]) -> Message:
    """Return a command, a reply or an event, ready to broadcast."""
    payload, content_type, encoding, _ = codec.dumps(body, serializer)
    return Message(payload, content_type, encoding, headers, {"delivery_mode": _TRANSIENT})


def body_of(message: Message, codec: Codec) -> Any:
    compression = message.headers.get("compression")
    return codec.loads(message.body, message.content_type, message.content_encoding, compression)


def signal_named(signal: str | int | None) -> Signals:
    """Read a signal as a number, `KILL` or `SIGKILL`. None means SIGTERM."""
    text = str(signal or "TERM").upper()
    try:
        return Signals(int(text)) if text.isdecimal() else Signals[f"SIG{text.removeprefix('SIG')}"]
    except (KeyError, ValueError):
        raise ValueError(f"There is no signal {signal!r}. Use a name such as SIGTERM or SIGKILL.") from None


def read_stamps(stamps: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    """Return stamps as a dict. The command line sends them as a list of `name=value`."""
    if isinstance(stamps, Mapping):
        return dict(stamps)
    found: dict[str, Any] = {}
    for text in stamps if isinstance(stamps, Iterable) and not isinstance(stamps, str) else [stamps]:
        name, separator, value = str(text).partition("=")
        if not (name and separator):
            raise ValueError(f"Write a stamp as name=value, not {text!r}.")
        found.setdefault(name, []).append(value)
    return found


def is_potatoq(stats: dict[str, Any]) -> bool:
    """Say whose worker gave this reply to `stats`."""
    return str(stats.get("pool", {}).get("implementation")).startswith("potatoq")
