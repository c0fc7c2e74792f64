"""Random nested workflows, as plain lists, and what each must give when evaluated without any queue.

Nothing here imports Potatoq or Celery, so that clients and workers of both can use it.

    ["task", name, is_immutable]    returns "name(its input)"
    ["fail", name]                  raises ValueError(name)
    ["replace", node]               replaces itself with that node
    ["chain", nodes]   ["group", nodes]   ["chord", nodes, body]
"""

import itertools
import random

NOTHING = object()


class Failed(Exception):
    pass


def generate(seed, splices=True):
    """Without `splices`, no group is a direct member of a group or a header."""
    rng, names = random.Random(seed), (f"t{number}" for number in itertools.count())
    failure_rate = 0.15 if seed % 3 == 0 else 0

    def node(depth, is_member=False):
        kinds = ["chain", "chord", "replace"] + ["group"] * (splices or not is_member)
        kind = rng.choice(["task"] * (depth + 1) * bool(depth) + kinds * (depth < 3))
        if kind == "task":
            fails = rng.random() < failure_rate
            return ["fail", next(names)] if fails else ["task", next(names), rng.random() < 0.2]
        if kind == "replace":
            return [kind, node(depth + 1)]
        parts = [node(depth + 1, kind != "chain") for _ in range(rng.randint(1 if kind == "chord" else 2, 3))]
        return [kind, parts, node(depth + 1)] if kind == "chord" else [kind, parts]

    return node(0)


def describe(name, *inputs):
    return f"{name}({', '.join(map(str, inputs))})".replace("'", "").replace("\\", "")


def evaluate(node, given=NOTHING):
    """Return the workflow's value, or raise `Failed`."""
    match node:
        case ["task", name, is_immutable]:
            return describe(name) if is_immutable or given is NOTHING else describe(name, given)
        case ["fail", name]:
            raise Failed(name)
        case ["replace", other]:
            return evaluate(other, given)
        case ["chain", steps]:
            for step in steps:
                given = evaluate(step, given)
            return given
        case ["group", members]:
            values = [(member[0] == "group", evaluate(member, given)) for member in members]
            return [item for is_spliced, value in values for item in (value if is_spliced else [value])]
        case ["chord", members, body]:
            return evaluate(body, evaluate(["group", members], given))


def expected(node):
    try:
        return evaluate(node)
    except Failed:
        return "failed"


def outcome(start, timeout=60):
    """Wait for the result of `start()`, and return what `expected` would."""
    try:
        return start().get(timeout=timeout)
    except Exception as error:
        assert type(error).__name__ in ("ValueError", "ChordError"), repr(error)
        return "failed"


class Builder:
    """Registers the three tasks on an app, and turns nodes into that library's signatures."""

    def __init__(self, app, canvas, queue_of=lambda node: None):
        self.app, self.canvas, self.queue_of = app, canvas, queue_of
        options = {"shared": False, "ignore_result": False}

        @app.task(name="random.task", **options)
        def task(*inputs, name):
            return describe(name, *inputs)

        @app.task(name="random.fail", **options)
        def fail(*inputs, name):
            raise ValueError(name)

        @app.task(name="random.replace", bind=True, **options)
        def replace(running, *inputs, node):
            return running.replace(self.build(node, inputs))

    def build(self, node, inputs=()):
        """`inputs` go to the first tasks here, because Celery's `clone` loses a workflow's arguments."""
        match node:
            case ["task", name, is_immutable]:
                return self._task(node, () if is_immutable else inputs, is_immutable, name=name)
            case ["fail", name]:
                return self._task(node, inputs, False, name=name)
            case ["replace", other]:
                return self._task(node, inputs, False, node=other)
            case ["chain", [first, *rest]]:
                return self.canvas.chain(self.build(first, inputs), *map(self.build, rest))
            case ["group", members]:
                return self.canvas.group([self.build(member, inputs) for member in members])
            case ["chord", members, body]:
                return self.canvas.chord([self.build(member, inputs) for member in members], self.build(body))

    def _task(self, node, inputs, is_immutable, /, **kwargs):
        sig = self.app.tasks[f"random.{node[0]}"].signature(inputs, kwargs, immutable=is_immutable)
        return sig.set(queue=queue) if (queue := self.queue_of(node)) else sig
