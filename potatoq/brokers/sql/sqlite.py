"""The SQLite dialect, on a file or in memory."""

from __future__ import annotations

import json
import os
import re
import select
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import Any, TypeVar
from weakref import WeakSet

from potatoq.brokers.sql import schema
from potatoq.brokers.sql.database import Database, Options, Session, Transaction, Watch
from potatoq.brokers.sql.statements import (
    LIST_TABLE,
    Row,
    Step,
    escape,
    load_queries,
    unescape_rows,
)
from potatoq.exceptions import BrokerUnavailable, ImproperlyConfigured

T = TypeVar("T")

IN_MEMORY = ":memory:"
OLDEST_SQLITE = (3, 35)  # the first with RETURNING
# SQLite's own waiting backs off to 100 ms, at which a busy worker can starve everyone else.
LOCK_RETRY_SECONDS = 0.001
LONGEST_NAP_SECONDS = 0.02


def _translate(text: str) -> str:
    text = LIST_TABLE.sub(r"json_each(\1)", text)
    return re.sub(r"FOR UPDATE( SKIP LOCKED)?|RETURNING 1$", "", text)


_SOURCES = load_queries("sqlite")
_QUERIES = {name: _translate(text) for name, text in _SOURCES.items()}
_READS = {name for name, text in _SOURCES.items() if text.startswith(("SELECT", "WITH"))}
# RETURNING fills a temporary table, which costs more than a small write. These need only a count.
_COUNTED = {name for name, text in _SOURCES.items() if text.endswith("RETURNING 1")}

_PASSING_FAULTS = {
    sqlite3.SQLITE_BUSY: "Look for a long transaction, or a stopped process, that holds its lock.",
    sqlite3.SQLITE_FULL: "Free some disk space. What it has accepted is safe.",
    sqlite3.SQLITE_IOERR: "Check that its disk is healthy and has space.",
    sqlite3.SQLITE_PROTOCOL: "Check that it is on a local disk.",
}
_LASTING_FAULTS = {
    sqlite3.SQLITE_READONLY: "Let this user write to the file and to its directory.",
    sqlite3.SQLITE_CANTOPEN: "Create its directory and let this user write there. In a URL, an absolute path "
    "follows four slashes, as in sqlite:////var/lib/tasks.db.",
    sqlite3.SQLITE_CORRUPT: "Restore it from a backup, or save its rows with the sqlite3 shell's .recover.",
    sqlite3.SQLITE_NOTADB: "Name another file, or restore this one from a backup.",
}


def open_file(url: str, options: Options) -> SqliteDatabase:
    path = url.removeprefix("sqlite:///")
    if path in (url, "", IN_MEMORY) or "?" in path:
        raise ImproperlyConfigured(
            "A SQLite URL is sqlite:///relative/path.db or sqlite:////absolute/path.db, with no host and no "
            "query. For a broker within one process, use memory://."
        )
    path = os.path.realpath(os.path.expanduser(path))
    return SqliteDatabase(path, f"sqlite:///{path}", options)


_in_memory: dict[str, SqliteDatabase] = {}


def open_in_memory(url: str, options: Options) -> SqliteDatabase:
    """Return the database that this process keeps for a URL, until it exits."""
    name = url.rstrip("/")
    return _in_memory.setdefault(name, SqliteDatabase(IN_MEMORY, name, options))


def discard_in_memory(url: str) -> None:
    _in_memory.pop(url.rstrip("/"), None)


