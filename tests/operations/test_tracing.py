import json
from collections import Counter

TRACED = """
    import os
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
    from potatoq import Potatoq
    from potatoq.contrib.opentelemetry import instrument

    class Exporter(ConsoleSpanExporter):
        def export(self, spans):
            with open("spans", "ab", buffering=0) as file:
                for span in spans:
                    file.write(span.to_json(indent=None).encode() + b"\\n")

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Exporter(), schedule_delay_millis=3_600_000))
    instrument(provider)
    instrument(provider)
    app = Potatoq("traced", broker=os.environ["BROKER"])

    @app.task(bind=True)
    def flaky(self):
        if not self.request.retries:
            raise self.retry(countdown=0)

    @app.task
    def member(_):
        return 1

    @app.task(ignore_result=False)
    def body(_):
        raise ValueError("redis://:hunter2@db")
"""
CALLER = """
    from potatoq import chord
    from traced import body, flaky, member, provider

    with provider.get_tracer("web").start_as_current_span("request"):
        result = (flaky.s() | chord([member.s(), member.s()], body.s())).delay()
    result.get(timeout=60, propagate=False)
"""


def test_one_trace_runs_from_the_caller_through_a_retry_and_a_chord(processes, redis_url):
    processes.write("traced.py", TRACED)
    processes.env["BROKER"] = redis_url
    worker = processes.potatoq("-A", "traced", "worker", "-c", "1", "--max-tasks-per-child", "2")
    processes.python(CALLER)
    assert worker.stop() == 0
    text = (processes.directory / "spans").read_text()
    spans = {span["context"]["span_id"]: span for span in map(json.loads, text.splitlines())}
    assert len({span["context"]["trace_id"] for span in spans.values()}) == 1
    links = Counter(
        f"{spans[span['parent_id']]['name']} > {span['name']}".replace("traced.", "")
        for span in spans.values()
        if span["parent_id"]
    )
    assert links == {
        "request > send flaky": 1,
        "send flaky > process flaky": 2,
        "process flaky > send flaky": 1,
        "process flaky > send member": 2,
        "send member > process member": 2,
        "process member > send body": 1,
        "send body > process body": 1,
    }
    (failed,) = [span for span in spans.values() if span["status"]["status_code"] == "ERROR"]
    assert failed["attributes"]["error.type"] == "ValueError" and "hunter2" not in text
