import pickle
import time

from potatoq.events import Event
from potatoq.events.state import State


def feed(state, kind, **fields):
    return state.event(Event(kind, **{"hostname": "w@h", **fields}))


def test_a_late_event_adds_its_facts_and_does_not_turn_the_state_back():
    state = State()
    feed(state, "task-succeeded", uuid="a", result="3", timestamp=3)
    feed(state, "task-received", uuid="a", name="add", args="(1, 2)", timestamp=1)
    (task, created), subject = feed(state, "task-sent", uuid="a", hostname="client@h", timestamp=0.5)
    assert (created, subject) == (False, "sent")
    assert (task.state, task.name, task.timestamp, task.client) == ("SUCCESS", "add", 3, "client@h")
    assert task.info() == {"args": "(1, 2)", "result": "3"}
    assert (list(state.workers), state.task_types(), state.task_count) == (["w@h"], ["add"], 1)


def test_a_retry_and_a_replay_start_a_task_again():
    state, seen = State(), []
    for moment, kind in enumerate(["started", "retried", "received", "failed", "received", "started"]):
        seen.append(feed(state, f"task-{kind}", uuid="a", timestamp=moment)[0][0].state)
    assert seen == ["STARTED", "RETRY", "RECEIVED", "FAILURE", "RECEIVED", "STARTED"]


def test_a_retry_that_overtakes_its_cause_is_counted():
    state = State()
    for kind, fields in [("received", {"retries": 0}), ("started", {}), ("received", {"retries": 1})]:
        feed(state, f"task-{kind}", uuid="a", **fields)
    assert state.tasks["a"].retries == 1


def test_a_worker_is_alive_until_it_leaves_or_misses_two_heartbeats():
    joined = []
    state = State(on_node_join=joined.append)
    feed(state, "worker-online", freq=600)
    feed(state, "worker-heartbeat", hostname="silent@h", freq=2, local_received=time.time() - 5)
    assert [worker.hostname for worker in state.alive_workers()] == ["w@h"]
    feed(state, "worker-offline")
    assert (state.workers["w@h"].alive, len(joined)) == (False, 2)


def test_relatives_are_found_in_either_order_and_survive_a_pickle():
    state = State()
    feed(state, "task-received", uuid="child", name="b", parent_id="root", root_id="root", timestamp=2)
    feed(state, "task-received", uuid="root", name="a", timestamp=1)
    for each in (state, pickle.loads(pickle.dumps(state))):
        root, child = each.tasks["root"], each.tasks["child"]
        assert (root.children, child.parent, child.root) == ([child], root, root)
        assert (root.as_dict()["children"], child.as_dict()["parent"]) == (["child"], "root")
        assert [uuid for uuid, _ in each.tasks_by_worker("w@h")] == ["child", "root"]
        assert each.tasks_by_type["a"] == {root}


def test_memory_is_bounded_and_can_be_cleared():
    state = State(max_tasks_in_memory=3)
    for n in range(10):
        feed(state, "task-succeeded" if n % 2 else "task-started", uuid=str(n), parent_id=f"p{n}")
    assert (list(state.tasks), len(state.child_ids)) == (["7", "8", "9"], 3)
    state.clear_tasks()
    assert list(state.tasks) == ["8"]
