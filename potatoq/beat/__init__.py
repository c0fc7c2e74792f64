"""The scheduler of periodic tasks. Any number of replicas may run."""

import logging

# Celery's name, so that an app's logging configuration still applies.
logger = logging.getLogger("celery.beat")
