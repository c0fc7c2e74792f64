"""Workflows that succeed, on a worker and in eager mode."""

import json

import pytest

from potatoq import chain, chord, group, signature
from potatoq.exceptions import ResultsDisabled
from tests.support.wait import until

WORKFLOWS = {
    "chain": (lambda t: t.add.s(1, 2) | t.add.s(3) | t.add.s(4), 10),
    "immutable step": (lambda t: t.add.s(1, 2) | t.add.si(5, 5), 10),
    "group": (lambda t: group(t.add.s(n, n) for n in range(3)), [0, 2, 4]),
    "empty group": (lambda t: group([], app=t.app), []),
    "group in a group": (lambda t: group(t.echo.s(1), group(t.echo.s(2), t.echo.s(3))), [1, 2, 3]),
    "group of one in a chain": (lambda t: chain(group([t.echo.s(1)]), t.add.s(1)), 2),
    "empty group in a chain": (lambda t: chain(t.echo.s(1), group(), t.add.s(1)), 2),
    "chord": (lambda t: chord([t.echo.s(n) for n in range(12)], t.echo.s()), list(range(12))),
    "empty header": (lambda t: chord([], t.echo.s()), []),
    "member with no tasks": (lambda t: chord([t.add.chunks([], 2)], t.echo.s()), [[]]),
    "groups in a row": (
        lambda t: t.echo.s(1) | group(t.add.s(1), t.add.s(2)) | group(t.total.s(), t.echo.s()),
        [5, [2, 3]],
    ),
    "header that nests": (
        lambda t: chord([t.echo.s(1), t.echo.s(2) | group(t.echo.s(), t.add.s(1))], t.echo.s()),
        [1, [2, 3]],
    ),
    "every branch of a body gets the header": (
        lambda t: chord([t.echo.s(1), t.echo.s(2)], group(t.echo.s() | t.echo.s(), t.echo.s())),
        [[1, 2], [1, 2]],
    ),
    "member that ignores its result": (lambda t: chord([t.quiet.s(1), t.quiet.s(2)], t.total.s()), 3),
    "one signature many times": (lambda t: chord([t.echo.s(1)] * 3, t.total.s()), 3),
    "partial arguments": (lambda t: chord([t.add.s(1), t.add.s(2)], t.total.s()).clone((10,)), 23),
    "map": (lambda t: t.total.map([[1, 2], [3]]), [3, 3]),
    "starmap": (lambda t: t.add.starmap(iter([(1, 2), (3, 4)])) | t.total.s(), 10),
    "chunks": (lambda t: t.add.chunks([(1, 1), (2, 2), (3, 3)], 2) | t.echo.s(), [[2, 4], [6]]),
    "replaced by a chain": (lambda t: t.become.s(t.echo.s(1) | t.add.s(1)) | t.add.s(10), 12),
    "member replaced by a group": (
        lambda t: chord([t.become.s(group(t.echo.s(1), t.echo.s(2))), t.echo.s(3)], t.echo.s()),
        [[1, 2], 3],
    ),
    "added members": (lambda t: chord([t.enlist.s(t.echo.s(1), t.echo.s(2) | t.add.s(2))], t.total.s()), 5),
}


@pytest.mark.parametrize("name", WORKFLOWS)
def test_a_worker_gives_the_value(t, name):
    build, value = WORKFLOWS[name]
    assert build(t).delay().get(timeout=30) == value


@pytest.mark.parametrize("name", WORKFLOWS)
def test_eager_mode_gives_the_same_value(make_tasks, name):
    build, value = WORKFLOWS[name]
    assert build(make_tasks(worker=False, task_always_eager=True)).delay().get() == value


@pytest.mark.parametrize("name", WORKFLOWS)
def test_a_frozen_workflow_keeps_its_ids_through_json(t, name):
    build, value = WORKFLOWS[name]
    workflow = build(t)
    promised = workflow.freeze()
    sent = signature(json.loads(json.dumps(workflow)), app=t.app).delay()
    assert sent.as_tuple() == promised.as_tuple()
    assert promised.get(timeout=30) == value


