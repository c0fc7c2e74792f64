"""The classes from which other packages derive their result backends."""

from potatoq.backends.base import Backend, BaseBackend, BaseDictBackend, get_current_task
from potatoq.backends.disabled import DisabledBackend

__all__ = ["Backend", "BaseBackend", "BaseDictBackend", "DisabledBackend", "get_current_task"]
