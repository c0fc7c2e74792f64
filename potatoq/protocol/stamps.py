"""The names under which revoked stamps are stored, beside revoked task ids."""

from typing import Any

STAMP_PREFIX = "stamp:"


def stamp_keys(stamps: Any) -> list[str]:
    """Return a key for each value of each stamp."""
    if not isinstance(stamps, dict):
        return []
    return [
        f"{STAMP_PREFIX}{name}={value}"
        for name, values in stamps.items()
        for value in (values if isinstance(values, list | tuple) else [values])
        if value is not None
    ]
