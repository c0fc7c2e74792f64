"""What `import celery` gives under the alias. Files below it mirror Celery's own paths."""

from typing import Any, NamedTuple

import potatoq
from potatoq import current
from potatoq.compat import alias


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

# Code that imports celery and creates no app gets one with Celery's defaults.
current.fallback_class = alias.APP_CLASS


def __getattr__(name: str) -> Any:
    exported = getattr(potatoq, "__all__", ())
    if name == "__all__":
        return exported
    if name not in exported:
        raise AttributeError(name)
    return getattr(potatoq, name)
