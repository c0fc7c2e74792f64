"""The helpers that Celery offers at the top of `celery.utils`."""

from kombu.utils.objects import cached_property

from potatoq.compat.celery.utils.functional import chunks, memoize, noop
from potatoq.compat.celery.utils.imports import import_from_cwd, instantiate
from potatoq.compat.celery.utils.imports import qualname as get_full_cls_name
from potatoq.compat.celery.utils.imports import symbol_by_name as get_cls_by_name
from potatoq.protocol.ids import new_id as uuid
from potatoq.utils.log import LOG_LEVELS
from potatoq.utils.nodenames import nodename, nodesplit, worker_direct

__all__ = [
    "LOG_LEVELS",
    "cached_property",
    "chunks",
    "gen_unique_id",
    "get_cls_by_name",
    "get_full_cls_name",
    "import_from_cwd",
    "instantiate",
    "memoize",
    "nodename",
    "nodesplit",
    "noop",
    "uuid",
    "worker_direct",
]

gen_unique_id = uuid
