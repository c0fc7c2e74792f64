"""The names of workers, `name@host`, and the %-codes that flags use for their parts."""

from __future__ import annotations

import os
import re
import socket
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kombu import Queue

NODENAME_DEFAULT = "celery"


@cache
def gethostname() -> str:
    return socket.gethostname()


def nodename(name: str, hostname: str) -> str:
    return f"{name}@{hostname}"


def nodesplit(name: str) -> tuple[str | None, str]:
    """Return the two halves of a node name. Without "@", all of it is the host."""
    before, separator, after = name.partition("@")
    return (before, after) if separator else (None, name)


def anon_nodename(hostname: str | None = None, prefix: str = "gen") -> str:
    """Return a name for a process that is not a worker."""
    return nodename(f"{prefix}{os.getpid()}", hostname or gethostname())


def default_nodename(hostname: str | None, default_name: str = NODENAME_DEFAULT) -> str:
    """Complete a node name that lacks one half, or both."""
    name, host = nodesplit(hostname or "")
    return nodename(name or default_name, host or gethostname())


def host_format(template: str, host: str | None = None, name: str | None = None, **extra: str) -> str:
    """Expand %h (host), %n (name), %d (domain), %i and %I (slot number) and %%."""
    host = host or gethostname()
    short, _, domain = host.partition(".")
    codes = {"h": host, "n": name or short, "d": domain, "i": "0", "I": "", "%": "%", **extra}

    def expand(found: re.Match[str]) -> str:
        if found[1] not in codes:
            known = ", ".join(f"%{code}" for code in codes)
            raise ValueError(f"{template!r} has the unknown code {found[0]}. Use one of {known}.")
        return codes[found[1]]

    return re.sub(r"%([\w%])", expand, template)


def node_format(template: str, name: str, **extra: str) -> str:
    """As `host_format`, from the parts of a node name. %p is the whole name."""
    short, host = nodesplit(name)
    return host_format(template, host, short or NODENAME_DEFAULT, p=name, **extra)


def worker_direct(hostname: str | Queue) -> Queue:
    """Return the queue that only one worker reads, when `worker_direct` is set."""
    from kombu import Exchange, Queue

    if isinstance(hostname, Queue):
        return hostname
    return Queue(f"{hostname}.dq2", Exchange("C.dq2"), routing_key=hostname)
