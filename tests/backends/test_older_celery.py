"""A switched app stores results where, and as, the Celery that it has installed reads them."""

from unittest import mock

import pytest

from potatoq import Potatoq
from tests.support.apps import CeleryDefaults


def store(kind, url, installed, **settings):
    with (
        mock.patch("importlib.metadata.version", return_value=installed),
        kind(broker=url, backend=url, set_as_current=False) as app,
    ):
        app.conf.update(settings)
        app.backend.mark_as_done("id", 1)


@pytest.mark.parametrize(
    ("kind", "installed", "start"),
    [(CeleryDefaults, "5.4.0", b"shop:_"), (CeleryDefaults, "5.5.0", b"shop:"), (Potatoq, "5.4.0", b"shop:")],
)
def test_a_prefix_that_ends_in_a_separator(redis_url, redis_client, kind, installed, start):
    store(kind, redis_url, installed, result_backend_transport_options={"global_keyprefix": "shop:"})
    assert redis_client.keys("*meta-id") == [start + b"celery-task-meta-id"]


@pytest.mark.parametrize(
    ("kind", "installed", "plain"),
    [(CeleryDefaults, "5.6.3", True), (CeleryDefaults, "5.7.0", False), (Potatoq, "5.6.3", False)],
)
def test_compression(redis_url, redis_client, caplog, kind, installed, plain):
    store(kind, redis_url, installed, result_compression="gzip")
    assert redis_client.get("celery-task-meta-id").startswith(b"{") is plain
    assert ("result_compression has no effect" in caplog.text) is plain
