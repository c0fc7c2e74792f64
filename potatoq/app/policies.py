"""A task's rate limit, concurrency limit and uniqueness, as the values that a broker enforces."""

from __future__ import annotations

import re
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from potatoq.app import arguments
from potatoq.app.setting_types import COUNT, NUMBER, RATE, SECONDS, Kind, one_of
from potatoq.brokers.values import ConcurrencyGate, Gate, RateGate, UniqueKey
from potatoq.exceptions import ImproperlyConfigured
from potatoq.utils.rates import per_second

if TYPE_CHECKING:
    from potatoq.app.task import Task

# Says that the producer has dealt with uniqueness, so the worker must not judge it again.
UNIQUE_HEADER = "potatoq_unique"
IDEMPOTENCY_SECONDS = 86400


def _seconds(period: Any) -> float:
    return period.total_seconds() if isinstance(period, timedelta) else float(period)


_KEY = Kind(
    "key",
    "a template such as '{customer_id}', or a function of the task's arguments",
    lambda key: isinstance(key, str) or callable(key),
)
_OPTIONS = {
    "time_limit": SECONDS,
    "soft_time_limit": SECONDS,
    "default_retry_delay": NUMBER,
    "retry_backoff_max": SECONDS,
    "rate_limit": RATE,
    "rate_limit_scope": one_of("global", "worker"),
    "concurrency_limit": COUNT,
    "concurrency_key": _KEY,
    "idempotency_key": _KEY,
    "unique_for": Kind(
        "period", "seconds above 0 or a timedelta, such as 600", lambda v: _seconds(v) > 0, float
    ),
}


def read_option(name: str, value: Any) -> Any:
    try:
        return _OPTIONS[name].read(value)
    except ValueError as error:
        raise ValueError(f"{name} is {value!r}. {error}") from None


def check_given(function_name: str, options: dict[str, Any]) -> None:
    """Refuse a decorator's wrong option on its own line, although the task is created later."""
    try:
        for name in options.keys() & _OPTIONS.keys():
            read_option(name, options[name])
    except ValueError as error:
        raise ImproperlyConfigured(f"In the task {function_name}, {error}") from None


def check_options(task: Task[..., Any]) -> None:
    """Refuse options that could only fail later, in a worker, and turn numbers in text into numbers."""
    try:
        for name in _OPTIONS:
            given = getattr(task, name)
            if (value := read_option(name, given)) != given:
                setattr(type(task), name, value)
        if task.concurrency_key and not task.concurrency_limit:
            raise ValueError("concurrency_key needs a limit, such as concurrency_limit=1.")
        _check_template(task, "concurrency_key")
        _check_template(task, "idempotency_key")
    except ValueError as error:
        raise ImproperlyConfigured(f"In the task {task.name}, {error}") from None


def _check_template(task: Task[..., Any], option: str) -> None:
    template = getattr(task, option)
    if not isinstance(template, str):
        return
    known, fields = arguments.names(task), re.findall(r"(?<!\{)\{(\w*)", template)
    if not fields or not set(fields) <= set(known):
        example = "{" + next(iter(known), "customer_id") + "}"
        raise ValueError(f"{option} is {template!r}. It must name the task's arguments, as {example!r} does.")


def gates(task: Task[..., Any], args: Any, kwargs: Any, rate_override: Any, worker_name: str) -> list[Gate]:
    found: list[Gate] = []
    rate = per_second(task.rate_limit if rate_override is None else rate_override)
    if rate and not task.app.conf.worker_disable_rate_limits:
        per_worker = task.declared_or("rate_limit_scope", "task_rate_limit_scope") == "worker"
        found.append(RateGate(rate_gate_key(task.name, worker_name if per_worker else None), rate))
    if task.concurrency_limit:
        part = (
            f":{_digest(_key_of(task, task.concurrency_key, args, kwargs))}" if task.concurrency_key else ""
        )
        found.append(ConcurrencyGate(f"concurrency:{task.name}{part}", task.concurrency_limit))
    return found


def rate_gate_key(task_name: str, worker_name: str | None = None) -> str:
    return f"rate:{task_name}:{worker_name}" if worker_name else f"rate:{task_name}"


def unique_key(task: Task[..., Any], args: Any, kwargs: Any, period: Any = None) -> UniqueKey | None:
    period = period or task.unique_for
    if task.idempotency_key:
        return _unique(task.name, _key_of(task, task.idempotency_key, args, kwargs), period)
    return _unique(task.name, arguments.by_name(task, args, kwargs), period) if period else None


def take_unique_key(
    name: str, task: Task[..., Any] | None, body: Any, headers: dict[str, Any], options: dict[str, Any]
) -> UniqueKey | None:
    """Remove the call's uniqueness options, and return the key to take as it is published."""
    period, key = options.pop("unique_for", None), options.pop("idempotency_key", None)
    if not (period or key is not None or (task and (task.unique_for or task.idempotency_key))):
        return None
    headers[UNIQUE_HEADER] = True
    args, kwargs, workflow = body
    # Dropping a retry would lose the task, and dropping a step would leave its workflow waiting.
    in_workflow = headers["group"] or workflow["chain"] is not None or workflow["callbacks"]
    if headers["retries"] or headers["replaced_task_nesting"] or in_workflow:
        return None
    period = read_option("unique_for", period) or (task and task.unique_for)
    if key is not None:
        return _unique(name, key, period)
    return unique_key(task, args, kwargs, period) if task else _unique(name, [args, kwargs], period)


def _unique(name: str, key: Any, period: Any) -> UniqueKey | None:
    return (
        None if key is None else UniqueKey(f"{name}:{_digest(key)}", _seconds(period or IDEMPOTENCY_SECONDS))
    )


def _key_of(task: Task[..., Any], rule: Any, args: Any, kwargs: Any) -> Any:
    return (
        rule.format_map(arguments.by_name(task, args, kwargs))
        if isinstance(rule, str)
        else rule(*args, **kwargs)
    )


def _digest(key: Any) -> str:
    """Hash a key, since arguments can be long or private. It is the same before and after JSON."""
    from hashlib import sha256

    return sha256(str(_plain(key)).encode(errors="backslashreplace")).hexdigest()[:32]


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return dict(sorted((str(key), _plain(item)) for key, item in value.items()))
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, str):
        return str.__str__(value)  # an enum's member arrives as its text
    return value if value is None or type(value) in (int, float, bool) else str(value)
