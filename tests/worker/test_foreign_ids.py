from uuid import uuid4

import pytest

from potatoq import Potatoq
from potatoq.worker.embedded import EmbeddedWorker


@pytest.fixture(params=["redis", "postgres", "sqlite"])
def app(request, tmp_path):
    on_disk = request.param == "sqlite"
    url = f"sqlite:///{tmp_path}/queue.db" if on_disk else request.getfixturevalue(f"{request.param}_url")
    with Potatoq(broker=url, task_ignore_result=False) as app:
        yield app


def test_an_id_that_is_not_text_runs_as_text_and_is_answered_as_it_came(app):
    own_id = app.task(lambda self, *_: self.request.id, name="own_id", bind=True, shared=False)
    with EmbeddedWorker(app):
        for task_id in (uuid4(), 77):
            assert own_id.apply_async(task_id=task_id).get(30) == str(task_id)
            assert app.backend.get_task_meta(str(task_id))["task_id"] == task_id
        last = uuid4()
        assert (own_id.s() | own_id.s().set(task_id=last)).delay().get(30) == str(last)
