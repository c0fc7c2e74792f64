"""What an operator can see and change in the queues."""

from collections.abc import Collection, Sequence

from potatoq.brokers.inspection import Delayed, Inspection, QueueDepth
from potatoq.brokers.sql import writes
from potatoq.brokers.sql.database import BATCH, Database
from potatoq.brokers.sql.statements import index_key, step

# Counting reads an index entry for each message, which for millions takes longer than a claim may.
COUNTING_SECONDS = 30.0


def purge(database: Database, queue: str) -> int:
    total = 0
    for query in ("purge_delayed", "purge_throttled", "purge_ready"):
        deleted = BATCH
        while deleted == BATCH:
            deleted = len(database.query(query, queue=queue, limit=BATCH))
            total += deleted
    return total


class SqlInspection(Inspection):
    def __init__(self, database: Database) -> None:
        self._database = database

    def queues(self) -> list[str]:
        return sorted(queue for (queue,) in self._database.query("queues"))

    def depth(self, queue: str) -> QueueDepth:
        return QueueDepth(*self._database.run([step("depth", queue=queue)], COUNTING_SECONDS)[0][0])

    def ready(self, queue: str, limit: int) -> list[bytes]:
        return [raw for (raw,) in self._database.query("ready", queue=queue, limit=limit)]

    def purge(self, queue: str) -> int:
        return purge(self._database, queue)

    def delayed(self, queues: Sequence[str], limit: int) -> list[Delayed]:
        answers = self._database.run([step("delayed", queue=queue, limit=limit) for queue in queues])
        return sorted((Delayed(*row) for rows in answers for row in rows), key=lambda d: d.due)[:limit]

    def expedite(self, task_ids: Collection[str]) -> list[Delayed]:
        keys = [index_key(task_id) for task_id in task_ids]
        with self._database.transaction() as transaction:
            rows = transaction.query("expedite", task_ids=keys, priority=writes.EXPEDITED_PRIORITY)
            transaction.run(writes.wake(queue for queue, *_ in rows))
        return [Delayed(*row) for row in rows]

    def hand_back(self, queue: str, limit: int) -> int:
        moved = 0
        for query in ("hand_back_expired", "hand_back_throttled", "hand_back_delayed"):
            steps = [step(query, queue=queue, limit=limit - moved), *writes.wake([queue])]
            moved += len(self._database.run(steps)[0])
        return moved
