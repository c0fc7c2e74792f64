"""The module paths under which Celery peers know our classes, and the way back."""

from potatoq import exceptions

_BILLIARD_EXCEPTIONS = {"SoftTimeLimitExceeded", "Terminated", "TimeLimitExceeded", "WorkerLostError"}
# Celery has no class of these names.
OWN_EXCEPTIONS = {exceptions.BrokerUnavailable, exceptions.PublishError, exceptions.ResultsDisabled}

_OUR_MODULES = {
    "celery.exceptions": "potatoq.exceptions",
    "billiard.exceptions": "potatoq.exceptions",
    "billiard.einfo": "potatoq.protocol.failures",
    "celery.utils.serialization": "potatoq.protocol.failures",
    "celery.canvas": "potatoq.canvas",
    "celery.result": "potatoq.result",
    "celery.schedules": "potatoq.schedules",
    "celery.backends.base": "potatoq.backends.base",
    "celery.backends.redis": "potatoq.backends.redis",
}


def celery_module(module: str, name: str) -> str:
    """Return where a Celery peer finds `module.name`."""
    if module == "potatoq.exceptions":
        return "billiard.exceptions" if name in _BILLIARD_EXCEPTIONS else "celery.exceptions"
    if module == "potatoq.protocol.failures" and name == "UnpickleableExceptionWrapper":
        return "celery.utils.serialization"
    package, _, rest = module.partition(".")
    part = rest.partition(".")[0]
    return f"celery.{part}" if package == "potatoq" and part in ("canvas", "result", "schedules") else module


def our_module(module: str) -> str:
    """Return our counterpart of one of Celery's modules, and any other name as it is."""
    return _OUR_MODULES.get(module, module)
