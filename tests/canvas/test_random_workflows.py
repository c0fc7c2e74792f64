"""Random nested workflows give what a plain evaluation gives. A failure names its seeds."""

from potatoq import canvas
from tests.canvas.random_workflows import Builder, expected, generate, outcome

NODES = {seed: generate(seed) for seed in range(90)}
EXPECTED = {seed: expected(node) for seed, node in NODES.items()}


def test_the_seeds_cover_failures_and_successes():
    assert 5 < list(EXPECTED.values()).count("failed") < 45


def test_on_a_worker(t):
    builder = Builder(t.app, canvas)
    results = {seed: builder.build(node).delay() for seed, node in NODES.items()}
    assert {seed: outcome(lambda result=result: result) for seed, result in results.items()} == EXPECTED


def test_on_postgres(postgres_url, make_tasks):
    builder = Builder(make_tasks(broker=postgres_url).app, canvas)
    results = {seed: builder.build(NODES[seed]).delay() for seed in range(15)}
    assert {
        seed: outcome(lambda result=result: result) for seed, result in results.items()
    }.items() <= EXPECTED.items()


def test_in_eager_mode(idle):
    builder = Builder(idle.app, canvas)
    outcomes = {seed: outcome(builder.build(node).apply) for seed, node in NODES.items()}
    assert outcomes == EXPECTED
