"""How the broker is set up, and what it holds just now."""

from __future__ import annotations

from potatoq.doctor.facts import BrokerKind, System
from potatoq.doctor.rules.base import ERROR, NOTE, WARNING, Hit, rule
from potatoq.doctor.rules.hits import at_setting, span
from potatoq.doctor.rules.questions import (
    uses_quorum_queues,
    visibility_timeout,
)
from potatoq.doctor.values import NOWHERE
from potatoq.utils.printable import counted


@rule(
    NOTE,
    brokers=[BrokerKind.RABBITMQ],
    fix="Move to quorum queues, with task_default_queue_type (Celery 5.5).",
)
def classic_queues(system: System) -> Hit | None:
    """A classic queue lives on one node, and is unavailable while that node is down."""
    if types := system.server.queue_types:
        classic = sorted(name for name, kind in types.items() if kind == "classic")
        return Hit(NOWHERE, f"These are classic: {', '.join(classic[:5])}.") if classic else None
    name = "task_default_queue_type"
    return None if uses_quorum_queues(system) else at_setting(system, name, "Queues are declared as classic.")


@rule(
    ERROR, fix="Set maxmemory-policy to noeviction, and keep caches on another Redis.", shown_by="full_redis"
)
def redis_eviction(system: System) -> Hit | None:
    """A full Redis deletes whole queues under an allkeys policy, and results under a volatile one."""
    policy, server = system.server.eviction_policy, system.server
    if policy in (None, "noeviction"):
        return None
    severity = ERROR if "allkeys" in str(policy) and server.memory_limit else WARNING
    return Hit(NOWHERE, f"maxmemory-policy is {policy}.", "maxmemory-policy", severity)


@rule(WARNING, fix="Set appendonly to yes.", shown_by="restarted_redis")
def redis_persistence(system: System) -> Hit | None:
    """When Redis crashes, it loses the tasks that came after its last snapshot."""
    return Hit(NOWHERE, "appendonly is off.", "appendonly") if system.server.append_only is False else None


@rule(
    ERROR,
    fix="Start a worker with the same broker settings, or run `potatoq migrate rescue`.",
    potatoq="Puts overdue messages of its queues back.",
)
def stranded_messages(system: System) -> Hit | None:
    """Messages that a worker took and never acknowledged are in no queue until someone puts them back."""
    count = system.server.overdue
    return (
        Hit(NOWHERE, f"Redis has {counted(count, 'message')} past the visibility timeout.") if count else None
    )


@rule(
    ERROR,
    each=lambda system: [system.server.etas] if system.server.etas else [],
    fix="Raise visibility_timeout above the furthest ETA.",
    potatoq="Keeps delayed tasks in the broker until they are due.",
    shown_by="long_countdown",
)
def held_etas(system: System, etas: list[float]) -> Hit | None:
    """Workers hold tasks that are due after the visibility timeout, and each will run more than once."""
    timeout = visibility_timeout(system)
    count = sum(eta > timeout for eta in etas)
    detail = f"Workers hold {counted(count, 'task')} due in more than {span(timeout)}."
    return Hit(NOWHERE, detail, "visibility_timeout") if count else None
