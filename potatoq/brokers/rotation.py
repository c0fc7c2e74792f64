"""The order in which a slot tries its queues."""

import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence

# How long a queue that was found empty sits out while others have work.
REST_SECONDS = 0.05


class Rotation:
    """Gives each queue that has work the same number of turns, at a cost that ignores the idle ones."""

    def __init__(self, queues: Sequence[str]) -> None:
        self.queues = queues
        self._active = deque(queues)
        self._resting: list[str] = []
        self._rest_ends = 0.0

    def attempts(self, woken_by: Collection[str] = ()) -> Iterator[Sequence[str]]:
        """Yield groups of queues to try in order, each for one round trip, until all were tried."""
        if self._resting and (woken_by or not self._active or time.monotonic() > self._rest_ends):
            self._active.extendleft(reversed(self._resting))
            self._resting.clear()
        if woken_by:
            yield sorted(self._active, key=lambda queue: queue not in woken_by)
        elif self._active:
            first = self._active[0]
            yield (first,)
            if rest := [queue for queue in (*self._active, *self._resting) if queue != first]:
                yield rest

    def record(self, tried: Sequence[str], served: str | None) -> None:
        """Note which queue of a group had work. Those before it were empty."""
        for queue in tried:
            if queue == served:
                (self._active if queue in self._active else self._resting).remove(queue)
                self._active.append(queue)
                return
            if queue in self._active:
                if not self._resting:
                    self._rest_ends = time.monotonic() + REST_SECONDS
                self._active.remove(queue)
                self._resting.append(queue)
