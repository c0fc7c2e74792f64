"""One make produces and reads results, and the other works.

Celery with itself is the control: it shows that what these tests expect is what Celery does.
"""

import datetime
import decimal
import time
import uuid

import pytest

from potatoq.utils.installed import celery_is_before
from tests.support.wait import until

SERIALIZERS = ["json", "pickle", "msgpack", "yaml"]
ROUTES = [("celery", "potatoq"), ("potatoq", "celery"), ("celery", "celery")]


@pytest.fixture(scope="module", params=ROUTES, ids="-to-".join)
def route(request, open_cluster):
    producer_make, worker_make = request.param
    with open_cluster(accept_content=SERIALIZERS, result_extended=True) as cluster:
        cluster.worker(worker_make)
        yield cluster, cluster.producer(producer_make)


@pytest.fixture
def producer(route):
    cluster, producer = route
    yield producer
    print(cluster.logs())


def test_arguments_arrive_and_the_result_returns(producer):
    args, kwargs = [1, 2.5, None, True, "zoë 🥔", [[]], 2**70], {"nested": {"key": {}}}
    result = producer("echo.delay(*args, **kwargs).get(timeout=60)", args=args, kwargs=kwargs)
    assert result == {"args": args, "kwargs": kwargs}


@pytest.mark.parametrize(
    "value",
    [
        datetime.datetime(2030, 1, 2, 3, 4, 5, 6, datetime.UTC),
        datetime.date(2030, 1, 2),
        decimal.Decimal("1.10"),
        uuid.UUID(int=7),
        b"\xff\x00",
    ],
    ids=lambda value: type(value).__name__,
)
def test_kombus_json_types_keep_their_class(producer, value):
    assert producer("show.delay(value).get(timeout=60)", value=value) == repr(value)
    assert producer("echo.delay(value).get(timeout=60)", value=value)["args"] == [value]


@pytest.mark.parametrize(
    ("serializer", "value"), [("pickle", {1: (2, 3)}), ("msgpack", [b"\xff", 1]), ("yaml", {1: "one"})]
)
def test_each_serializer_carries_what_json_cannot(producer, serializer, value):
    call = "show.apply_async([value], serializer=serializer).get(timeout=60)"
    assert producer(call, value=value, serializer=serializer) == repr(value)


@pytest.mark.parametrize("codec", ["gzip", "zlib", "bzip2", "lzma"])
def test_a_compressed_message_is_read(producer, codec):
    call = "show.apply_async(['x' * 5000], compression=codec).get(timeout=60)"
    assert producer(call, codec=codec) == repr("x" * 5000)


def test_a_builtin_exception_is_raised_with_its_traceback(producer):
    assert producer("type(raised(result := divide.delay(1, 0))) is ZeroDivisionError")
    assert producer("result.state") == "FAILURE"
    assert "dividend / divisor" in producer("result.traceback")


def test_the_apps_own_exception_keeps_its_class_and_arguments(producer):
    assert producer("type(error := raised(order.delay('spud', 3))) is OutOfStock")
    assert producer("error.args") == ("spud", 3)


@pytest.mark.parametrize(
    ("call", "exception"),
    [
        ("describe.delay(fail_times=9)", "celery.exceptions.MaxRetriesExceededError"),
        ("app.send_task('no.such.task')", "celery.exceptions.NotRegistered"),
        ("echo.apply_async(countdown=0.2, expires=0.1)", "celery.exceptions.TaskRevokedError"),
        ("nap.apply_async([60], soft_time_limit=0.3)", "celery.exceptions.SoftTimeLimitExceeded"),
        ("nap.apply_async([60], time_limit=0.3)", "billiard.exceptions.TimeLimitExceeded"),
    ],
)
def test_celerys_own_exceptions_match_the_readers_classes(producer, call, exception):
    assert producer(f"type(error := raised({call})) is {exception}"), producer("repr(error)")


def test_a_retry_keeps_its_id_and_counts(producer):
    seen = producer("(result := describe.delay(fail_times=2)).get(timeout=60)")
    assert (seen["id"], seen["retries"]) == (producer("result.id"), 2)


def test_autoretry_ends_with_the_last_exception(producer):
    assert producer("raised(flaky.delay()).args") == ("attempt", 2)


def test_a_task_does_not_start_before_its_eta(producer):
    eta = datetime.datetime.now(datetime.timezone(datetime.timedelta(hours=-7))) + datetime.timedelta(
        seconds=1
    )
    assert producer("describe.apply_async(eta=eta).get(timeout=60)", eta=eta)["started"] >= eta.timestamp()


def test_a_task_does_not_start_before_its_countdown(producer):
    sent = time.time()
    assert producer("describe.apply_async(countdown=0.5).get(timeout=60)")["started"] >= sent + 0.5


@pytest.mark.parametrize("fail_times", [0, 1])
def test_custom_headers_reach_the_task_and_survive_a_retry(producer, fail_times):
    headers = {"tenant": "acme", "trace": {"spans": [1, 2]}}
    call = "describe.apply_async([fail_times], headers=headers).get(timeout=60)"
    assert producer(call, fail_times=fail_times, headers=headers)["headers"].items() >= headers.items()


def test_the_options_of_a_call_reach_the_request(producer):
    options = {
        "task_id": f"chosen-{uuid.uuid4()}",
        "shadow": "alias",
        "time_limit": 90,
        "soft_time_limit": 80,
    }
    seen = producer("describe.apply_async(**options).get(timeout=60)", options=options)
    assert (seen["id"], seen["shadow"], seen["timelimit"]) == (options["task_id"], "alias", [90, 80])


def test_a_task_sent_by_a_task_knows_its_parent(producer):
    child_id = producer("(parent := spawn.delay()).get(timeout=60)")
    seen = producer("app.AsyncResult(child_id).get(timeout=60)", child_id=child_id)
    assert seen["parent_id"] == seen["root_id"] == producer("parent.id")
    assert producer("[child.id for child in parent.children]") == [child_id]


def test_a_custom_state_is_visible_while_the_task_runs(producer, tmp_path):
    producer("(result := progress.delay(gate)).id", gate=str(tmp_path / "gate"))
    try:
        until(lambda: producer("result.state") == "PROGRESS", 60)
        assert producer("result.info") == {"done": 1, "of": 2}
    finally:
        (tmp_path / "gate").touch()
    assert producer("result.get(timeout=60)") == "done"


def test_an_extended_result_describes_the_call(producer):
    producer("(result := divide.delay(6, divisor=3)).get(timeout=60)")
    described = producer("result.name, list(result.args), result.kwargs, result.retries, result.queue")
    assert described == ("divide", [6], {"divisor": 3}, 0, "celery")
    assert producer("result.date_done").tzinfo or celery_is_before(5, 4)


def test_an_ignored_result_is_not_stored(producer):
    ignored = producer("echo.apply_async(ignore_result=True).id")
    producer("echo.delay().get(timeout=60)")  # the one slot has now run both
    assert producer("app.AsyncResult(ignored).state", ignored=ignored) == "PENDING"
