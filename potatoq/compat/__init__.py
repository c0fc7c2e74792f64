"""The import alias, the Celery class, and names that exist only because Celery has them."""
