"""When an expired lease can be taken to mean that its worker is gone."""

import math


class Grace:
    """After an outage every lease looks expired, so their workers get one lease to renew them."""

    def __init__(self, lease_seconds: float, round_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        # A lease that is renewed on time has two thirds left, so it outlasts a silence this long.
        self._longest_silence = round_seconds + lease_seconds / 2
        self._since = self._last_answer = -math.inf

    def interrupt(self) -> None:
        self._last_answer = -math.inf

    def has_passed(self, answered_at: float) -> bool:
        """Ask just after the broker has answered, since a frozen one answers late but does not fail."""
        if answered_at - self._last_answer > self._longest_silence:
            self._since = answered_at
        self._last_answer = answered_at
        return answered_at - self._since > self._lease_seconds
