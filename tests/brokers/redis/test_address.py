import ssl

import pytest

from potatoq.brokers.redis.address import parse
from potatoq.brokers.redis.connections import RedisServer
from potatoq.exceptions import ImproperlyConfigured


@pytest.mark.parametrize(
    ("url", "hosts", "db", "user", "password"),
    [
        ("redis://", [("localhost", 6379)], 0, None, None),
        (" redis://h:7000//\n", [("h", 7000)], 0, None, None),
        ("redis://:p%40ss;word@h/3", [("h", 6379)], 3, None, "p@ss;word"),
        ("redis://me:pw@[::1]:7000/3", [("::1", 7000)], 3, "me", "pw"),
        ("redis://:pw@a/1;redis://:pw@b/1;", [("a", 6379), ("b", 6379)], 1, None, "pw"),
        ("sentinel://:pw@a/2;sentinel://b:5000", [("a", 26379), ("b", 5000)], 2, None, "pw"),
        ("redis+socket://:pw@/run/redis.sock?virtual_host=4", [("/run/redis.sock", 0)], 4, None, "pw"),
    ],
)
def test_urls_are_read_as_celery_users_write_them(url, hosts, db, user, password):
    address = parse(url, {"master_name": "m"}, None)
    assert (list(address.hosts), address.db) == (hosts, db)
    assert (address.arguments["username"], address.arguments["password"]) == (user, password)
    assert password is None or password not in f"{address} {address!r}"


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("redis://:secret/secret@h/0", "percent-encode"),
        ("redis://u:123/secret@h/0", "percent-encode"),
        ("redis://u:123?secret@h/0", "percent-encode"),
        ("redis://:secret#secret@h/0", "percent-encode"),
        ("redis://:secret@h:port/0", "redis://user:password@host:6379/0"),
        ("redis://:secret@h/tasks", "database is a number"),
        ("redis://:secret@a/0;redis://:secret@b/1", "only in host and port"),
        ("redis://:secret@h?socket_timeout=soon", "socket_timeout must be a number"),
        ("rediss://:secret@h?ssl_cert_reqs=maybe", "required, optional or none"),
        ("sentinel://:secret@h", "master_name"),
        ("redis+cluster://:secret@h", "hash-tagged prefix"),
    ],
)
def test_a_wrong_url_is_refused_with_its_fix_and_without_its_password(url, advice):
    with pytest.raises(ImproperlyConfigured, match=advice) as refusal:
        parse(url, {}, None)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "use_ssl", "level"),
    [
        ("rediss://h", None, "required"),
        ("redis://h", True, "required"),
        ("rediss://h?ssl_cert_reqs=CERT_NONE", None, "none"),
        ("redis://h", {"ssl_cert_reqs": ssl.CERT_NONE}, "none"),
        ("redis://h", {"ssl_cert_reqs": None}, "none"),
        ("rediss://h", {"ssl_cert_reqs": ssl.CERT_OPTIONAL}, "optional"),
    ],
)
def test_certificates_are_verified_unless_that_is_turned_off(url, use_ssl, level):
    arguments = parse(url, {}, use_ssl).arguments
    assert (arguments["ssl_cert_reqs"], arguments["ssl_check_hostname"]) == (level, level != "none")


def test_a_store_is_one_database_however_its_url_is_spelt():
    store = RedisServer("redis://localhost").store_id
    assert store == RedisServer("redis://:secret@127.0.0.1:6379/0", {"global_keyprefix": "a"}).store_id
    assert store != RedisServer("redis://localhost/1").store_id
    on_cluster = [
        RedisServer("redis+cluster://h", {"global_keyprefix": tag}) for tag in ("{a}", "{a}r", "{b}")
    ]
    assert on_cluster[0].store_id == on_cluster[1].store_id != on_cluster[2].store_id