def test_a_workflow_can_be_sent_again_with_new_ids(t):
    workflow = t.echo.s(1) | group(t.add.s(1), t.add.s(2)) | t.total.s()
    first, second = workflow.delay(), workflow.delay()
    assert not set(first.as_list()) & set(second.as_list())
    assert first.get(timeout=30) == second.get(timeout=30) == 5


def test_each_result_has_the_step_before_as_its_parent(t):
    result = (t.echo.s(1) | group(t.add.s(1), t.add.s(2)) | t.total.s()).apply_async(task_id="chosen")
    assert (result.id, result.get(timeout=30)) == ("chosen", 5)
    assert (result.parent.get(timeout=30), result.parent.parent.get(timeout=30)) == ([2, 3], 1)


def test_steps_know_their_root_and_parent(t):
    result = (t.echo.s(1) | t.echo.s() | group(t.look.s(at="root_id"), t.look.s(at="parent_id"))).delay()
    assert result.get(timeout=30) == [result.parent.parent.id, result.parent.id]


def test_every_step_replies_to_the_client(t):
    workflow = (
        t.echo.s(1) | t.become.si(t.look.si(at="reply_to")) | group(t.echo.s(), t.look.s(at="reply_to"))
    )
    assert workflow.delay().get(timeout=30) == [t.app.thread_oid] * 2


def test_callbacks_get_the_value_once(t):
    chord([t.echo.s(1), t.echo.s(2)], t.total.s()).apply_async(link=t.note.s())
    (t.echo.s(5) | t.add.s(1)).apply_async(link=t.note.s())
    t.become.s(t.echo.s(8) | t.add.s(1)).apply_async(link=t.note.s())
    until(lambda: len(t.seen) >= 3)
    assert sorted(t.seen) == [3, 6, 9]


def test_a_slow_generators_first_members_run_before_it_ends(t):
    def members():
        while not t.seen:
            yield t.note.s(1)
        yield t.echo.s(0)

    def paced():
        for member in members():
            t.gate.wait(0.05)
            yield member

    result = chord(paced(), t.total.s()).delay()
    assert result.get(timeout=30) == len(result.parent.results) - 1


def test_an_explicit_ignore_result_holds_outside_a_header(t):
    with pytest.raises(ResultsDisabled):
        (t.echo.s(1) | t.quiet.s()).delay().get(timeout=30)


def test_stamps_reach_every_task_and_a_replacement(t):
    stamps = t.look.si(at="stamps")
    workflow = chord([stamps.clone(), t.become.s(stamps.clone())], group(t.echo.s(), stamps.clone()))
    workflow.stamp(tenant="a")
    assert workflow.delay().get(timeout=30) == [[{"tenant": "a"}] * 2, {"tenant": "a"}]


def test_a_saved_group_can_be_restored(t):
    result = group(t.echo.s(1), t.echo.s(2) | t.add.s(1)).delay()
    result.save()
    assert t.app.GroupResult.restore(result.id).get(timeout=30) == [1, 3]


def test_the_tasks_that_peers_send_by_name_are_served(t):
    members = [t.add.s(1), t.add.s(2)]
    send = t.app.send_task
    assert send("celery.chain", (1,), {"tasks": members}, ignore_result=False).get(timeout=30) == 4
    send("celery.chord", (members, t.note.s(), [10]))
    send("celery.group", ([t.note.s()], None, "group-id", ["member"]))
    send("celery.chunks", (t.note.s(), [["chunked"]], 1))
    until(lambda: len(t.seen) == 3)
    assert sorted(map(str, t.seen)) == ["[11, 12]", "chunked", "member"]
    assert send("celery.backend_cleanup", ignore_result=False).get(timeout=30) is None
