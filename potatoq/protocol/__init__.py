"""Celery's formats as typed values and back. Nothing here does I/O."""
