"""What `import celery` gives under the alias. Files below it mirror Celery's own paths."""

from typing import Any, NamedTuple

import potatoq


class version_info_t(NamedTuple):
    major: int
    minor: int
    micro: int
    releaselevel: str
    serial: str


# The API level that Potatoq offers. Libraries choose their behaviour by it.
__version__ = "5.7.0"
VERSION = version_info = version_info_t(5, 7, 0, "", "")
SERIES = f"potatoq {potatoq.__version__}"
VERSION_BANNER = f"{__version__} ({SERIES})"


def __getattr__(name: str) -> Any:
    exported = getattr(potatoq, "__all__", ())
    if name == "__all__":
        return exported
    if name not in exported:
        raise AttributeError(name)
    return getattr(potatoq, name)
