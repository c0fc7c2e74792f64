"""The parts of `celery.worker` that apps import."""
