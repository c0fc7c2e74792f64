"""Kill the leader of a quorum queue in a cluster of three, under load.

python -m tests.brokers.rabbitmq.three_nodes
"""

import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from potatoq.exceptions import PublishError
from tests.support.processes import Processes
from tests.support.servers import RabbitMQServer
from tests.support.wait import happens, until
from tests.worker.cluster import Cluster

TASKS = 600


class Node(RabbitMQServer):
    """The nodes of one machine find each other through the first one's port mapper."""

    def __init__(self, number, first=None):
        super().__init__()
        self.name = f"node{number}@localhost"
        self._env |= {"RABBITMQ_NODENAME": self.name}
        cookie = self.directory / ".erlang.cookie"
        cookie.touch(0o600)
        cookie.write_text("throwaway")
        if first:
            self._env["ERL_EPMD_PORT"], self._epmd = first._env["ERL_EPMD_PORT"], first._epmd

    def join(self, other):
        for command in (["stop_app"], ["join_cluster", other.name], ["start_app"]):
            self.ctl(*command)


def start_nodes(stack):
    nodes = [stack.enter_context(Node(0))]
    for number in (1, 2):
        nodes.append(stack.enter_context(Node(number, nodes[0])))
        nodes[-1].join(nodes[0])
    return nodes


def leader_of(nodes):
    name = json.loads(nodes[0].api("GET", "queues/%2F/celery")).get("leader")
    return next((node for node in nodes if node.name == name), None)


def send_limited(cluster, prefix):
    """Send enough to be throttled, which needs classic queues that live on one node."""
    keys = {f"{prefix}-{number}" for number in range(10)}
    for key in keys:
        cluster.open(key)
        cluster.send("gated", key)
    return keys


def main():
    with ExitStack() as stack:
        nodes = start_nodes(stack)
        processes = stack.enter_context(Processes(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        cluster = stack.enter_context(Cluster(processes, ";".join(node.url() for node in nodes), "disabled"))
        cluster.client.conf.task_default_queue_type = "quorum"
        settings = {
            "task_default_queue_type": "quorum",
            "task_annotations": {"jobs.gated": {"rate_limit": "5/s"}},
        }
        workers = [cluster.worker(name=name, slots=2, **settings) for name in "ab"]
        leader, accepted, refused = until(lambda: leader_of(nodes)), set(), 0
        cluster.begin("gated", "running")
        accepted |= send_limited(cluster, "before")
        cluster.wait("finish", count=len(accepted))
        for number in range(TASKS):
            if number == TASKS // 2:
                leader.kill()
                killed = time.monotonic()
                cluster.open("running")
            try:
                cluster.send("quick", str(number), countdown=5 if number % 10 == 0 else None)
                accepted.add(str(number))
            except PublishError as error:
                print(f"Task {number} was refused: {error}", flush=True)
                refused += 1
        accepted |= send_limited(cluster, "after")

        def missing():
            return (accepted | {"running"}) - {note.key for note in cluster.notes("finish")}

        happens(lambda: not missing(), 240)
        repeats, alive = len(cluster.notes("finish")) - len(accepted) - 1, all(one.alive() for one in workers)
        print(f"Killed {leader.name}. {time.monotonic() - killed:.0f} s later:", end=" ")
        print(f"accepted={len(accepted)} {refused=} missing={len(missing())} {repeats=} {alive=}")
        if missing() or not alive:
            sys.exit(processes.logs())


if __name__ == "__main__":
    main()
