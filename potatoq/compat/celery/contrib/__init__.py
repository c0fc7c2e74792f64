"""What `celery.contrib` offers."""
