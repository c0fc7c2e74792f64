"""Identifiers of tasks, groups and deliveries."""

import os


def new_id() -> str:
    """Return `str(uuid.uuid4())` without building the UUID object, which costs more than the rest."""
    digits = os.urandom(16).hex()
    variant = "89ab"[int(digits[16], 16) & 3]
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:]}"
