"""The current app's tasks, under their name from Celery 2."""

from potatoq import current
from potatoq.utils.proxy import Proxy

tasks = Proxy(lambda: current.app().tasks)
