"""A slot's side of consuming: finish and claim in one transaction."""

from collections.abc import Collection, Sequence

from potatoq.brokers.rotation import RotatingLane, Turn
from potatoq.brokers.sql import gates as gating
from potatoq.brokers.sql import writes
from potatoq.brokers.sql.database import Database
from potatoq.brokers.sql.dead_letters import burial
from potatoq.brokers.sql.statements import Row, Step, index_key, step
from potatoq.brokers.values import Delivery, Gate, Interruption, Park, Settlement
from potatoq.protocol.message import Message

# A pool may have thousands of free slots, and on SQLite all other writers wait for a turn.
MOST_CLAIMS = 200


def read_delivery(row: Row) -> Delivery:
    """The receipt names the gates that may have room once this delivery has ended."""
    token, queue, raw, claimed_at, runs, cause, expedited, gate, unrevoked = row
    interruption = Interruption(cause) if cause else None
    receipt = [gate] if gate else None
    return Delivery(token, queue, raw, claimed_at, unrevoked, runs, interruption, bool(expedited), receipt)


def _read_turn(settlements: Sequence[Settlement], rows: list[Row]) -> Turn:
    """A row with no queue names a token that held its lease, and any other is a claim."""
    ended, deliveries = set(), []
    for row in rows:
        if row[1] is None:
            ended.add(row[0])
        else:
            deliveries.append(read_delivery(row))
    return [one.delivery.token in ended for one in settlements], deliveries


def release(database: Database, tokens: Collection[str]) -> None:
    # Minus the time is a place ahead of all that was published, or released earlier. A microsecond
    # is the smallest step that a float of today's date can tell apart for certain.
    first = -database.query("now")[0][0] - len(tokens) * 1e-6
    steps = [step("release", token=token, place=first + n * 1e-6) for n, token in enumerate(tokens)]
    requeue(database, steps)


def requeue(database: Database, steps: Sequence[Step]) -> int:
    """Run steps that end leases and return the queues of the messages. Return their number."""
    with database.transaction() as transaction:
        queues = [queue for rows in transaction.run(steps) for (queue,) in rows]
        transaction.run(writes.wake(queues))
    if queues:
        gating.open_due_gates(database)
    return len(queues)


class SqlLane(RotatingLane):
    def __init__(self, database: Database, lease_seconds: float) -> None:
        super().__init__()
        self._database = database
        self._lease = float(lease_seconds)

    def _round_trip(
        self,
        settlements: Sequence[Settlement],
        tokens: Sequence[str],
        queues: Sequence[str],
        woken_by: Collection[str],
    ) -> Turn:
        acknowledged = []
        for one in settlements:
            if one.fate or one.follow_ups or one.results or one.delivery.receipt:
                return self._elaborate_trip(settlements, tokens, queues)
            acknowledged.append(one.delivery.token)
        return _read_turn(settlements, self._database.run([self._turn(acknowledged, tokens, queues)])[0])

    def _turn(self, acknowledged: list[str], tokens: Sequence[str] = (), queues: Sequence[str] = ()) -> Step:
        return "turn", {
            "acknowledged": acknowledged,
            "queues": list(queues),
            "tokens": list(tokens[:MOST_CLAIMS]),
            "lease": self._lease,
        }

    def _elaborate_trip(
        self, settlements: Sequence[Settlement], tokens: Sequence[str], queues: Sequence[str]
    ) -> Turn:
        steps = [effect for one in settlements for effect in self._effects(one)]
        acknowledged = [one.delivery.token for one in settlements if not isinstance(one.fate, Park)]
        if gates := {gate for one in settlements for gate in one.delivery.receipt or ()}:
            with self._database.transaction() as transaction:
                *answers, rows = transaction.run([*steps, self._turn(acknowledged)])
                for gate in sorted(gates):  # between the two, so that this slot can take what they offer
                    gating.open_gate(transaction, gate)
                rows += transaction.run([self._turn([], tokens, queues)])[0]
        else:
            *answers, rows = self._database.run([*steps, self._turn(acknowledged, tokens, queues)])
        parked = [
            (parameters["token"], None)
            for (name, parameters), answer in zip(steps, answers, strict=True)
            if name == "park" and answer
        ]
        return _read_turn(settlements, parked + rows)

    def _effects(self, settlement: Settlement) -> list[Step]:
        """Return the steps of all but an acknowledgement. Each takes effect only while the lease holds."""
        token, fate = settlement.delivery.token, settlement.fate
        steps = writes.storage(settlement.results, token)
        steps += writes.publication(settlement.follow_ups, self._database, token)
        if isinstance(fate, Park):
            priority, task_id = writes.priority_of(fate.message), index_key(fate.message.task_id)
            steps += writes.wake([settlement.delivery.queue])
            steps.append(step("park", token=token, due=float(fate.due), priority=priority, task_id=task_id))
        elif fate:
            steps.append(burial(fate, token))
        return steps and [step("lock_lease", token=token), *steps]

    def release(self, tokens: Collection[str]) -> None:
        release(self._database, tokens)

    def admit(self, delivery: Delivery, message: Message, gates: Sequence[Gate]) -> bool:
        with self._database.transaction() as transaction:
            admitted = gating.admit(transaction, delivery.token, message, gates)
        keys = {gating.key_of(gate): gate for gate in gates}
        unused_offers = [key for key in delivery.receipt or () if key not in keys]
        delivery.receipt = unused_offers + [key for key in keys if key.startswith("concurrency:")]
        return admitted

    def close(self) -> None:
        """Connections belong to the database, which all lanes of a process share."""