class _Cursor(Transaction):
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._cursor = connection.cursor()
        self._cursor.row_factory = None  # a caller's connection may have its own

    def run(self, steps: Sequence[Step]) -> list[list[Row]]:
        now = time.time()
        answers: list[list[Row]] = []
        for name, parameters in steps:
            if name == "claim":
                answers.append(self._claim(now, **parameters))
            else:
                answers.append([] if name == "notify" else self._execute(name, parameters, now))
        return answers

    def _execute(self, name: str, parameters: dict[str, Any], now: float) -> list[Row]:
        values: dict[str, Any] = {"now": now}
        for key, value in parameters.items():
            values[key] = json.dumps(escape(value)) if type(value) is list else escape(value)
        self._cursor.execute(_QUERIES[name], values)
        return [(1,)] * self._cursor.rowcount if name in _COUNTED else unescape_rows(self._cursor.fetchall())

    def _claim(self, now: float, queues: list[str], token: str, previous: str, lease: float) -> list[Row]:
        """Do what `potatoq_claim` does on PostgreSQL."""
        values = {"now": now, "token": escape(token), "previous": escape(previous)}
        for queue in queues:
            values["queue"] = escape(queue)
            if rows := self._cursor.execute(_QUERIES["claimable"], values).fetchall():
                self._cursor.execute(_QUERIES["lease"], (values["token"], now + lease, rows[0][0]))
                return unescape_rows([rows[0][1:]])
        return []

    def define(self, statements: Sequence[str]) -> None:
        for statement in statements:
            self._cursor.execute(statement)


class SqliteDatabase(Database):
    """Threads take turns on one connection, since SQLite has one writer at a time anyway."""

    dialect = "sqlite"

    def __init__(self, path: str, store_id: str, options: Options) -> None:
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            raise ImproperlyConfigured(
                f"This Python has SQLite {sqlite3.sqlite_version}. Use one with 3.35 or later."
            )
        self.path, self.store_id, self.options = path, store_id, options
        self._lock = Lock()
        self._open: tuple[sqlite3.Connection, _Cursor] | None = None
        self._openings = 0
        with _forking:
            _databases.add(self)

    def run(self, steps: Sequence[Step], timeout: float | None = None) -> list[list[Row]]:
        timeout = timeout or self.options.timeout
        writes = not _READS.issuperset([name for name, _ in steps])
        connection, cursor = self._begin(writes, timeout)
        try:
            if not writes:  # a reader waits only while another process recovers the log
                return self._patiently(lambda: cursor.run(steps), time.monotonic() + timeout)
            rows = cursor.run(steps)
            connection.commit()
        except sqlite3.Error as error:
            raise self._explain(error) from error
        finally:
            self._end(connection)
        return rows

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        connection, cursor = self._begin(True, self.options.timeout)
        try:
            yield cursor
            connection.commit()
        except sqlite3.Error as error:
            raise self._explain(error) from error
        finally:
            self._end(connection)

    def _begin(self, writes: bool, timeout: float) -> tuple[sqlite3.Connection, _Cursor]:
        """Take the thread lock and, to write, the database's. `_end` gives both back."""
        deadline = time.monotonic() + timeout
        if not self._lock.acquire(timeout=timeout):
            raise BrokerUnavailable(
                f"The SQLite database {self.path} is locked. {_PASSING_FAULTS[sqlite3.SQLITE_BUSY]}"
            )
        try:
            opened = self._open or self._patiently(self._connect, deadline)
            if writes:
                self._patiently(lambda: opened[0].execute("BEGIN IMMEDIATE"), deadline)
        except BaseException:
            self._end(self._open[0] if self._open else None)
            raise
        return opened

    def _end(self, connection: sqlite3.Connection | None) -> None:
        try:
            if connection and connection.in_transaction:
                connection.rollback()
        finally:
            self._lock.release()

    def _patiently(self, action: Callable[[], T], deadline: float) -> T:
        while True:
            try:
                return action()
            except sqlite3.Error as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise self._explain(error) from error
            time.sleep(LOCK_RETRY_SECONDS)

    def _connect(self) -> tuple[sqlite3.Connection, _Cursor]:
        connection = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            cursor = _Cursor(connection)
            connection.execute("PRAGMA page_size = 4096")  # for a new file; larger pages cost more per task
            installed = schema.installed_version(cursor)
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute(f"PRAGMA synchronous = {'FULL' if self.options.fsync else 'NORMAL'}")
            connection.execute("PRAGMA fullfsync = ON")  # on macOS, a plain fsync stops at the drive's cache
            connection.execute("PRAGMA temp_store = MEMORY")
            if not self.options.fsync:  # a checkpoint still syncs, so that the file cannot be corrupted
                connection.execute("PRAGMA wal_autocheckpoint = 4000")
            if installed < schema.VERSION:
                connection.execute("BEGIN IMMEDIATE")
                schema.upgrade(cursor, self.dialect)
                connection.commit()
        except BaseException:
            connection.close()
            raise
        self._open = connection, cursor
        self._openings += 1
        return self._open

    def _explain(self, error: sqlite3.Error) -> Exception:
        problem = f"Cannot use the SQLite database {self.path}: {error}."
        if advice := _PASSING_FAULTS.get(_code(error)):
            return BrokerUnavailable(f"{problem} {advice}")
        return ImproperlyConfigured(f"{problem} {_LASTING_FAULTS.get(_code(error), '')}".strip())

    def join(self, connection: Any) -> Session:
        if not isinstance(connection, sqlite3.Connection):
            raise ImproperlyConfigured(
                f"The broker is SQLite, so it cannot join a transaction of {type(connection)}. "
                "Pass a sqlite3 connection to the broker's file, or a SQLAlchemy connection or session."
            )
        cursor = _Cursor(connection)
        file = cursor.query("identity")[0][0]
        if not file or os.path.realpath(file) != self.path:
            raise ImproperlyConfigured(
                f"The connection is to {file or 'a database in memory'}, and the broker is {self.store_id}. "
                "To share a transaction, they must be the same file."
            )
        if not connection.in_transaction:
            self.query("now")  # sets up the schema and WAL, while the caller holds no lock
        elif schema.installed_version(cursor) < schema.VERSION:
            schema.upgrade(cursor, self.dialect)
        return cursor

    def version(self) -> tuple[int, Row]:
        """Return a value that differs after every commit, without reading a table."""
        row = self.query("data_version")[0]
        return self._openings, row

    def watch(self) -> Watch:
        return _VersionWatch(self)

    def risks(self) -> list[str]:
        self.query("now")
        if self.path == IN_MEMORY:
            return ["memory:// keeps tasks in this process only, and they end with it."]
        return [f"SQLite serves one host: keep {self.path} on a local disk, never on a network share."]

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._open and self.path != IN_MEMORY:
            self._open[0].close()
            self._open = None


