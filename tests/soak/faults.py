"""Random faults, each written to the ledger. Every target has a thread, so they also overlap."""

import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from tests.soak.cluster import Cluster, Node
from tests.soak.ledger import BROKER, Fault, record
from tests.soak.settings import LEASE
from tests.support.servers import SqliteServer
from tests.support.wait import happens


class Faults:
    def __init__(self, cluster: Cluster, seed: int, pause: float) -> None:
        self._cluster, self._seed, self._pause = cluster, seed, pause
        self._over = threading.Event()

    @contextmanager
    def raging(self) -> Iterator[Callable[[], bool]]:
        """Yield a function that says whether all is going to plan. On exit every fault is healed."""
        cluster = self._cluster
        plans = [(node.name, self._menu(node), 1 if node in cluster.workers else 3) for node in cluster.nodes]
        plans.append((BROKER, [self._restart_broker], 12 if cluster.kind == "rabbitmq" else 6))
        with ThreadPoolExecutor(len(plans)) as threads:
            futures = [threads.submit(self._torment, *plan) for plan in plans]
            try:
                yield lambda: not any(future.done() for future in futures)
            finally:
                self._over.set()
        for future in futures:
            future.result()

    def _menu(self, node: Node) -> list[Callable[[random.Random], None]]:
        menu = [self._freeze]
        if node.proxy:
            menu += [self._cut, self._partition, self._drop_replies]
        if node in self._cluster.workers:
            menu += [self._kill_slot, self._freeze_slot]
        if node not in self._cluster.survivors:
            menu += [self._kill, self._kill_parent, self._stop]
        return [partial(self._strike, fault, node) for fault in menu]

    def _torment(self, target: str, menu: list[Callable[[random.Random], None]], rarity: int) -> None:
        dice = random.Random(f"{self._seed} {target}")
        while not self._over.wait(dice.uniform(0.5, 1.5) * self._pause * rarity):
            dice.choice(menu)(dice)

    def _strike(self, fault: Callable[[Node, float], None], node: Node, dice: random.Random) -> None:
        require_alive(node)
        # Most are too short to cost a lease. The others outlast it, so that stale runs come back.
        fault(node, dice.uniform(0.2, 1) if dice.random() < 0.6 else dice.uniform(1.2, 2) * LEASE)

    @contextmanager
    def _recorded(self, kind: str, target: object, is_fatal: bool = False) -> Iterator[None]:
        began = time.time()
        yield
        record(self._cluster.ledger.path, "fault", *Fault(kind, str(target), began, time.time(), is_fatal))

    def _kill(self, node: Node, _: float) -> None:
        with self._recorded("kill", node.name, is_fatal=True):
            node.process.kill()
        node.start()

    def _kill_parent(self, node: Node, _: float) -> None:
        self._replace(node, "kill parent", signal.SIGKILL)

    def _stop(self, node: Node, _: float) -> None:
        self._replace(node, "stop", signal.SIGTERM)

    def _replace(self, node: Node, kind: str, number: int) -> None:
        with self._recorded(kind, node.name, is_fatal=True):
            node.process.signal(number)
            node.process.wait(120)
            # Now, while the id of its process group cannot yet be someone else's.
            survivors = not happens(lambda: not node.process.members(), 30)
            node.process.kill()
        if survivors:
            raise RuntimeError(f"The slots of {node.name} outlived it.")
        node.start()

    def _kill_slot(self, node: Node, _: float) -> None:
        for slot in _any_slot(node):
            with suppress(psutil.NoSuchProcess), self._recorded("kill slot", slot.pid, is_fatal=True):
                slot.kill()

    def _freeze_slot(self, node: Node, seconds: float) -> None:
        for slot in _any_slot(node):
            with suppress(psutil.NoSuchProcess):
                self._suspend("freeze slot", slot.pid, slot.send_signal, seconds)

    def _freeze(self, node: Node, seconds: float) -> None:
        self._suspend("freeze", node.name, node.process.signal_all, seconds)

    def _suspend(self, kind: str, target: object, send: Callable[[int], None], seconds: float) -> None:
        began, server = time.time(), self._cluster.server
        send(signal.SIGSTOP)
        # Stopped in the middle of a commit, a process holds up all that use its SQLite file.
        if isinstance(server, SqliteServer) and server.is_locked():
            target = BROKER
        time.sleep(seconds)
        with suppress(psutil.NoSuchProcess):
            send(signal.SIGCONT)
        record(self._cluster.ledger.path, "fault", *Fault(kind, str(target), began, time.time(), False))

    def _cut(self, node: Node, _: float) -> None:
        with self._recorded("cut", node.name):
            node.proxy.cut()

    def _partition(self, node: Node, seconds: float) -> None:
        self._disturb(node, "partition", node.proxy.blackhole, seconds)

    def _drop_replies(self, node: Node, seconds: float) -> None:
        self._disturb(node, "drop replies", node.proxy.drop_replies, seconds)

    def _disturb(self, node: Node, kind: str, begin: Callable[[], None], seconds: float) -> None:
        with self._recorded(kind, node.name):
            begin()
            time.sleep(seconds)
            node.proxy.heal()
            if kind == "drop replies":
                node.proxy.cut()  # a stream with a hole in it would otherwise stay silent after the fault

    def _restart_broker(self, dice: random.Random) -> None:
        with self._recorded("restart broker", BROKER):
            self._cluster.server.kill()
            time.sleep(dice.choice([0.2, 0.2, 1.5 * LEASE]))
            self._cluster.server.start()


def require_alive(node: Node) -> None:
    if not node.process.alive():
        raise RuntimeError(f"{node.name} exited by itself:\n{node.process.log[-3000:]}")


def _any_slot(node: Node) -> list[psutil.Process]:
    slots = node.process.children()
    return random.sample(slots, min(1, len(slots)))
