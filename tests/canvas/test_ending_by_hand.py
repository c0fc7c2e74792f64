"""A task raises `Ignore`, and the app ends it later through the backend, as on a webhook's call."""

from queue import SimpleQueue

import pytest

from potatoq import chord
from potatoq.exceptions import ChordError, Ignore
from tests.support.wait import until


@pytest.fixture
def t(make_tasks):
    t = make_tasks(task_ignore_result=False)
    t.requests = SimpleQueue()

    @t.app.task(bind=True, name="outsource", shared=False)
    def outsource(self):
        t.requests.put(self.request)
        raise Ignore

    t.outsource = outsource
    return t


def test_the_last_member_releases_the_body_once(t):
    result = chord([t.outsource.s(), t.outsource.s()], t.note.s()).delay()
    requests = [t.requests.get(timeout=30) for _ in range(2)]
    with t.app.publisher.capture() as sent:
        for request in requests * 2:
            t.app.backend.mark_as_done(request.id, request.group_index, request)
    assert len(sent) == 1
    t.app.broker.publish(sent, 30, True)
    assert result.get(30) == [0, 1]


@pytest.mark.parametrize(("method", "value"), [("mark_as_failure", KeyError()), ("mark_as_revoked", "late")])
def test_a_member_that_ends_badly_fails_the_body(t, method, value):
    result = chord([t.outsource.s(), t.echo.s(1)], t.note.s()).delay()
    request = t.requests.get(timeout=30)
    getattr(t.app.backend, method)(request.id, value, request=request)
    until(lambda: isinstance(result.result, ChordError))


def test_a_failure_reaches_the_errbacks_and_the_rest_of_the_chain(t):
    result = (t.outsource.s().on_error(t.note_failure.s()) | t.note.s()).delay()
    request = t.requests.get(timeout=30)
    t.app.backend.mark_as_failure(request.id, KeyError("k"), request=request)
    assert (repr(result.result), t.seen) == ("KeyError('k')", [(request.id, "KeyError('k')")])
