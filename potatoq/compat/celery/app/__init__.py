"""Celery's `celery.app`."""
