"""Pickles that Celery peers can load, and their signatures."""

import hmac
import pickle
from collections.abc import Sequence
from io import BytesIO
from operator import attrgetter
from types import FunctionType
from typing import Any

from kombu.exceptions import ContentDisallowed
from kombu.serialization import pickle_protocol

from potatoq import current
from potatoq.protocol.names import OWN_EXCEPTIONS, celery_module, our_module

# The signature follows the pickle's last opcode, where a reader without keys never looks.
_MARKER = b"\0hmac-sha256-v1\0"
_SIGNATURE_SIZE = len(_MARKER) + 32
_DATA_TYPES = {
    *("builtins.set", "builtins.frozenset", "collections.OrderedDict", "decimal.Decimal", "uuid.UUID"),
    *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
}


class _RenamingPickler(pickle._Pickler):
    """The C pickler insists on importing the names that it writes, and Celery may not be installed."""

    write: Any

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if isinstance(obj, type | FunctionType):
            obj = obj.__mro__[1] if isinstance(obj, type) and obj in OWN_EXCEPTIONS else obj
            module = celery_module(obj.__module__ or "", obj.__qualname__)
            if module != obj.__module__:
                self.write(pickle.GLOBAL + f"{module}\n{obj.__qualname__}\n".encode())
                return
        super().save(obj, save_persistent_id)  # type: ignore[misc,unused-ignore]


class _RenamingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("celery.app.base", "_unpickle_appattr"):
            return _instance_of_apps_class
        try:
            return super().find_class(our_module(module), name)
        except AttributeError:
            return super().find_class(module, name)


class _DataUnpickler(_RenamingUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _DATA_TYPES:
            raise ContentDisallowed(
                f"Refusing a pickled {module}.{name}. To trust this store, set result_serializer to pickle."
            )
        return super().find_class(module, name)


def _instance_of_apps_class(path: str, arguments: tuple[Any, ...]) -> Any:
    """Load what Celery pickles for a class that is bound to an app, such as `app.AsyncResult`."""
    return attrgetter(path)(current.app())(*arguments)


def dumps(value: Any) -> bytes:
    body = pickle.dumps(value, pickle_protocol)
    if b"potatoq." not in body:
        return body
    buffer = BytesIO()
    _RenamingPickler(buffer, pickle_protocol).dump(value)
    return buffer.getvalue()


def loads(body: bytes) -> Any:
    return _RenamingUnpickler(BytesIO(body)).load()


def loads_data(body: bytes) -> Any:
    """Load a pickle of plain values, which can run no code."""
    return _DataUnpickler(BytesIO(body)).load()


def sign(body: bytes, key: bytes) -> bytes:
    return body + _signature(body, key)


def verified(signed: bytes, keys: Sequence[bytes]) -> bytes:
    """Return the pickle without its signature, if one of the keys made that."""
    body, signature = signed[:-_SIGNATURE_SIZE], signed[-_SIGNATURE_SIZE:]
    if not signature.startswith(_MARKER):
        raise ContentDisallowed("Refusing a pickle that is not signed. Give its writer task_signing_keys.")
    if not any(hmac.compare_digest(signature, _signature(body, key)) for key in keys):
        raise ContentDisallowed(
            "Refusing a pickle whose signature matches none of task_signing_keys. "
            "It was changed on the way, or its writer has another key."
        )
    return body


def _signature(body: bytes, key: bytes) -> bytes:
    return _MARKER + hmac.digest(key, body, "sha256")
