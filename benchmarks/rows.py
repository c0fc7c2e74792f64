"""The rows of the table: what each measures, on whom, and the ratios that Potatoq aims for."""

from dataclasses import dataclass

from benchmarks.beat import beat_burst, beat_spread
from benchmarks.contestants import (
    CEILING,
    CEILING_BATCHED,
    CELERY,
    CELERY_AMQP,
    CELERY_TUNED,
    CELERY_TUNED_AMQP,
    DRAMATIQ,
    DRAMATIQ_AMQP,
    HUEY,
    HUEY_NO_FSYNC,
    POTATOQ,
    POTATOQ_AMQP,
    POTATOQ_ASYNCIO,
    POTATOQ_BATCHED,
    POTATOQ_BATCHED_AMQP,
    POTATOQ_METERED,
    POTATOQ_NO_FSYNC,
    POTATOQ_POSTGRES,
    POTATOQ_SQLITE,
    PROCRASTINATE,
    TASKIQ,
    TASKIQ_ASYNCIO,
    Contestant,
    at_depths,
    with_backlogs,
)
from benchmarks.experiments import (
    Experiment,
    admin_queries,
    awaiting,
    backlog,
    backlog_with_results,
    chords,
    claims,
    definition,
    group,
    pickups,
    round_trips,
)


@dataclass(frozen=True)
class Target:
    """Potatoq's figure over the best of the rivals' should be this ratio, or better."""

    ratio: float
    rivals: tuple[Contestant, ...]


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    experiment: Experiment
    figure: str
    contestants: tuple[Contestant, ...]  # Potatoq is the first
    targets: tuple[Target, ...] = ()

    @property
    def more_is_better(self) -> bool:
        return self.unit.endswith("/s")

    def essential(self) -> tuple[Contestant, ...]:
        """Return the contestants without whom a target cannot be judged."""
        rivals = {rival for target in self.targets for rival in target.rivals}
        return (self.contestants[0], *(each for each in self.contestants[1:] if each in rivals))


def of_celery(ratio: float) -> tuple[Target, ...]:
    return (Target(ratio, (CELERY,)),)


def race(where: str, potatoq: Contestant, rival: Contestant, ratio: float) -> Row:
    title = f"Draining a backlog on {where}"
    return Row(title, "tasks/s", backlog, "drained_per_second", (potatoq, rival), (Target(ratio, (rival,)),))


def depth_rows(where: str, potatoq: Contestant) -> dict[str, Row]:
    deep, beside_delayed, shallow = at_depths(potatoq)
    cases = {"deep": ("from a million", deep), "delayed": ("beside a million delayed", beside_delayed)}
    targets = (Target(1.5, (shallow,)),)
    return {
        f"{potatoq.server}-{name}": Row(
            f"A claim on {where}, {how}", "µs", claims, "us", (each, shallow), targets
        )
        for name, (how, each) in cases.items()
    }


def admin_rows(where: str, potatoq: Contestant) -> dict[str, Row]:
    huge, small = with_backlogs(potatoq)
    targets = (Target(2, (small,)),)
    return {
        f"{potatoq.server}-{name}": Row(
            f"Reading {where} for: {name}", "ms", admin_queries, name, (huge, small), targets
        )
        for name in ("status", "delayed-page", "failed-page", "task-page", "other-pages")
    }


def pickup(where: str, potatoq: Contestant, aim: int) -> Row:
    return Row(
        f"An idle worker's pickup on {where}, median (aim: {aim})", "ms", pickups, "median_ms", (potatoq,)
    )


OTHERS = (DRAMATIQ, TASKIQ)
QUEUES = (POTATOQ, CELERY, CELERY_TUNED, *OTHERS)
PRODUCERS = (POTATOQ, CELERY, *OTHERS)
BEATS = (POTATOQ, CELERY)

