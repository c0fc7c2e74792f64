"""Sentry, OpenTelemetry, django-structlog and Flower, unmodified."""

import json
import socket
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.wait import until

pytestmark = pytest.mark.slow

TASKS = """
@app.task(bind=True, name="flaky", default_retry_delay=0)
def flaky(self):
    if not self.request.retries:
        raise self.retry()
    raise ValueError("boom")

@app.task(name="add")
def add(a, b):
    return a + b
"""

SENTRY = """
import asyncio, sentry_sdk
from celery import Task

class Journal(sentry_sdk.Transport):
    "Like the real one, it holds events back, so that they are lost unless the process flushes."
    def __init__(self, options=None):
        super().__init__(options)
        self.held = []

    def capture_envelope(self, envelope):
        self.held += envelope.items

    def flush(self, timeout, callback=None):
        while self.held:
            item = self.held.pop(0)
            note(item.type, json.loads(item.get_bytes()))

sentry_sdk.init("http://key@localhost/1", transport=Journal, traces_sample_rate=1.0)

class Custom(Task):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)

@app.task(base=Custom, name="custom")
def custom():
    raise KeyError("custom")

@app.task(name="awaits")
async def awaits():
    await asyncio.sleep(0)
    raise OSError("later")

@app.task(name="expected", throws=(KeyError,))
def expected():
    raise KeyError("expected")
"""


@pytest.mark.parametrize("pool", ["prefork", "asyncio"])
def test_sentry_gets_each_error_once_in_the_callers_trace(project, pool):
    project.define(SENTRY + TASKS)
    worker = project.worker("-P", pool, slots=2)
    trace_id, task_id = project.client("""
        with sentry_sdk.start_span(name="request") as span:
            results = [flaky.delay(), custom.delay(), awaits.delay(), expected.delay(), add.delay(1, 2)]
        for result in results:
            result.get(60, propagate=False)
        print(span.trace_id, results[0].id)
    """).split()
    assert worker.stop() == 0

    events = {event["exception"]["values"][-1]["type"]: event for event in project.notes("event")}
    assert len(project.notes("event")) == 3
    assert events.keys() == {"ValueError", "KeyError", "OSError"}
    assert events["ValueError"]["tags"]["celery_task_id"] == task_id
    assert events["KeyError"]["extra"]["celery-job"]["task_name"] == "custom"
    assert {event["contexts"]["trace"]["trace_id"] for event in events.values()} == {trace_id}
    spans = [span for batch in project.notes("span") for span in batch["items"]]
    runs = [span for span in spans if span["is_segment"] and span["name"] != "request"]
    assert sorted(span["name"] for span in runs) == ["add", "awaits", "custom", "expected", "flaky", "flaky"]
    assert {span["parent_span_id"] for span in runs} <= {span["span_id"] for span in spans}


def test_sentry_gets_the_error_of_an_eager_task(project):
    project.define(SENTRY + TASKS)
    assert project.client("print(flaky.apply().state)") == "FAILURE"
    assert [event["exception"]["values"][-1]["value"] for event in project.notes("event")] == ["boom"]


def test_a_broken_tracer_neither_skips_nor_repeats_a_task(project):
    project.define("""
        from celery.app import trace
        build_tracer = trace.build_tracer

        def build_broken(name, task, **options):
            def tracer(task_id, args, *rest):
                for _ in range(args[0]):
                    build_tracer(name, task, **options)(task_id, args, *rest)
                raise RuntimeError("the agent's own bug")
            return tracer

        trace.build_tracer = build_broken

        @app.task
        def work(calls):
            note("ran", calls)
            return calls
    """)
    worker = project.worker()
    assert project.client("print([work.delay(calls).get(60) for calls in (0, 1, 2)])") == "[0, 1, 2]"
    assert project.notes("ran") == [0, 1, 2]
    assert worker.log.count("A tracer raised") == 3


OPENTELEMETRY = """
from celery.signals import worker_process_init
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

class Journal(SpanProcessor):
    def on_end(self, span):
        note("span", json.loads(span.to_json()))

@worker_process_init.connect(weak=False)
def instrument(**_):
    trace.set_tracer_provider(TracerProvider())
    trace.get_tracer_provider().add_span_processor(Journal())
    CeleryInstrumentor().instrument()
"""


def test_opentelemetry_links_each_run_to_the_call_that_sent_it(project):
    project.define(OPENTELEMETRY + TASKS)
    project.worker()
    project.client("instrument(); flaky.delay().get(60, propagate=False)")

    spans = project.wait("span", 4)
    by_parent = {span["parent_id"]: span for span in spans}
    line = [by_parent[None]]
    while following := by_parent.get(line[-1]["context"]["span_id"]):
        line.append(following)
    assert [span["name"] for span in line] == ["apply_async/flaky", "run/flaky"] * 2
    assert [span["attributes"]["celery.state"] for span in line[1::2]] == ["RETRY", "FAILURE"]
    assert line[3]["status"]["status_code"] == "ERROR"
    assert line[3]["events"][0]["attributes"]["exception.message"] == "boom"


STRUCTLOG = """
import django, structlog
from django_structlog.celery.steps import DjangoStructLogInitStep

def to_journal(logger, level, event):
    note("log", event)
    raise structlog.DropEvent

structlog.configure(processors=[structlog.contextvars.merge_contextvars, to_journal])
app.steps["worker"].add(DjangoStructLogInitStep)
"""


def test_django_structlog_carries_the_callers_context_into_the_task(project):
    project.use_django("django_structlog", {}, "DJANGO_STRUCTLOG_CELERY_ENABLED = True")
    project.define(STRUCTLOG + TASKS)
    project.worker()
    task_id = project.client("""
        django.setup()
        structlog.contextvars.bind_contextvars(request_id="r-1")
        result = flaky.delay()
        result.get(60, propagate=False)
        print(result.id)
    """)

    logs = [log for log in project.notes("log") if log["event"] != "task_enqueued"]
    assert [log["event"] for log in logs] == ["task_started", "task_retrying", "task_started", "task_failed"]
    assert {(log["request_id"], log["task_id"]) for log in logs} == {("r-1", task_id)}


def test_flower_is_a_command_that_watches_and_steers_workers(project):
    project.define(TASKS)
    project.worker("-E", "-n", "celery@test")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--address=127.0.0.1", f"--port={port}", "--inspect_timeout=2000"]
    flower = project.processes.potatoq(
        "-A", "proj", "flower", *flags, env={"FLOWER_UNAUTHENTICATED_API": "1"}
    )

    def ask(path, body=None):
        request = Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode())
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
                return response.read().decode()
        except URLError:
            assert flower.alive(), flower.log
            return "{}"

    until(lambda: json.loads(ask("/api/workers?status=1")).get("celery@test"), 60)
    sent = json.loads(ask("/api/task/async-apply/add", {"args": [1, 2]}))["task-id"]
    until(lambda: json.loads(ask(f"/api/task/info/{sent}")).get("state") == "SUCCESS", 60)
    assert json.loads(ask(f"/api/task/result/{sent}"))["result"] == 3
    assert sent in ask(f"/task/{sent}")
    until(lambda: "flaky" in ask("/worker/celery@test"), 60)
    assert "Growing" in ask("/api/worker/pool/grow/celery@test", {"n": 1})
    assert flower.stop() == 0
    assert "Traceback" not in flower.log
