"""The classes from which other packages derive their result backends."""

from potatoq.backends.base import Backend, BaseBackend, BaseDictBackend, get_current_task
from potatoq.backends.disabled import DisabledBackend
from potatoq.backends.key_value import KeyValueBackend as BaseKeyValueStoreBackend

__all__ = [
    "Backend",
    "BaseBackend",
    "BaseDictBackend",
    "BaseKeyValueStoreBackend",
    "DisabledBackend",
    "get_current_task",
]
