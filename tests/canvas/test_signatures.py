"""Signatures as values, and the messages that they turn into."""

import copy
import json
import pickle

import pytest

from potatoq import chain, chord, group, signature
from potatoq.canvas import StampingVisitor
from potatoq.protocol.tasks import read_call


def first_calls(t, workflow, **options):
    with t.app.publisher.capture() as messages:
        workflow.apply_async(**options)
    return [
        read_call(outgoing.message, t.app.codec).fields | {"queue": outgoing.route.routing_key}
        for outgoing in messages
    ]


def test_later_arguments_go_in_front_unless_the_signature_is_immutable(idle):
    assert idle.add.s("b")("a") == idle.add.s("b").clone(("a",))() == "ab"
    assert idle.add.s("a", y="b")(y="c") == "ac"
    assert idle.add.si("a", "b")("ignored") == "ab"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, signature, lambda sig: sig.clone()])
def test_changing_a_copy_leaves_the_original_alone(idle, duplicate):
    original = chord([idle.echo.s(1) | idle.echo.s()], idle.total.s().on_error(idle.note.s()))
    before = pickle.dumps(original)
    twin = duplicate(original)
    twin.stamp(tenant="a").on_error(idle.fail.s()).freeze()
    twin.tasks[0].tasks[0].set(queue="other")
    assert pickle.dumps(original) == before


def test_sending_leaves_a_workflow_as_it_was(idle):
    workflow = chain(group(idle.echo.s(1), idle.echo.s(2)), idle.total.s()).on_error(idle.note.s())
    before = pickle.dumps(workflow)
    first_calls(idle, workflow, link=idle.note.s(), countdown=5)
    assert pickle.dumps(workflow) == before


def test_a_pickled_workflow_comes_back_as_its_kind(idle):
    workflow = group(idle.echo.s(n) for n in range(2)) | (idle.total.s() | idle.echo.s())
    restored = pickle.loads(pickle.dumps(workflow))
    assert (type(restored), type(restored.body), restored) == (chord, chain, workflow)


def test_a_generators_members_are_a_list_to_any_serializer(idle):
    assert json.dumps(group(idle.echo.s(n) for n in range(2))) == json.dumps(
        group(idle.echo.s(0), idle.echo.s(1))
    )


def test_a_chains_options_go_to_its_first_step(idle):
    [call] = first_calls(idle, idle.echo.s(1) | idle.echo.s(), countdown=60, queue="first")
    assert call["eta"] and call["queue"] == "first"
    assert not {"countdown", "queue"} & call["chain"][0]["options"].keys()


def test_a_chords_options_reach_its_body_but_only_its_header_is_delayed(idle):
    for call in first_calls(
        idle, chord([idle.echo.s(1), idle.echo.s(2)], idle.total.s()), countdown=60, queue="q"
    ):
        assert call["eta"] and call["queue"] == "q"
        assert call["chord"]["options"]["queue"] == "q"
        assert "countdown" not in call["chord"]["options"]


def test_map_is_routed_like_the_task_that_it_calls(make_tasks):
    t = make_tasks(worker=False, task_routes={"echo": {"queue": "echoes"}})
    calls = first_calls(t, group(t.echo.map([1]), t.echo.chunks([(1,), (2,)], 1)))
    assert [call["queue"] for call in calls] == ["echoes"] * 3


def test_skew_gives_rising_countdowns(idle):
    skewed = group([idle.echo.s(1)] * 4).skew(start=1, stop=3)
    assert [task.options["countdown"] for task in skewed.tasks] == [1, 2, 3, 3]


def test_a_visitor_stamps_each_part(idle):
    class Visitor(StampingVisitor):
        def on_signature(self, sig, **headers):
            return {"label": sig.name}

        def on_group_start(self, group, **headers):
            return {"in_group": True}

        def on_errback(self, errback, **headers):
            return {"is_errback": True}

    first, second = first_calls(
        idle, group(idle.echo.s(1).on_error(idle.note.s()), idle.add.s(1, 2)).stamp(Visitor())
    )
    assert [first["stamps"], second["stamps"]] == [
        {"label": name, "in_group": True} for name in ("echo", "add")
    ]
    assert set(first["errbacks"][0]["options"]["stamped_headers"]) == {"label", "in_group", "is_errback"}


def test_a_second_stamp_replaces_the_first_unless_it_is_appended(idle):
    assert idle.echo.s().stamp(owner="a").stamp(owner="b").options["owner"] == "b"
    assert idle.echo.s().stamp(owner="a").stamp(owner="b", append_stamps=True).options["owner"] == ["b", "a"]


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda t: group(t.echo.s(), 42), r"int is not a signature. Write task.s"),
        (lambda t: chain(t.echo.s(), None), "None is not a signature"),
        (lambda t: chord([t.echo.s(1)]).delay(), r"no body. Write chord\(header, body\)"),
        (lambda t: group(t.echo.s(1)).apply_async(link=t.note.s()), "Use a chord"),
        (lambda t: t.echo.chunks([1], 0), "at least 1"),
        (lambda t: t.enlist(t.echo.s(1)), "not running as a member of a chord"),
    ],
)
def test_a_mistake_is_named_with_its_fix(idle, mistake, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        mistake(idle)
