"""What `import billiard` gives under the alias.

Apps use it because Celery's processes may not have children through `multiprocessing`. Slots may.
"""

import multiprocessing
from typing import Any

__version__ = "4.2.0"
VERSION = (4, 2, 0, "")


def __getattr__(name: str) -> Any:
    if name not in multiprocessing.__all__:
        raise AttributeError(name)
    return getattr(multiprocessing.get_context("fork"), name)  # billiard forks on every platform
