"""Celery's own worker steps, for a step's `requires`. A name serves there as well as a class."""

Hub, Pool, Timer = (f"celery.worker.components:{name}" for name in ("Hub", "Pool", "Timer"))
