"""Celery's `celery.bin`."""
