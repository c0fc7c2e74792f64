"""The parts of Celery that Potatoq does not have, each with what to do instead.

Import errors, the command line and the doctor all read these tables.
"""

_WORKER = "Use signals or bootsteps, or keep a Celery worker for the queue that needs it."
_BACKEND = "Use a Redis, SQL or db+ result backend."
_MISSING_BACKENDS = (
    "arangodb azureblockblob cassandra consul cosmosdbsql couchbase couchdb dynamodb elasticsearch "
    "filesystem gcs mongodb s3"
)

# An entry covers every name below it.
REFUSED_NAMES = {
    "celery.apps": "Start a worker or beat with app.start([...]).",
    **{f"celery.backends.{name}": _BACKEND for name in _MISSING_BACKENDS.split()},
    "celery.backends.database": "db+ URLs work. To query their tables, write models of your own.",
    "celery.concurrency": "A pool cannot be replaced. Choose one with --pool.",
    "celery.contrib.migrate": "Move messages with Kombu.",
    "celery.contrib.rdb": "Call the task directly under pdb, or attach a remote debugger.",
    "celery.contrib.sphinx": "Build the docs without `potatoq run`.",
    "celery.contrib.testing.mocks": "Run tasks with the potatoq_worker fixture.",
    "celery.events.snapshot": "Read events with app.events.Receiver.",
    "celery.security": "The auth serializer is not supported. Use TLS, and task_signing_keys for pickle.",
    "celery.worker.autoscale": "The autoscaler cannot be replaced. Use --autoscale, or pool_grow.",
    "celery.worker.loops": _WORKER,
    "celery.worker.strategy": _WORKER,
    "celery.worker.state.active_requests": "Ask app.control.inspect().active().",
    "celery.worker.state.reserved_requests": "Ask app.control.inspect().reserved().",
}

REFUSED_COMMANDS = {
    "amqp": "Use `potatoq queue`, or RabbitMQ's own tools.",
    "events": "Use `potatoq flower`, or Celery's own command beside Potatoq's workers.",
    "flower": "Install the flower package, which adds it.",
    "graph": "Use `potatoq status` to list the workers.",
    "list": "Use `potatoq queue`, or RabbitMQ's own tools.",
    "logtool": "Use `potatoq failed` to find the tasks that failed.",
    "upgrade": "Potatoq reads settings under their old names too, and `potatoq check` lists the new ones.",
}


def refusal_of(name: str) -> str | None:
    """Return what to do instead of using a module or object of Celery's, if it is one that is refused."""
    while name and name not in REFUSED_NAMES:
        name = name.rpartition(".")[0]
    return REFUSED_NAMES.get(name)
