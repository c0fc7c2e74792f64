"""The throwaway servers are isolated, restartable, and never outlive their owner."""

import signal
import sys

import kombu
import psutil
import psycopg
import pytest

from tests.support.servers import ProcessGroup, RabbitMQServer, RedisServer, ServerError
from tests.support.wait import until


def test_a_durable_redis_keeps_its_port_and_data_across_a_crash(own_redis):
    own_redis.client().set("key", "value")
    own_redis.restart()
    assert own_redis.client().get("key") == b"value"


def test_a_redis_url_is_empty_whatever_others_hold(redis_server, redis_client):
    other = redis_server.fresh_url()
    redis_server.client(int(other.rpartition("/")[2])).set("key", "value")
    assert redis_client.dbsize() == 0


def test_a_server_that_cannot_start_shows_its_log():
    with pytest.raises(ServerError, match="no-such-option"), RedisServer("--no-such-option", "1"):
        pass


def test_a_missing_server_names_the_command_that_installs_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ServerError, match="apt-get install redis-server"):
        RedisServer()


def test_a_wrong_rabbitmq_path_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("RABBITMQ_SERVER", str(tmp_path / "absent"))
    with pytest.raises(ValueError, match="RABBITMQ_SERVER"):
        RabbitMQServer()


def test_a_server_ends_when_its_owner_is_killed(processes):
    source = """
import signal
from tests.support.servers import RedisServer
with RedisServer() as server:
    print("serving", server.process.pid, "now")
    signal.pause()
"""
    owner = processes.start("python", "-c", source, env={"TMPDIR": str(processes.directory)})
    server = psutil.Process(int(owner.wait_for_log(r"serving (\d+) now")[1]))
    assert server in owner.members()
    owner.signal(signal.SIGKILL)
    until(lambda: not owner.members())


def test_ending_a_group_spares_whoever_has_its_id_by_now(processes):
    heir = processes.start("python", "-c", "import signal; signal.pause()")

    class FinishedUnderThatId(ProcessGroup):
        pid = property(lambda _: heir.pid, lambda *_: None)

    finished = FinishedUnderThatId(["true"], processes.directory / "true.log")
    finished.returncode = 0
    finished.signal_group(signal.SIGKILL)
    finished.end()
    assert heir.stop() == -signal.SIGTERM


def test_postgres_databases_are_separate(postgres_server, postgres_url):
    with psycopg.connect(postgres_url) as connection:
        connection.execute("CREATE TABLE things ()")
    with psycopg.connect(postgres_server.fresh_url()) as connection:
        assert connection.execute("SELECT to_regclass('things')").fetchone() == (None,)


def test_rabbitmq_virtual_hosts_are_separate(rabbitmq_server, rabbitmq_url):
    with kombu.Connection(rabbitmq_url) as connection:
        connection.default_channel.queue_declare("things", durable=True, auto_delete=False)
    with kombu.Connection(rabbitmq_server.fresh_url()) as connection:
        channel = connection.default_channel
        with pytest.raises(connection.channel_errors, match="NOT_FOUND"):
            channel.queue_declare("things", passive=True)


def test_without_apt_the_installer_prints_the_command_to_run(processes, tmp_path):
    install = [sys.executable, "-m", "tests.support.install", "redis"]
    done = processes.run(*install, env={"PATH": str(tmp_path)}, check=False)
    assert done.returncode == 1
    assert done.stderr.endswith("sudo apt-get install redis-server\n")
