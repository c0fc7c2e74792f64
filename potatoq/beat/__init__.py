"""The scheduler of periodic tasks."""
