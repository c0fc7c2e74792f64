"""Questions and orders for running workers, of which several may share a name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from potatoq.utils.printable import mask_passwords

if TYPE_CHECKING:
    from potatoq.app.base import Potatoq


# Not a dict by name: beside Celery's worker on one host, ours has the same name by default.
Answers = list[tuple[str, Any]]


@dataclass(frozen=True)
class Replies:
    """An order may have reached a silent worker all the same."""

    acknowledged: list[str]
    refused: dict[str, str]
    silent: list[str]


def ask(
    app: Potatoq, command: str, timeout: float, among: Sequence[str] = (), /, **arguments: Any
) -> Answers:
    """Ask every worker, or only those `among`, whose last answer ends the wait."""
    return _listed(
        app.control.broadcast(command, arguments, list(among) or None, reply=True, timeout=timeout)
    )


def order(app: Potatoq, names: Sequence[str], command: str, timeout: float, **arguments: Any) -> Replies:
    """Give a remote-control command to these workers."""
    replies = app.control.broadcast(command, arguments, list(names), reply=True, timeout=timeout)
    return sort_replies(replies, names)


def together(*questions: Callable[[], Any]) -> list[Any]:
    """Ask at the same time, since each question can take the whole timeout."""
    with ThreadPoolExecutor(len(questions)) as threads:
        return [asked.result() for asked in [threads.submit(question) for question in questions]]


def numbered(answers: Answers) -> dict[str, Any]:
    """Key answers by worker, where the second of a name is "name (2)"."""
    seen: Counter[str] = Counter()
    keyed = {}
    for name, answer in answers:
        seen[name] += 1
        keyed[name if seen[name] == 1 else f"{name} ({seen[name]})"] = answer
    return keyed


def sort_replies(replies: list[dict[str, Any]], expected: Sequence[str]) -> Replies:
    answers = numbered(_listed(replies))
    refused = {
        name: mask_passwords(str(answer["error"]))
        for name, answer in answers.items()
        if isinstance(answer, dict) and "error" in answer
    }
    return Replies(sorted(answers.keys() - refused), refused, sorted(set(expected) - answers.keys()))


def _listed(replies: list[dict[str, Any]]) -> Answers:
    return sorted((answer for reply in replies for answer in reply.items()), key=lambda answer: answer[0])
