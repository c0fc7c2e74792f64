"""A `repr` whose cost and length are bounded, however large the value is."""

from collections.abc import Iterator
from typing import Any

_SCALARS = frozenset({int, float, bool, type(None)})
_BRACKETS: dict[type, tuple[str, str]] = {
    list: ("[", "]"),
    tuple: ("(", ")"),
    dict: ("{", "}"),
    set: ("{", "}"),
}


def bounded_repr(value: Any, limit: int = 1024, levels: int | None = 3) -> str:
    """Return at most `limit` characters and "...". Containers nested deeper than `levels` are elided."""
    if type(value) is dict and not value:
        return "{}"
    try:
        text = repr(value) if _is_small(value, limit) else _join(_pieces(value, limit, levels or 50), limit)
    except Exception as error:  # an argument's own __repr__ must not stop its task
        return f"<unprintable {type(value).__name__}: {type(error).__name__}>"
    return text if len(text) <= limit else text[:limit] + "..."


def _is_small(value: Any, limit: int) -> bool:
    """Recognise the usual arguments, a few numbers and short strings, which the built-in does fastest."""
    kind = type(value)
    if kind not in _BRACKETS or len(value) > 16:
        return kind in _SCALARS
    for item in value.values() if kind is dict else value:
        if type(item) not in _SCALARS and (type(item) is not str or len(item) > limit):
            return False
    return True


def _join(pieces: Iterator[str], limit: int) -> str:
    text = ""
    for piece in pieces:
        text += piece
        if len(text) > limit:
            break
    return text


def _pieces(value: Any, limit: int, levels: int) -> Iterator[str]:
    kind = next((kind for kind in _BRACKETS if isinstance(value, kind)), None)
    if kind is None or not value:
        yield repr(value[: limit + 1] if isinstance(value, str | bytes | bytearray) else value)
        return
    opening, closing = _BRACKETS[kind]
    if not levels:
        yield f"{opening}...{closing}"
        return
    for index, item in enumerate(value):
        yield ", " if index else opening
        yield from _pieces(item, limit, levels - 1)
        if kind is dict:
            yield ": "
            yield from _pieces(value[item], limit, levels - 1)
    yield ",)" if kind is tuple and len(value) == 1 else closing
