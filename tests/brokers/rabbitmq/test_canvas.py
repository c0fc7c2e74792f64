"""Workflows whose messages go through RabbitMQ, and whose results and counters are in Redis."""

import pytest

from potatoq.canvas import chord, group
from potatoq.worker.embedded import EmbeddedWorker
from tests.canvas.conftest import define_tasks, new_app
from tests.support.wait import until


def test_each_kind_of_workflow_runs(rabbitmq_url, redis_url):
    with new_app(broker=rabbitmq_url, backend=redis_url, task_ignore_result=False) as app:
        t = define_tasks(app)
        with EmbeddedWorker(app):
            sums = group(t.add.s(number, number) for number in range(20))
            assert (t.add.s(1, 2) | t.add.s(3).set(countdown=0.1) | t.add.s(4)).delay().get(60) == 10
            assert sums.delay().get(60) == list(range(0, 40, 2))
            nested = chord([t.add.s(1, 1) | t.add.s(1), chord([t.echo.s(4), t.echo.s(5)], t.total.s())])
            assert nested(t.total.s()).get(60) == 12
            assert t.become.delay(group(t.echo.s(1), t.echo.s(2)) | t.total.s()).get(60) == 3
            with pytest.raises(ValueError, match="boom"):
                chord([t.echo.s(1), t.fail.s()], t.total.s().on_error(t.note_failure.s())).delay().get(60)
            assert until(lambda: t.seen)
