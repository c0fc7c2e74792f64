"""Celery's names for what can be called as a task or as a signature, which apps use in annotations."""

from potatoq.app.task import Task as CallableTask
from potatoq.canvas import Signature as CallableSignature

__all__ = ["CallableSignature", "CallableTask"]
