"""States that a task sets itself, on a real worker."""

import threading

import pytest

from potatoq import Potatoq
from potatoq.worker.embedded import EmbeddedWorker
from tests.support.wait import until


@pytest.fixture(params=["redis", "postgres", "sqlite"])
def app(request, tmp_path):
    on_file = request.param == "sqlite"
    url = f"sqlite:///{tmp_path}/tasks" if on_file else request.getfixturevalue(f"{request.param}_url")
    with Potatoq(broker=url, backend=url, set_as_current=False) as app:
        yield app


@pytest.mark.parametrize("state", [None, 5])
def test_progress_needs_no_state_in_words(app, state):
    seen = threading.Event()

    @app.task(bind=True, store_result=True, shared=False)
    def report(self):
        self.update_state(state=state, meta={"done": 1})
        return seen.wait(60)

    with EmbeddedWorker(app):
        result = report.delay()
        try:
            until(lambda: result.info == {"done": 1})
            assert (result.state, result.ready()) == (state, False)
        finally:
            seen.set()
        assert result.get(60) is True
