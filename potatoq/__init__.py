"""A drop-in, wire-compatible replacement for Celery that does not lose tasks."""

__version__ = "0.1.0"
