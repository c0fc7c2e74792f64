"""Celery's `celery.utils`."""
