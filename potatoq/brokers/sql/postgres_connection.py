"""One connection to PostgreSQL, on psycopg's libpq layer.

Its cursors have no deadline for a server that has gone silent, and cost several times as much per
statement. Here a list of statements is one write and one read, and always ends by a deadline.
"""

from __future__ import annotations

import select
import time
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult

from potatoq.brokers.sql.statements import Row, unescape_rows

Statement = tuple[bytes, Sequence[Any]]  # with $1, $2... and their values


class PostgresConnection:
    """After an exception it is in an unknown state, and must be closed."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection, self._libpq = connection, connection.pgconn
        self._adapter = Transformer(connection)
        self._poller = select.poll()
        self.descriptor = self._libpq.socket
        self._libpq.enter_pipeline_mode()

    def exchange(self, statements: Sequence[Statement], deadline: float) -> list[list[Row]]:
        """Send the statements, which are one transaction unless one is open, and return their rows."""
        libpq, adapter = self._libpq, self._adapter
        for text, values in statements:
            dumped = adapter.dump_sequence(values, [PyFormat.AUTO] * len(values))
            libpq.send_query_params(text, dumped, adapter.types, adapter.formats, Format.BINARY)
        libpq.pipeline_sync()
        while libpq.flush():
            self._await(select.POLLIN | select.POLLOUT, deadline)
        answers = []
        while (result := self._next_result(deadline)).status != ExecStatus.PIPELINE_SYNC:
            answers.append(self._rows(result))
        return answers

    def _next_result(self, deadline: float) -> PGresult:
        while True:
            while self._libpq.is_busy():
                self._await(select.POLLIN, deadline)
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

    def _await(self, events: int, deadline: float) -> None:
        self._poller.register(self.descriptor, events)
        if not self._poller.poll(max(deadline - time.monotonic(), 0) * 1000):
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
