"""The app class, where Celery defines it."""

from potatoq.compat.app import Celery

__all__ = ["Celery", "PendingConfiguration"]


class PendingConfiguration:
    """Only for `isinstance`. Here `conf.changes` is a plain dict even before the settings are loaded."""
