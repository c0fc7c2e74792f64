"""The Redis server and the worker that Celery's tests run against."""

import base64
import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import time
import uuid

NODENAME = "suite@localhost"
WORKER_ARGS = shlex.split(
    f"-A suite_app worker --pool prefork --concurrency 1 --hostname {NODENAME}"
    " --loglevel INFO --without-gossip --without-mingle --without-heartbeat"
)
START_TIMEOUT = 60  # seconds for Redis to listen, or a new worker to run its first task


class SuiteError(Exception):
    """The run cannot go on; the tests that have not run count as failed."""


def spawn(command, **options):
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
    except OSError as error:
        raise SuiteError(f"cannot start {command[0]}: {error}") from error


def stop(process):
    """End a process from spawn(), and whatever is left in its process group."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(3)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def tail(path):
    return "\n".join(path.read_text(errors="replace").splitlines()[-30:])


def start_redis(work, cleanup):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    log = work / "redis.log"
    with log.open("w") as out:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port)]
        server = spawn([*command, "--save", ""], cwd=work, stdout=out, stderr=out)
    cleanup.callback(stop, server)
    # Go by the log, not by connecting: another server may have won the port.
    deadline = time.monotonic() + START_TIMEOUT
    while "ready to accept connections" not in log.read_text().lower():
        if server.poll() is not None or time.monotonic() > deadline:
            raise SuiteError(f"redis-server did not start:\n{tail(log)}")
        time.sleep(0.05)
    return port


def probe_message(reply_key):
    """Build a protocol 2 message for a task that pushes to reply_key."""
    task_id = str(uuid.uuid4())
    embed = dict.fromkeys(["callbacks", "errbacks", "chain", "chord"])
    body = json.dumps([["alive", reply_key], {}, embed])
    headers = {"lang": "py", "task": "t.integration.tasks.redis_echo", "id": task_id}
    return json.dumps(
        {
            "body": base64.b64encode(body.encode()).decode(),
            "content-type": "application/json",
            "content-encoding": "utf-8",
            "headers": {**headers, "root_id": task_id, "retries": 0},
            "properties": {
                "correlation_id": task_id,
                "body_encoding": "base64",
                "delivery_info": {"exchange": "", "routing_key": "celery"},
                "delivery_mode": 2,
                "delivery_tag": str(uuid.uuid4()),
                "priority": 0,
            },
        }
    )


class Worker:
    """The worker under test."""

    def __init__(self, command, work, env, broker):
        self.command, self.work, self.env, self.broker = command, work, env, broker
        self.log = work / "worker.log"
        self.process = None
        self.restarts = 0

    def start(self):
        self.broker.flushdb()
        with self.log.open("a") as out:
            command = [*self.command, *WORKER_ARGS]
            self.process = spawn(command, cwd=self.work, env=self.env, stdout=out, stderr=out)
        if problem := self.probe(START_TIMEOUT):
            raise SuiteError(f"at start-up, {problem}. Its log:\n{tail(self.log)}")

    def stop(self):
        if self.process:
            stop(self.process)
            self.process = None

    def restart(self):
        self.restarts += 1
        self.stop()
        self.start()

    def probe(self, timeout, rounds=1):
        """Send tasks through the queue in turn; say what is wrong, if anything."""
        deadline = time.monotonic() + timeout
        for _ in range(rounds):
            reply_key = f"suite-probe-{uuid.uuid4()}"
            self.broker.lpush("celery", probe_message(reply_key))
            while not self.broker.blpop(reply_key, 0.2):
                if self.process.poll() is not None:
                    return f"the worker exited with status {self.process.returncode}"
                if time.monotonic() > deadline:
                    return f"the worker ran no probe task from 'celery' in {timeout} s"
        return None
