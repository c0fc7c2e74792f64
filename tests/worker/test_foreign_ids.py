from uuid import uuid4

import pytest

from potatoq.worker.embedded import EmbeddedWorker
from tests.support.apps import CeleryDefaults


@pytest.mark.parametrize("task_id", [uuid4(), 77], ids=["uuid", "number"])
def test_an_id_that_is_not_text_is_read_as_its_text(redis_url, task_id):
    with CeleryDefaults(broker=redis_url, backend=redis_url) as app:
        own_id = app.task(lambda self: self.request.id, name="own_id", bind=True, shared=False)
        own_id.apply_async(task_id=str(task_id), headers={"id": task_id, "root_id": task_id})
        with EmbeddedWorker(app):
            assert app.AsyncResult(str(task_id)).get(60) == str(task_id)