ROWS = {
    "drain": Row(
        "Draining a backlog",
        "tasks/s",
        backlog,
        "drained_per_second",
        (*QUEUES, CEILING),
        (*of_celery(8), Target(1.5, OTHERS), Target(0.6, (CEILING,))),
    ),
    "results": Row(
        "Draining, with results stored",
        "tasks/s",
        backlog_with_results,
        "drained_per_second",
        QUEUES,
        of_celery(8),
    ),
    "batched": Row(
        "Draining, with prefetch and acks in batches of 32",
        "tasks/s",
        backlog,
        "drained_per_second",
        (POTATOQ_BATCHED, CELERY, CEILING_BATCHED),
        of_celery(25),
    ),
    "asyncio": Row(
        "10,000 tasks that each await 100 ms",
        "tasks/s",
        awaiting,
        "drained_per_second",
        (POTATOQ_ASYNCIO, TASKIQ_ASYNCIO),
        (Target(1, (TASKIQ_ASYNCIO,)),),
    ),
    "delay": Row(
        ".delay() in a loop",
        "tasks/s",
        backlog,
        "sent_per_second",
        PRODUCERS,
        (*of_celery(5), Target(1, OTHERS)),
    ),
    "group": Row(
        "Sending a group", "tasks/s", group, "sent_per_second", (POTATOQ, CELERY, DRAMATIQ), of_celery(15)
    ),
    "chord": Row(
        "A chord, from sending to its value",
        "members/s",
        chords,
        "members_per_second",
        (POTATOQ, CELERY),
        of_celery(3),
    ),
    "chord-growth": Row(
        "The time of ten times the members", "multiples", chords, "growth", (POTATOQ, CELERY)
    ),
    "latency": Row(".delay().get(), median", "ms", round_trips, "median_ms", QUEUES, of_celery(0.5)),
    "latency-p99": Row(
        ".delay().get(), 99th percentile", "ms", round_trips, "p99_ms", QUEUES, of_celery(0.5)
    ),
    "memory": Row("Memory of the whole worker (PSS)", "MB", backlog, "megabytes", QUEUES, of_celery(0.6)),
    "import": Row("Importing and defining an app", "ms", definition, "ms", PRODUCERS, of_celery(1)),
    "start": Row("From start to the first task", "ms", backlog, "first_task_ms", QUEUES, of_celery(0.5)),
    "server-cpu": Row("The server's CPU time per task", "µs", backlog, "server_cpu_us", (*QUEUES, CEILING)),
    "rabbitmq": Row(
        "Draining a backlog on RabbitMQ",
        "tasks/s",
        backlog,
        "drained_per_second",
        (POTATOQ_AMQP, CELERY_AMQP, CELERY_TUNED_AMQP, DRAMATIQ_AMQP),
        (Target(2, (CELERY_TUNED_AMQP,)), Target(1, (CELERY_AMQP,))),
    ),
    "rabbitmq-batched": Row(
        "Draining on RabbitMQ, with prefetch and acks in batches of 32",
        "tasks/s",
        backlog,
        "drained_per_second",
        (POTATOQ_BATCHED_AMQP, CELERY_AMQP, DRAMATIQ_AMQP),
        (Target(3, (CELERY_AMQP,)),),
    ),
    "postgres": race("PostgreSQL", POTATOQ_POSTGRES, PROCRASTINATE, 5),
    "sqlite": race("SQLite, syncing each commit", POTATOQ_SQLITE, HUEY, 1),
    "sqlite-nosync": race("SQLite, not syncing each commit", POTATOQ_NO_FSYNC, HUEY_NO_FSYNC, 1.5),
    **depth_rows("PostgreSQL", POTATOQ_POSTGRES),
    **depth_rows("SQLite", POTATOQ_SQLITE),
    **admin_rows("Redis", POTATOQ),
    **admin_rows("PostgreSQL", POTATOQ_POSTGRES),
    "metrics": race("Redis, with metrics on", POTATOQ_METERED, POTATOQ, 0.95),
    "postgres-pickup": pickup("PostgreSQL", POTATOQ_POSTGRES, 20),
    "sqlite-pickup": pickup("SQLite", POTATOQ_SQLITE, 50),
    "beat": Row(
        "Beat: the latest of 10,000 entries due over 5 s",
        "ms",
        beat_spread,
        "worst_ms",
        BEATS,
        of_celery(0.25),
    ),
    "beat-burst": Row("Beat: 10,000 entries due at once", "tasks/s", beat_burst, "sent_per_second", BEATS),
}

# What --quick runs when no row is named: these fit in a minute.
QUICK_ROWS = ("drain", "results", "batched", "delay", "group", "latency", "memory", "import", "start")
