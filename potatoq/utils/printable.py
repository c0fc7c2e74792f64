"""Making text that came from a message or a setting safe to show."""

import re

# Control characters, line separators and the marks that reorder text on the screen.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Up to the last "@" of one URL, since people leave "@" and "/" in passwords unquoted.
_URL_PASSWORD = re.compile(r"(://[^\s/:]*:)(?:(?!://)\S)+@")
_QUERY_PASSWORD = re.compile(r"([?&]\w*password=)[^\s&;'\"]+", re.IGNORECASE)


def inert(text: str, keep: str = "") -> str:
    """Spell out the characters that a terminal would act on, apart from those in `keep`."""
    return _ACTIVE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def mask_passwords(text: str) -> str:
    """Hide the password of every URL in the text."""
    return _QUERY_PASSWORD.sub(r"\1**", _URL_PASSWORD.sub(r"\1**@", text))
