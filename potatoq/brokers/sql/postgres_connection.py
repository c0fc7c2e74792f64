"""One connection to PostgreSQL, on psycopg's libpq layer.

Its cursors have no deadline for a server that has gone silent, and cost several times as much per
statement. Here a list of statements is one write and one read, and no wait is without a limit.
"""

from __future__ import annotations

import math
import select
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult

from potatoq.brokers.sql.statements import Row, unescape_rows

Statement = tuple[bytes, Sequence[Any]]  # with $1, $2... and their values

_INFERRED, _BOOL, _BYTEA, _INT8, _FLOAT8 = 0, 16, 17, 20, 701  # PostgreSQL's numbers for its types
# The server is silent while it compresses and stores a large value.
SLOWEST_BYTES_PER_SECOND = 2**20


def _dump(value: Any) -> tuple[bytes | None, int, Format]:
    """Return a parameter's bytes, type and format. Text has been escaped to printable ASCII."""
    if isinstance(value, str):
        return value.encode(), _INFERRED, Format.TEXT
    if isinstance(value, bytes):
        return value, _BYTEA, Format.BINARY
    if isinstance(value, list):  # an array quotes such text just as JSON does
        return b"{%s}" % msgspec.json.encode(value)[1:-1], _INFERRED, Format.TEXT
    if value is None:
        return None, _INFERRED, Format.TEXT
    kind = _BOOL if isinstance(value, bool) else _INT8 if isinstance(value, int) else _FLOAT8
    return str(value).encode(), kind, Format.TEXT


class PostgresConnection:
    """After an exception it is in an unknown state, and must be closed."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection, self._libpq = connection, connection.pgconn
        self._adapter = Transformer(connection)
        self._poller = select.poll()
        self._prepared: dict[bytes, bytes] = {}  # the name of each text
        self.descriptor = self._libpq.socket
        self.announced_pid = self._libpq.backend_pid
        self.reads_committed = True  # in a transaction that names no isolation level
        self._libpq.enter_pipeline_mode()

    def prepare(self, name: bytes, text: bytes, timeout: float) -> None:
        """Have the server parse and plan a statement once, for this session."""
        self._libpq.send_prepare(name, text)
        self.exchange([], timeout)
        self._prepared[text] = name

    def exchange(
        self, statements: Sequence[Statement], timeout: float, deadline: float = math.inf
    ) -> list[list[Row]]:
        """Send the statements, which are one transaction unless one is open, and return their rows.

        `timeout` bounds each silence, not the whole: a finish too large for it would be repeated for ever.
        """
        libpq = self._libpq
        for text, values in statements:
            columns = zip(*map(_dump, values), strict=True) if values else ((), (), ())
            dumped, types, formats = map(list, columns)  # psycopg 3.2 takes no tuples
            timeout += sum(map(len, filter(None, dumped))) / SLOWEST_BYTES_PER_SECOND
            if name := self._prepared.get(text):
                libpq.send_query_prepared(name, dumped, formats, Format.BINARY)
            else:
                libpq.send_query_params(text, dumped, types, formats, Format.BINARY)
        libpq.pipeline_sync()
        while libpq.flush():
            self._await(select.POLLIN | select.POLLOUT, timeout, deadline)
        answers = []
        while (result := self._next_result(timeout, deadline)).status != ExecStatus.PIPELINE_SYNC:
            answers.append(self._rows(result))
        return answers

    def _next_result(self, timeout: float, deadline: float) -> PGresult:
        while True:
            while self._libpq.is_busy():
                self._await(select.POLLIN, timeout, deadline)
            if (result := self._libpq.get_result()) is not None:  # None parts one statement from the next
                return result
            if self._connection.closed:
                raise psycopg.OperationalError("the server closed the connection")

    def _rows(self, result: PGresult) -> list[Row]:
        if result.status == ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)
        if not result.ntuples:
            return []
        self._adapter.set_pgresult(result, format=Format.BINARY)
        return unescape_rows(self._adapter.load_rows(0, result.ntuples, tuple))

    def _await(self, events: int, timeout: float, deadline: float) -> None:
        self._poller.register(self.descriptor, events)
        seconds = min(timeout, deadline - time.monotonic())
        if seconds <= 0 or not self._poller.poll(seconds * 1000):
            raise psycopg.OperationalError("no answer in time; it may be down, or a lock may be held")
        self._libpq.consume_input()

    def drain(self) -> bool:
        """Read what the server sent unasked, and return whether it was a notification.

        It raises if the server has closed the connection.
        """
        self._poller.register(self.descriptor, select.POLLIN)
        while self._poller.poll(0):
            self._libpq.consume_input()
        return bool(list(iter(self._libpq.notifies, None)))

    def close(self) -> None:
        self._libpq.finish()
