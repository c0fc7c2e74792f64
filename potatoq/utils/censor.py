"""Settings as they may be shown."""

import re
from collections.abc import Mapping
from typing import Any

from potatoq.utils.printable import mask_passwords

_SECRET_NAME = re.compile("api|token|key|secret|pass|signature|credential|database", re.IGNORECASE)
_HARMLESS_NAME = re.compile("routing_key|keyprefix", re.IGNORECASE)
MASK = "********"


def censor(settings: Mapping[Any, Any]) -> dict[Any, Any]:
    """Mask the values under names that suggest a secret, and the passwords in all URLs."""
    return {
        name: MASK if _is_secret(name) and value else _censored(value) for name, value in settings.items()
    }


def _is_secret(name: object) -> bool:
    return bool(_SECRET_NAME.search(_HARMLESS_NAME.sub("", str(name))))


def _censored(value: Any) -> Any:
    if isinstance(value, Mapping):
        return censor(value)
    if type(value) in (list, tuple):
        return type(value)(map(_censored, value))
    return mask_passwords(value) if isinstance(value, str) else value
