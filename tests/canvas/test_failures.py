"""A step that ends in any way but success fails everyone who waits for it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from kombu.exceptions import EncodeError

from potatoq import chain, chord, group, signature
from potatoq.backends.memory import MemoryBackend
from potatoq.exceptions import ChordError, NotRegistered, QueueNotFound, TaskRevokedError, TimeLimitExceeded
from tests.support.apps import CeleryDefaults
from tests.support.wait import until

BOOM = "ValueError('boom')"
ENDINGS = {
    "exception": (lambda t: t.fail.si(), ValueError),
    "unknown task": (lambda t: signature("nobody.has.this", app=t.app), NotRegistered),
    "expiry": (lambda t: t.echo.si(1).set(expires=-1), TaskRevokedError),
    "time limit": (lambda t: t.wait.si(1).set(time_limit=0.2), TimeLimitExceeded),
    "unserializable value": (lambda t: t.unserializable.si(), EncodeError),
    "wrong arguments": (lambda t: t.add.si(1), TypeError),
    "replaced by a failure": (lambda t: t.become.si(t.echo.s(1) | t.fail.s()), ValueError),
}


def own_error(result):
    """Wait for the result's own record, without the shortcut through its parents."""
    return result.get(timeout=30, propagate=False)


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_later_step_gets_the_error_and_the_errback_runs_once(t, ending):
    step, error = ENDINGS[ending]
    workflow = chain(t.echo.s(1), step(t), group(t.note.s(), t.note.s()), t.note.s())
    result = workflow.on_error(t.note_failure.s()).delay()
    for later in result, *result.parent.results:
        assert isinstance(own_error(later), error)
    assert [task_id for task_id, _ in t.seen] == [result.parent.parent.id]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_failure_deep_in_a_header_fails_every_chord_around_it(t, ending):
    step, error = ENDINGS[ending]
    inner = chord([t.echo.s(1) | step(t) | t.note.s(), t.echo.s(2)], t.note.s())
    result = (chord([inner, t.echo.s(3)], t.note.s()).on_error(t.note_failure.s()) | t.note.s()).delay()
    assert isinstance(own_error(result), ChordError)
    assert error.__name__ in str(result.result)
    [(task_id, reported)] = t.seen
    assert (task_id, reported.partition("(")[0]) == (result.parent.id, error.__name__)


def test_a_chord_fails_while_members_still_run_and_tells_its_errback_once(t):
    result = chord([t.wait.s(1), t.fail.s(), t.fail.s()], t.note.s()).on_error(t.note_failure.s()).delay()
    assert "boom" in str(own_error(result))
    with pytest.raises(ValueError, match="boom"):
        result.get(timeout=30)
    assert not result.parent.results[0].ready()
    t.gate.set()
    result.parent.get(timeout=30, propagate=False)
    assert t.seen == [(result.id, BOOM)]


def test_an_errback_with_one_parameter_is_sent_the_id(t):
    result = t.fail.s().set(ignore_result=False).on_error(t.note.s()).delay()
    assert until(lambda: t.seen) == [result.id]


def test_the_failure_is_stored_by_the_time_that_an_errback_runs(t):
    @t.app.task(shared=False)
    def tell_another_thread(request, error, traceback):
        with ThreadPoolExecutor() as pool:
            t.seen.append(pool.submit(t.app.backend.get_state, request.id).result())

    t.fail.apply_async(ignore_result=False, link_error=tell_another_thread.s())
    assert until(lambda: t.seen) == ["FAILURE"]


def test_revoking_a_later_step_fails_those_after_it(t):
    result = (t.wait.s(1) | t.note.s() | t.note.s()).delay()
    result.parent.revoke()
    assert isinstance(own_error(result.parent), TaskRevokedError)
    t.gate.set()
    assert isinstance(own_error(result), TaskRevokedError)
    assert t.seen == []


def test_an_errback_that_raises_stops_nothing(t):
    result = (t.fail.s() | t.echo.s()).on_error(t.fail.s()).on_error(t.note_failure.s()).delay()
    assert repr(own_error(result)) == BOOM
    assert t.seen == [(result.parent.id, BOOM)]


def test_a_callback_that_someone_waits_for_gets_the_error(t):
    callback = t.echo.s()
    awaited = callback.freeze()
    t.fail.apply_async(link=callback)
    assert repr(own_error(awaited)) == BOOM


def test_no_member_of_a_group_runs_if_one_cannot_be_routed(make_tasks):
    t = make_tasks(task_create_missing_queues=False)
    result = (t.echo.s(1) | group(t.note.s(), t.note.s().set(queue="nowhere")) | t.note.s()).delay()
    for later in result, *result.parent.results:
        assert isinstance(own_error(later), QueueNotFound)
    assert result.parent.parent.get(timeout=30) == 1
    assert t.echo.apply_async((2,), ignore_result=False).get(timeout=30) == 2
    assert t.seen == []


@pytest.mark.parametrize("nonsense", [42, None, {}, {"task": "echo", "subtask_type": "unheard of"}])
def test_a_step_that_is_no_signature_fails_those_after_it(t, nonsense):
    last = t.echo.s()
    awaited = last.freeze()
    t.echo.apply_async((1,), chain=[last, nonsense])
    assert isinstance(own_error(awaited), TypeError)


def test_eager_mode_raises_the_failure_and_calls_the_chords_errback(idle):
    workflow = chord([idle.echo.s(1), idle.fail.s()], idle.note.s()).on_error(idle.note_failure.s())
    with pytest.raises(ValueError, match="boom"):
        workflow.apply(task_id="body")
    assert idle.seen == [("body", BOOM)]


def test_a_chord_without_a_backend_is_refused_before_anything_is_sent(make_tasks):
    t = make_tasks(CeleryDefaults, worker=False)
    workflow = t.echo.s(1) | group(t.echo.s(), t.echo.s()) | t.total.s()
    with t.app.publisher.capture() as sent, pytest.raises(NotImplementedError, match="Set result_backend"):
        workflow.delay()
    assert sent == []


class CannotCount(MemoryBackend):
    chords = None


class CountsByItself(CannotCount):
    """Works as django-celery-results does: it counts down, and then reads the stored results."""

    def apply_chord(self, header_result_args, body, **options):
        self.header = self.app.GroupResult(*header_result_args)
        self.remaining = list(range(len(self.header)))

    def on_chord_part_return(self, request, state, result, **options):
        if self.remaining.pop():
            return
        body = self.app.signature(request.chord)
        try:
            values = [member.maybe_throw() for member in self.header.results]
        except ValueError as error:
            self.chord_error_from_stack(body, error)
        else:
            body.delay(values)


@pytest.mark.parametrize("backend", [CannotCount, CountsByItself])
def test_chords_work_on_a_backend_without_our_counter(make_tasks, backend):
    t = make_tasks(backend=backend, cache_backend="memory", result_chord_retry_interval=0.05)
    assert chord([t.quiet.s(1), t.echo.s(2) | t.add.s(1)], t.echo.s()).delay().get(timeout=30) == [1, 3]
    result = chord([t.echo.s(1), t.fail.s() | t.echo.s()], t.note.s()).on_error(t.note_failure.s()).delay()
    assert "boom" in str(own_error(result))
    assert t.seen == [(result.id, BOOM)]
