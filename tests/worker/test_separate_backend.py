import pytest

from potatoq import Potatoq
from potatoq.exceptions import ImproperlyConfigured
from potatoq.worker.embedded import EmbeddedWorker


def test_a_backend_that_refuses_the_password_stops_the_worker_before_any_task(redis_url):
    refused = redis_url.replace("//", "//nobody:hunter2@")
    with Potatoq(broker="memory://refused", backend=refused) as app:
        app.send_task("work")
        with pytest.raises(ImproperlyConfigured, match="Check the user and password"), EmbeddedWorker(app):
            pass
        assert app.broker.inspection.depth(app.conf.task_default_queue).ready == 1


def test_a_backend_that_is_down_only_delays_results(redis_proxy, caplog):
    redis_proxy.refuse()
    with Potatoq(broker="memory://down", backend=redis_proxy.url) as app:
        answer = app.task(lambda: 42, name="answer", ignore_result=False, shared=False)
        with EmbeddedWorker(app):
            assert "will wait for the backend" in caplog.text
            redis_proxy.heal()
            assert answer.delay().get(60) == 42
