"""A slot's side of consuming: finish and claim in one transaction."""

from collections.abc import Collection, Sequence

from potatoq.brokers.contract import Lane
from potatoq.brokers.rotation import Rotation
from potatoq.brokers.sql import gates as gating
from potatoq.brokers.sql import writes
from potatoq.brokers.sql.database import Database
from potatoq.brokers.sql.dead_letters import burial
from potatoq.brokers.sql.statements import Row, Step, index_key, step
from potatoq.brokers.values import Delivery, Gate, Interruption, Park, Settlement
from potatoq.protocol.message import Message

# Each token is a statement, so a pool with thousands of free slots asks for a few at a time.
CLAIMS_PER_TRIP = 32


def read_delivery(token: str, row: Row) -> Delivery:
    """The receipt names the gates that may have room once this delivery has ended."""
    queue, raw, claimed_at, runs, cause, expedited, gate, unrevoked = row
    interruption = Interruption(cause) if cause else None
    receipt = [gate] if gate else None
    return Delivery(token, queue, raw, claimed_at, unrevoked, runs, interruption, bool(expedited), receipt)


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


class SqlLane(Lane):
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database = database
        self._lease = float(lease_seconds)
        self._rotation = Rotation(())
        self._finished: set[str] = set()  # by a turn that failed later on, and will be repeated

    def turn(
        self, settlements: Sequence[Settlement], tokens: Sequence[str], woken_by: Collection[str] = ()
    ) -> tuple[list[bool], list[Delivery]]:
        if len(self.queues) == 1 and tokens:
            deliveries = self._claim(settlements, list(self.queues), tokens)
        else:
            deliveries = self._rotate(settlements, tokens, woken_by)
        held = [settlement.delivery.token in self._finished for settlement in settlements]
        self._finished.clear()
        return held, deliveries

    def _rotate(
        self, settlements: Sequence[Settlement], tokens: Sequence[str], woken_by: Collection[str]
    ) -> list[Delivery]:
        if self._rotation.queues != (wanted := list(self.queues)):
            self._rotation = Rotation(wanted)
        unsettled, deliveries = settlements, []
        for queues in self._rotation.attempts(woken_by) if tokens else ():
            deliveries = self._claim(unsettled, list(queues), tokens)
            unsettled = ()
            self._rotation.record(queues, deliveries[0].queue if deliveries else None)
            if deliveries:
                break
        if unsettled:
            self._trip(unsettled, [])
        return deliveries

    def _claim(
        self, settlements: Sequence[Settlement], queues: list[str], tokens: Sequence[str]
    ) -> list[Delivery]:
        deliveries: list[Delivery] = []
        previous = ""
        while len(deliveries) < len(tokens):
            asking = tokens[len(deliveries) : len(deliveries) + CLAIMS_PER_TRIP]
            claims: list[Step] = []
            for token in asking:
                claims.append(
                    ("claim", {"queues": queues, "token": token, "previous": previous, "lease": self._lease})
                )
                previous = token
            answers = self._trip(settlements, claims)
            settlements = ()
            deliveries += [
                read_delivery(token, rows[0]) for token, rows in zip(asking, answers, strict=True) if rows
            ]
            if not answers[-1]:
                break
        return deliveries

    def _trip(self, settlements: Sequence[Settlement], claims: list[Step]) -> list[list[Row]]:
        """Finish, then claim, in one transaction, and return the rows of the claims."""
        steps: list[Step] = []
        endings: list[tuple[str, int]] = []
        gates: list[str] = []
        for settlement in settlements:
            steps += self._finish(settlement)
            endings.append((settlement.delivery.token, len(steps) - 1))
            gates += settlement.delivery.receipt or ()
        answers = self._run_opening(steps, gates, claims) if gates else self._database.run(steps + claims)
        self._finished.update([token for token, position in endings if answers[position]])
        return answers[len(steps) :]

    def _run_opening(self, finish: list[Step], gates: list[str], claims: list[Step]) -> list[list[Row]]:
        with self._database.transaction() as transaction:
            answers = transaction.run(finish)
            for gate in sorted(set(gates)):
                gating.open_gate(transaction, gate)
            return answers + transaction.run(claims)

    def _finish(self, settlement: Settlement) -> list[Step]:
        """Return steps that all depend on the lease. The last one ends it, and has a row if it held."""
        token, fate = settlement.delivery.token, settlement.fate
        if fate is None and not settlement.follow_ups and not settlement.results:
            return [("acknowledge", {"token": token})]
        steps = [step("lock_lease", token=token)]
        steps += writes.storage(settlement.results, token)
        steps += writes.publication(settlement.follow_ups, self._database, token)
        if isinstance(fate, Park):
            priority, task_id = writes.priority_of(fate.message), index_key(fate.message.task_id)
            parking = step("park", token=token, due=float(fate.due), priority=priority, task_id=task_id)
            return [*steps, *writes.wake([settlement.delivery.queue]), parking]
        if fate:
            steps.append(burial(fate, token))
        return [*steps, step("acknowledge", token=token)]

    def release(self, tokens: Collection[str]) -> None:
        release(self._database, tokens)

    def admit(self, delivery: Delivery, message: Message, gates: Sequence[Gate]) -> bool:
        with self._database.transaction() as transaction:
            admitted = gating.admit(transaction, delivery.token, gates)
        keys = {gating.key_of(gate): gate for gate in gates}
        unused_offers = [key for key in delivery.receipt or () if key not in keys]
        delivery.receipt = unused_offers + [key for key in keys if key.startswith("concurrency:")]
        return admitted

    def close(self) -> None:
        """Connections belong to the database, which all lanes of a process share."""