def _code(error: sqlite3.Error) -> int:
    code: int = getattr(error, "sqlite_errorcode", 0)
    return code & 0xFF


class _VersionWatch(Watch):
    """SQLite cannot notify, but it can tell in microseconds whether anyone has committed."""

    def __init__(self, database: SqliteDatabase) -> None:
        self._database = database
        self._seen: object = None

    def follow(self, subjects: Collection[str]) -> None:
        self._seen = self._database.version()

    def wait(self, timeout: float, doorbell: int | None = None) -> None:
        deadline, nap = time.monotonic() + timeout, 0.002
        poller = select.poll()
        if doorbell is not None:
            poller.register(doorbell, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0:
            if poller.poll(min(nap, left) * 1000) or self._database.version() != self._seen:
                return
            nap = min(nap * 2, LONGEST_NAP_SECONDS)

    def close(self) -> None:
        self._seen = None


# A child that inherits an open database believes that it holds its parent's file locks, even on a
# new connection, and can then corrupt the file. So nothing is open while the process forks.
_databases: WeakSet[SqliteDatabase] = WeakSet()
_forking = Lock()
_paused: list[SqliteDatabase] = []


def _pause_for_fork() -> None:
    _forking.acquire()
    for database in _databases:
        database._lock.acquire()
        _paused.append(database)
        database._disconnect()


def _resume_after_fork() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _forking.release()


os.register_at_fork(
    before=_pause_for_fork, after_in_parent=_resume_after_fork, after_in_child=_resume_after_fork
)
