"""Text for people. What came from a message or a setting is made safe to show."""

import re
from collections.abc import Mapping
from typing import Any

# Control characters, line separators and the marks that reorder text on the screen.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Up to the last "@" of one URL, since people leave "@" and "/" in passwords unquoted.
_URL_PASSWORD = re.compile(r"(://[^\s/:]*:)(?:(?!://)\S)+@")
_QUERY_PASSWORD = re.compile(r"([?&]\w*password=)[^\s&;'\"]+", re.IGNORECASE)
_SECRET_NAME = "(?i)api|token|key|secret|pass|signature|credential|database"
_HARMLESS_NAME = "(?i)routing_key|keyprefix"
MASK = "********"


def inert(text: str, keep: str = "") -> str:
    """Spell out the characters that a terminal would act on, apart from those in `keep`."""
    return _ACTIVE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def mask_passwords(text: str) -> str:
    """Hide the password of every URL in the text."""
    return _QUERY_PASSWORD.sub(r"\1**", _URL_PASSWORD.sub(r"\1**@", text))


def censor(settings: Mapping[Any, Any]) -> dict[Any, Any]:
    """Mask the values under names that suggest a secret, and the passwords in all URLs."""
    return {
        name: MASK if _is_secret(name) and value else _censored(value) for name, value in settings.items()
    }


def _is_secret(name: object) -> bool:
    return bool(re.search(_SECRET_NAME, re.sub(_HARMLESS_NAME, "", str(name))))


def _censored(value: Any) -> Any:
    if isinstance(value, Mapping):
        return censor(value)
    if type(value) in (list, tuple):
        return type(value)(map(_censored, value))
    return mask_passwords(value) if isinstance(value, str) else value


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
