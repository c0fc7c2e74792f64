"""Celery's `celery.app`."""

from potatoq import current, shared_task
from potatoq.compat.app import Celery
from potatoq.current import app_or_default
from potatoq.utils.proxy import Proxy

__all__ = ["Celery", "app_or_default", "default_app", "shared_task"]

default_app = Proxy(lambda: current.default_app)
