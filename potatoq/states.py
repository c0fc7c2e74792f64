"""The states that a task's result can be in."""

PENDING = "PENDING"
RECEIVED = "RECEIVED"
STARTED = "STARTED"
SUCCESS = "SUCCESS"
FAILURE = "FAILURE"
REVOKED = "REVOKED"
REJECTED = "REJECTED"
RETRY = "RETRY"
IGNORED = "IGNORED"

# A Potatoq(...) app tells apart the two cases that Celery reports as PENDING.
UNKNOWN = "UNKNOWN"
QUEUED = "QUEUED"

PROPAGATE_STATES = frozenset({FAILURE, REVOKED})
READY_STATES = PROPAGATE_STATES | {SUCCESS}
EXCEPTION_STATES = PROPAGATE_STATES | {RETRY}
UNREADY_STATES = frozenset({PENDING, RECEIVED, STARTED, REJECTED, RETRY, UNKNOWN, QUEUED})
# Libraries build database choices from this set, so it holds Celery's members and no more.
ALL_STATES = READY_STATES | {PENDING, RECEIVED, STARTED, RETRY}

# The most final state first. None stands for every custom state.
PRECEDENCE = [SUCCESS, FAILURE, None, REVOKED, STARTED, RECEIVED, REJECTED, RETRY, QUEUED, PENDING, UNKNOWN]


def precedence(name: str | None) -> int:
    """Return a state's place in `PRECEDENCE`: the lower, the more final."""
    return PRECEDENCE.index(name if name in PRECEDENCE else None)


class state(str):
    """A state name that compares by finality: `state(SUCCESS) > state(STARTED)`."""

    def __lt__(self, other: str) -> bool:
        return precedence(other) < precedence(self)

    def __le__(self, other: str) -> bool:
        return precedence(other) <= precedence(self)

    def __gt__(self, other: str) -> bool:
        return not self <= other

    def __ge__(self, other: str) -> bool:
        return not self < other
