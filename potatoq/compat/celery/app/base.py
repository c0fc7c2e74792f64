"""The app class, where Celery defines it."""

from potatoq.compat.app import Celery

__all__ = ["Celery"]
