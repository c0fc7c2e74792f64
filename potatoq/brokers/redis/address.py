"""A Redis URL and its options, read the way Celery users write them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, Literal
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from potatoq.exceptions import ImproperlyConfigured

Topology = Literal["single", "socket", "sentinel", "cluster"]

TOPOLOGIES: dict[str, Topology] = {
    "redis": "single",
    "rediss": "single",
    "redis+socket": "socket",
    "socket": "socket",
    "sentinel": "sentinel",
    "redis+cluster": "cluster",
    "rediss+cluster": "cluster",
}
SOCKET_TIMEOUT = 5.0
# The options of one connection, which a URL's query can give too.
CONNECTION_OPTIONS = frozenset(
    {
        "client_name",
        "credential_provider",
        "socket_connect_timeout",
        "socket_keepalive",
        "socket_keepalive_options",
        "socket_timeout",
    }
)


@dataclass(frozen=True, slots=True)
class Address:
    topology: Topology
    hosts: tuple[tuple[str, int], ...]  # for a Unix socket, its path and 0
    db: int
    tls: bool
    options: Mapping[str, Any] = field(repr=False)  # transport options, with the query's on top
    arguments: Mapping[str, Any] = field(repr=False)  # for redis-py's connection class

    def __str__(self) -> str:
        return ", ".join(f"{host}:{port}" if port else host for host, port in self.hosts)

    @property
    def hash_tag(self) -> str | None:
        """The part of `global_keyprefix` that decides the Cluster slot of every key."""
        found = re.match(r"[^{]*\{([^}]+)\}", self.options.get("global_keyprefix") or "")
        return found[1] if found else None


def parse(url: str, options: Mapping[str, Any], use_ssl: Mapping[str, Any] | bool | None) -> Address:
    """Read a URL, or several joined with ";". The first one gives all but the other hosts."""
    urls = [_split(part) for part in re.split(r";(?=\s*[a-z+]+://)", url.strip().rstrip(";"))]
    first, topology = urls[0], TOPOLOGIES[urls[0].scheme]
    options = {**options, **dict(parse_qsl(first.query))}
    db = _database(first, options)
    arguments = {"db": db, **_credentials(first, options), **_socket_arguments(topology, options)}
    tls = topology != "socket" and (first.scheme.startswith("rediss") or bool(use_ssl))
    if tls:
        arguments |= _tls_arguments({**(use_ssl if isinstance(use_ssl, Mapping) else {}), **options})
    address = Address(topology, tuple(_host(part) for part in urls), db, tls, options, arguments)
    _check_alternates(urls)
    _check_topology(address)
    return address


def number(options: Mapping[str, Any], name: str, default: float) -> float:
    value = options.get(name)
    try:
        return default if value is None else float(value)
    except (TypeError, ValueError):
        raise ImproperlyConfigured(f"The Redis option {name} must be a number, not {value!r}.") from None


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url.strip())
        readable = parts.scheme in TOPOLOGIES and parts.port != 0 and not _spilled(parts)
    except ValueError:
        readable = False
    if not readable:
        # No part of the URL is quoted: the usual cause is a password that spilled into the rest.
        raise ImproperlyConfigured(
            "The Redis URL cannot be read. Write it as redis://user:password@host:6379/0, "
            "and percent-encode any / ? # or [ in the password."
        )
    return parts


def _spilled(url: SplitResult) -> bool:
    """Whether an unencoded character in a password has pushed the host into a later part."""
    names = "".join(name for name, _ in parse_qsl(url.query, keep_blank_values=True))
    return "@" in url.path + names + url.fragment


def _host(url: SplitResult) -> tuple[str, int]:
    if TOPOLOGIES[url.scheme] == "socket":
        return unquote(url.path), 0
    return url.hostname or "localhost", url.port or (26379 if url.scheme == "sentinel" else 6379)


def _database(url: SplitResult, options: Mapping[str, Any]) -> int:
    in_path = "" if TOPOLOGIES[url.scheme] == "socket" else url.path
    db = str(in_path.strip("/") or options.get("virtual_host") or options.get("db") or 0).strip("/")
    if not db.isdecimal():
        raise ImproperlyConfigured(f"A Redis database is a number, as in redis://host:6379/0, not {db!r}.")
    return int(db)


def _credentials(url: SplitResult, options: Mapping[str, Any]) -> dict[str, Any]:
    if provider := options.get("credential_provider"):
        return {"credential_provider": resolve_name(provider)() if isinstance(provider, str) else provider}
    return {
        "username": unquote(url.username or "") or options.get("username"),
        "password": unquote(url.password or "") or options.get("password"),
    }


def _socket_arguments(topology: Topology, options: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {
        "client_name": options.get("client_name"),
        "socket_timeout": number(options, "socket_timeout", SOCKET_TIMEOUT) or SOCKET_TIMEOUT,
    }
    if topology != "socket":
        arguments["socket_keepalive"] = _is_on(options.get("socket_keepalive"))
        arguments["socket_keepalive_options"] = options.get("socket_keepalive_options") or {}
    return arguments


def _tls_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {name: value for name, value in options.items() if name.startswith("ssl_")}
    given = arguments.get("ssl_cert_reqs", "required")
    levels = {"0": "none", "1": "optional", "2": "required"}  # the values of ssl.CERT_*
    level = levels.get(str(given), str(given).lower().removeprefix("ssl.").removeprefix("cert_"))
    if level not in levels.values():
        raise ImproperlyConfigured(f"ssl_cert_reqs must be required, optional or none, not {given!r}.")
    check_hostname = level != "none" and _is_on(arguments.get("ssl_check_hostname"))
    return arguments | {"ssl_cert_reqs": level, "ssl_check_hostname": check_hostname}


def _is_on(value: object) -> bool:
    """Read a switch that is on unless it is turned off, in a dict or in a URL."""
    return str(value).lower() not in ("false", "0", "no")


def _check_alternates(urls: list[SplitResult]) -> None:
    first = urls[0]
    for other in urls[1:]:
        same_db = other.path.strip("/") in ("", first.path.strip("/") or "0")
        same_user = other.username in (None, first.username) and other.password in (None, first.password)
        if other.scheme != first.scheme or not same_db or not same_user:
            raise ImproperlyConfigured(
                "Redis URLs that are joined with ';' may differ only in host and port. "
                "Give them one scheme, user, password and database."
            )


def _check_topology(address: Address) -> None:
    if address.topology == "sentinel" and not address.options.get("master_name"):
        raise ImproperlyConfigured(
            "A sentinel:// URL needs the name that Sentinel knows the primary by. "
            "Add {'master_name': 'mymaster'} to the transport options."
        )
    if address.topology == "cluster" and not address.hash_tag:
        raise ImproperlyConfigured(
            "On Redis Cluster all keys must share one slot. "
            "Add a hash-tagged prefix, such as {'global_keyprefix': '{tasks}'}, to the transport options."
        )
