"""Random workflows whose tasks are dealt out between a real Celery worker and ours."""

import json

import pytest

from tests.canvas.random_workflows import expected, generate
from tests.support.processes import Processes

APP = """
import json, os, sys, zlib

from celery import Celery, canvas, result
from tests.canvas.random_workflows import Builder, outcome

app = Celery("mixed", broker=os.environ["URL"], backend=os.environ["URL"])


def queue_of(node):
    # Left to itself, Celery hangs on some nested failures and replacements.
    if node[0] == "fail" or (node[0] == "replace" and node[1][0] != "task"):
        return "ours"
    return ("real", "ours")[zlib.crc32(str(node).encode()) % 2]


@app.task(name="count")
def count(request, error, traceback):
    app.backend.client.incr(request.id)


builder = Builder(app, canvas, queue_of)
# Before 5.7, Celery's client stops listening for a result when any other handle on it is collected.
result.AsyncResult.__del__ = lambda _: None

if __name__ == "__main__":
    results = [builder.build(node).delay() for node in json.loads(sys.argv[1])]
    print(json.dumps([outcome(lambda: result) for result in results]))
"""
# Celery's client reverses the members of a group that it splices into another.
NODES = {seed: generate(seed, splices=False) for seed in range(30)}
CLIENTS = {"celery": (), "potatoq": ("potatoq", "run", "--")}


@pytest.fixture(scope="module")
def cluster(redis_server, tmp_path_factory):
    url = redis_server.fresh_url()
    with Processes(tmp_path_factory.mktemp("mixed"), {"URL": url}) as processes:
        processes.write("mixed.py", APP)
        worker = ("-A", "mixed", "worker", "--loglevel", "INFO", "--concurrency", "1", "--without-mingle")
        real = processes.celery(*worker, "-n", "real", "-Q", "real")
        ours = processes.potatoq(*worker, "-n", "ours", "-Q", "ours,celery")
        yield processes, real, ours
    redis_server.discard(url)


@pytest.mark.parametrize("client", CLIENTS)
def test_each_gives_what_a_plain_evaluation_gives(cluster, client):
    processes, *workers = cluster
    done = processes.run(*CLIENTS[client], "python", "mixed.py", json.dumps(list(NODES.values())))
    outcomes = dict(zip(NODES, json.loads(done.stdout), strict=True))
    assert outcomes == {seed: expected(node) for seed, node in NODES.items()}
    for worker in workers:
        assert worker.log.count("succeeded") > len(NODES)


@pytest.mark.parametrize(("fails_on", "ends_on"), [("real", "ours"), ("ours", "real")])
def test_a_member_that_fails_on_one_side_fails_the_chord_and_calls_its_errback_once(
    cluster, fails_on, ends_on
):
    processes, *_ = cluster
    script = f"""
        from celery import chord
        from mixed import app, count
        from tests.support.wait import until

        def step(kind, **options):
            return app.signature("random." + kind, kwargs={{"name": kind}}, **options)

        header = [step("fail", queue="{fails_on}"), step("task", queue="{ends_on}", countdown=1)]
        result = chord(header, step("task", queue="ours").on_error(count.s())).delay()
        for queue in "real", "ours":  # each has one slot, so what it ran before has ended
            until(result.parent.ready, 60)
            step("task", queue=queue).delay().get(timeout=60)
        print(type(result.result).__name__, app.backend.client.get(result.id))
    """
    assert processes.python(script).split() == ["ChordError", "b'1'"]
