"""Who is measured: each one's app in peers/, its worker's command, and what it guarantees."""

import json
from dataclasses import dataclass, field, replace

PROCESSES = 2


@dataclass(frozen=True)
class Contestant:
    name: str
    app: str  # a module with `send(count)`, and for the rows that need them `send_group(count)` and `call()`
    worker: str
    guarantee: str
    server: str = "redis"
    launcher: str = ""  # what its producer's command starts with
    definition: str = ""  # source that imports it and defines an app, if importing `app` will not do
    env: dict[str, str] = field(default_factory=dict, hash=False)


CELERY_APP = "benchmarks.peers.celery_app"
DEFINITION = "from {} import Celery; Celery('bench', broker='redis://localhost').task(name='noop')(lambda: 0)"
SAFE_CELERY = {"task_acks_late": True, "task_reject_on_worker_lost": True, "worker_prefetch_multiplier": 1}

POTATOQ = Contestant(
    "potatoq",
    CELERY_APP,
    f"potatoq -A {CELERY_APP} worker -c {PROCESSES}",
    "acks after the task, under a renewed 30 s lease; holds only what it is running",
    launcher="potatoq run --",
    definition=DEFINITION.format("potatoq"),
)
POTATOQ_BATCHED = replace(
    POTATOQ,
    name="potatoq-batched",
    worker=f"{POTATOQ.worker} --prefetch-multiplier 32 --ack-batch 32",
    guarantee="loses nothing, but a crash can rerun up to 32 finished tasks per process",
)
POTATOQ_METERED = replace(
    POTATOQ,
    name="potatoq-metrics",
    worker=f"{POTATOQ.worker} --http-port 0",
    guarantee="as potatoq, and counts each task for /metrics",
)
CELERY = Contestant(
    "celery",
    CELERY_APP,
    f"celery -A {CELERY_APP} worker -c {PROCESSES}",
    "acks before the task, so a crash loses what was running",
    definition=DEFINITION.format("celery"),
)
CELERY_TUNED = replace(
    CELERY,
    name="celery-tuned",
    guarantee="acks after the task, with prefetch 1; a dead worker's tasks return after an hour",
    env={"BENCH_SETTINGS": json.dumps(SAFE_CELERY)},
)
DRAMATIQ = Contestant(
    "dramatiq",
    "benchmarks.peers.dramatiq_app",
    f"dramatiq benchmarks.peers.dramatiq_app --processes {PROCESSES}",
    "acks after the task; prefetches 100; a dead worker's tasks return some time after 60 s of silence",
    env={"dramatiq_queue_prefetch": "100"},  # drains faster than the default of 16
)
TASKIQ = Contestant(
    "taskiq",
    "benchmarks.peers.taskiq_app",
    f"taskiq worker benchmarks.peers.taskiq_app:broker --workers {PROCESSES} --log-level WARNING",
    "acks after the task; reads 100 at a time; a task that is unacked for 10 minutes is run again",
)
AWAITING = 1000  # at once, in one process
POTATOQ_ASYNCIO = replace(
    POTATOQ,
    name="potatoq-asyncio",
    app="benchmarks.peers.celery_async_app",
    worker=f"potatoq -A benchmarks.peers.celery_async_app worker -P asyncio -c {AWAITING}",
)
TASKIQ_ASYNCIO = replace(
    TASKIQ,
    name="taskiq-asyncio",
    app="benchmarks.peers.taskiq_async_app",
    worker="taskiq worker benchmarks.peers.taskiq_async_app:broker --workers 1 --log-level WARNING "
    f"--max-async-tasks {AWAITING}",
)
CEILING = Contestant(
    "ceiling",
    "benchmarks.peers.bare_loop",
    f"python -m benchmarks.peers.bare_loop {PROCESSES} 1",
    "not a task queue: one round trip per task under a lease, which nothing renews or recovers",
)
CEILING_BATCHED = replace(
    CEILING,
    name="ceiling-batched",
    worker=f"python -m benchmarks.peers.bare_loop {PROCESSES} 32",
    guarantee="the same loop, with one round trip per 32 tasks",
)


def on_rabbitmq(contestant: Contestant, guarantee: str = "") -> Contestant:
    name = f"{contestant.name}-amqp"
    return replace(contestant, name=name, server="rabbitmq", guarantee=guarantee or contestant.guarantee)


POTATOQ_AMQP, POTATOQ_BATCHED_AMQP = on_rabbitmq(POTATOQ), on_rabbitmq(POTATOQ_BATCHED)
CELERY_AMQP = on_rabbitmq(CELERY)
CELERY_TUNED_AMQP = on_rabbitmq(CELERY_TUNED, "acks after the task, with prefetch 1")
DRAMATIQ_AMQP = on_rabbitmq(DRAMATIQ, "acks after the task; prefetches 100")

POTATOQ_POSTGRES = replace(POTATOQ, name="potatoq-postgres", server="postgres")
POTATOQ_SQLITE = replace(POTATOQ, name="potatoq-sqlite", server="sqlite")
POTATOQ_NO_FSYNC = replace(
    POTATOQ_SQLITE,
    name="potatoq-nosync",
    guarantee="as potatoq, but a power cut can undo the latest commits",
    env={"BENCH_SETTINGS": json.dumps({"broker_transport_options": {"fsync": False}})},
)
PROCRASTINATE = Contestant(
    "procrastinate",
    "benchmarks.peers.procrastinate_app",
    f"python -m benchmarks.peers.procrastinate_app {PROCESSES}",
    "marks a job done after the task; a dead worker's jobs wait until a task of yours retries them",
    server="postgres",
)
HUEY = Contestant(
    "huey",
    "benchmarks.peers.huey_app",
    f"huey_consumer benchmarks.peers.huey_app.huey --workers {PROCESSES} --worker-type process --quiet",
    "deletes a task before it runs, so a crash loses what was running",
    server="sqlite",
    env={"BENCH_FSYNC": "1"},
)
HUEY_NO_FSYNC = replace(
    HUEY,
    name="huey-nosync",
    guarantee="as huey, but a power cut can corrupt the file",
    env={"BENCH_FSYNC": ""},
)


def at_depths(potatoq: Contestant) -> tuple[Contestant, ...]:
    """Return Potatoq with a million messages waiting, with a million delayed, and with neither."""
    depths = {"1M": (1_000_000, 0), "1M-late": (10_000, 1_000_000), "10k": (10_000, 0)}
    return tuple(
        replace(
            potatoq,
            name=f"{potatoq.server}-{label}",
            guarantee=f"potatoq with {waiting:,} messages waiting and {delayed:,} delayed",
            env={"BENCH_WAITING": str(waiting), "BENCH_DELAYED": str(delayed)},
        )
        for label, (waiting, delayed) in depths.items()
    )


def with_backlogs(potatoq: Contestant) -> tuple[Contestant, ...]:
    """Return Potatoq with a huge backlog of delayed and failed tasks, and with a small one."""
    return tuple(
        replace(
            potatoq,
            name=f"{potatoq.server}-{label}",
            guarantee=f"potatoq with {delayed:,} delayed and {failed:,} failed tasks",
            env={"BENCH_DELAYED": str(delayed), "BENCH_FAILED": str(failed)},
        )
        for label, delayed, failed in (("huge", 1_000_000, 100_000), ("small", 1000, 1000))
    )
