"""Add this package to INSTALLED_APPS, and tasks that are sent inside `atomic()` wait for the commit."""
