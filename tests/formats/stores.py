"""Copying all that a server holds to readable JSON and back, with none of Potatoq's readers."""

import json
import sqlite3
import zlib
from contextlib import closing
from urllib.parse import urlsplit

import amqp
import psycopg
import redis
from kombu import Connection

from potatoq.brokers.sql.schema import migration


def text(data):
    return data.decode(errors="surrogateescape")


def raw(text):
    return text.encode(errors="surrogateescape")


class RedisStore:
    def __init__(self, url):
        self._url = url

    def dump(self):
        with redis.Redis.from_url(self._url) as client:
            found = {text(key): self._read(client, key) for key in sorted(client.keys())}
        return {key: entry for key, entry in found.items() if entry}

    def _read(self, client, key):
        lifetime = {"ttl": ttl} if (ttl := client.ttl(key)) > 0 else {}
        match text(client.type(key)):
            case "string":
                return {"string": text(client.get(key))} | lifetime
            case "list":
                return {"list": list(map(text, client.lrange(key, 0, -1)))} | lifetime
            case "set":
                return {"set": sorted(map(text, client.smembers(key)))} | lifetime
            case "hash":
                return {
                    "hash": {text(name): text(value) for name, value in client.hgetall(key).items()}
                } | lifetime
            case "zset":
                members = client.zrange(key, 0, -1, withscores=True)
                return {"zset": {text(member): score for member, score in members}} | lifetime
            case kind:
                assert kind == "none", f"Teach this to copy a {kind}."
                return None  # it has just expired

    def load(self, sample):
        with redis.Redis.from_url(self._url) as client:
            for key, entry in sample.items():
                match entry:
                    case {"string": value}:
                        client.set(key, raw(value))
                    case {"list": items}:
                        client.rpush(key, *map(raw, items))
                    case {"set": members}:
                        client.sadd(key, *map(raw, members))
                    case {"hash": fields}:
                        client.hset(key, mapping={raw(name): raw(value) for name, value in fields.items()})
                    case {"zset": scores}:
                        client.zadd(key, {raw(member): score for member, score in scores.items()})
                if "ttl" in entry:
                    client.expire(key, entry["ttl"] + 3600)  # a slow test must still find it


class SqlStore:
    """A sample has the statements that made the tables at the time, and their rows."""

    def __init__(self, url):
        self._url, self._dialect = url, "sqlite" if url.startswith("sqlite") else "postgres"

    def _connect(self):
        if self._dialect == "sqlite":
            return closing(sqlite3.connect(self._url.removeprefix("sqlite:///"), isolation_level=None))
        return psycopg.connect(self._url, autocommit=True)

    def dump(self):
        listing = {
            "sqlite": "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'potatoq%'",
            "postgres": "SELECT tablename FROM pg_tables WHERE tablename LIKE 'potatoq%'",
        }
        with self._connect() as database:
            names = sorted(name for (name,) in database.execute(listing[self._dialect]))
            tables = {name: self._rows(database.execute(f"SELECT * FROM {name}")) for name in names}
        return {"schema": [each.splitlines() for each in migration(self._dialect)], "tables": tables}

    def _rows(self, cursor):
        columns = [column[0] for column in cursor.description]
        rows = (
            [{"bytes": text(cell)} if isinstance(cell, bytes) else cell for cell in row] for row in cursor
        )
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def load(self, sample):
        with self._connect() as database:
            for lines in sample["schema"]:
                database.execute("\n".join(lines))
            for table, rows in sample["tables"].items():
                database.execute(f"DELETE FROM {table}")  # what the schema or a trigger has put there
                for row in rows:
                    self._insert(database, table, row)

    def _insert(self, database, table, row):
        cells = [raw(cell["bytes"]) if isinstance(cell, dict) else cell for cell in row.values()]
        mark, override = ("?", "") if self._dialect == "sqlite" else ("%s", "OVERRIDING SYSTEM VALUE")
        marks = ", ".join([mark] * len(row))
        database.execute(f"INSERT INTO {table} ({', '.join(row)}) {override} VALUES ({marks})", cells)
        if override and isinstance(row.get("id"), int):
            database.execute(f"SELECT setval(pg_get_serial_sequence('{table}', 'id'), max(id)) FROM {table}")


class RabbitMQStore:
    """A sample has the definitions of a virtual host, and each queue's messages with the way they came."""

    def __init__(self, url, server):
        self._url, self._server = url, server
        self._definitions = f"definitions{urlsplit(url).path}"

    def dump(self):
        exported = json.loads(self._server.api("GET", self._definitions))
        definitions = {part: exported[part] for part in ("exchanges", "queues", "bindings")}
        with Connection(self._url) as connection:
            queues = {queue["name"]: self._messages(connection, queue) for queue in definitions["queues"]}
        return {
            "messages": {name: found for name, found in sorted(queues.items()) if found},
            "definitions": definitions,
        }

    def _messages(self, connection, queue):
        channel, found = connection.channel(), []
        if queue["arguments"].get("x-queue-type") != "stream":
            return [
                self._describe(message) for message in iter(lambda: channel.basic_get(queue["name"]), None)
            ]
        channel.basic_qos(0, 10_000, False)
        channel.basic_consume(queue["name"], callback=found.append, arguments={"x-stream-offset": "first"})
        try:
            while True:
                connection.drain_events(timeout=5)
        except TimeoutError:
            return list(map(self._describe, found))

    def _describe(self, message):
        properties, body = message.properties, message.body
        headers = properties.get("application_headers") or {}
        properties["application_headers"] = {
            name: headers[name] for name in headers if not name.startswith("x-")
        }
        try:
            shown = {"zlib": text(zlib.decompress(body))}
        except (zlib.error, TypeError):
            shown = {"body": body if isinstance(body, str) else text(body)}
        return (
            {name: message.delivery_info[name] for name in ("exchange", "routing_key")} | properties | shown
        )

    def load(self, sample):
        self._server.api("POST", self._definitions, json.dumps(sample["definitions"]))
        with Connection(self._url, transport_options={"confirm_publish": True}) as connection:
            for fields in (dict(each) for messages in sample["messages"].values() for each in messages):
                route = fields.pop("exchange"), fields.pop("routing_key")
                body = zlib.compress(raw(fields.pop("zlib"))) if "zlib" in fields else raw(fields.pop("body"))
                connection.default_channel.basic_publish(amqp.Message(body, **fields), *route)


def store_at(url, server):
    if url.startswith("amqp"):
        return RabbitMQStore(url, server)
    return RedisStore(url) if url.startswith("redis") else SqlStore(url)
