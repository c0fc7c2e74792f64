"""Finding the server that takes writes just now. Each new connection asks again."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from potatoq.brokers.redis.address import Address

Host = tuple[str, int]

# redis-py's defaults differ between versions, and a silent retry could repeat a push or a claim.
PLAIN_CLIENT: dict[str, Any] = {"protocol": 2, "retry": Retry(NoBackoff(), 0)}


class Discovery:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._hosts = address.hosts  # the one that answered last comes first

    def primary(self, timeout: float) -> Host:
        """Return the primary's host and port within `timeout`, or raise redis-py's error."""
        hosts = self._hosts
        if self._address.topology == "single" and len(hosts) == 1:
            return hosts[0]
        for index, host in enumerate(hosts):
            try:
                found = self._ask(host, timeout / (len(hosts) + 1))
            except redis.AuthenticationError:
                raise
            except (redis.ConnectionError, redis.TimeoutError):
                continue
            if found:
                self._hosts = hosts[index:] + hosts[:index]
                return found
        name = self._address.options.get("master_name")
        raise redis.ConnectionError(f"no server knows a working primary{f' named {name!r}' if name else ''}")

    def _ask(self, host: Host, timeout: float) -> Host | None:
        questions: dict[str, Callable[[Any, Host], Host | None]] = {
            "single": _itself_if_primary,
            "sentinel": self._named_primary,
            "cluster": self._slot_owner,
        }
        topology, options = self._address.topology, self._address.options
        if topology == "sentinel":
            arguments = dict(options.get("sentinel_kwargs") or {})
        else:
            arguments = {**self._address.arguments, "ssl": self._address.tls}
        arguments |= {"socket_timeout": timeout, "socket_connect_timeout": timeout, **PLAIN_CLIENT}
        with redis.Redis(*host, **arguments) as client:
            return questions[topology](client, host)

    def _named_primary(self, client: Any, _: Host) -> Host | None:
        options = self._address.options
        state = client.sentinel_masters().get(options["master_name"])
        if not state or state["is_sdown"] or state["is_odown"]:
            return None
        if state["num-other-sentinels"] < int(options.get("min_other_sentinels") or 0):
            return None
        return state["ip"], state["port"]

    def _slot_owner(self, client: Any, asked: Host) -> Host | None:
        slot = key_slot(str(self._address.hash_tag).encode())
        for first, last, (host, port, *_), *_ in client.execute_command("CLUSTER", "SLOTS"):
            if first <= slot <= last:
                return host.decode() if host else asked[0], port
        return None


def _itself_if_primary(client: Any, host: Host) -> Host | None:
    # Unlike ROLE and INFO, HELLO is open to every user.
    with suppress(redis.BusyLoadingError):
        hello = client.execute_command("HELLO", 2)
        if dict(zip(hello[::2], hello[1::2], strict=True))[b"role"] == b"master":
            return host
    return None
