"""Tasks that get in the way of others in their slot or process."""

import asyncio
import queue
import socket
import sys
import threading
import time

from celery import Task, signals
from jobs import DIRECTORY, app, note, wait_for_gate


def sees_a_loop():
    return asyncio._get_running_loop() is not None


class LooksForALoop(Task):
    def on_success(self, value, task_id, args, kwargs):
        note("hook", args[0], sees_a_loop())


@app.task(base=LooksForALoop)
async def look_from_a_coroutine(key):
    await asyncio.sleep(0)
    return sees_a_loop()


@signals.worker_process_init.connect
async def open_clients(**_):
    note("set up", "process", id(asyncio.get_running_loop()))


@app.task
def run_a_loop_of_its_own():
    return sees_a_loop(), asyncio.run(asyncio.sleep(0, "slept"))


@app.task
async def block_the_loop(key):
    wait_for_gate(key)


@app.task
def block_a_thread():
    time.sleep(600)


@app.task
async def exit_in_a_subtask():
    async def leave():
        sys.exit(3)

    await asyncio.wait([asyncio.create_task(leave())])
    return "survived"


@app.task
def receive(port):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        return connection.recv(16).decode()


made_at_import = queue.Queue()


@app.task
def wait_on_a_queue():
    threading.Timer(0.01, made_at_import.put, ["woken"]).start()
    return made_at_import.get(timeout=20)


@app.task
def slow_to_arrive(key):
    return key


@signals.task_received.connect
def hold_up(request, **_):
    if request.name == slow_to_arrive.name:
        note("arriving", request.args[0])
        while not (DIRECTORY / f"open-{request.args[0]}").exists():
            time.sleep(0.02)
