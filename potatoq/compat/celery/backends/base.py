"""The classes from which other packages derive their result backends."""

from potatoq.backends.base import Backend, get_current_task
from potatoq.backends.disabled import DisabledBackend
from potatoq.compat.foreign_backends import BaseBackend, KeyValueStoreBackend

__all__ = [
    "Backend",
    "BaseBackend",
    "BaseDictBackend",
    "BaseKeyValueStoreBackend",
    "DisabledBackend",
    "KeyValueStoreBackend",
    "get_current_task",
]

BaseDictBackend = BaseBackend
BaseKeyValueStoreBackend = KeyValueStoreBackend
