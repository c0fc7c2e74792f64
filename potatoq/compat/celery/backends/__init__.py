"""Celery's `celery.backends`."""
