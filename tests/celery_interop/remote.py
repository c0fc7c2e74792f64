"""The far end of `cluster.Producer`: evaluates expressions beside the app, one per line of input."""

import base64
import pickle
import sys

import billiard.exceptions
import celery.exceptions

from tests.celery_interop import app


def raised(result):
    """Return the exception that `get` raises, to be judged here, where its class means something."""
    try:
        result.get(timeout=60)
    except Exception as error:
        return error
    raise AssertionError("The task succeeded.")


def main():
    names = {**vars(app), "billiard": billiard, "celery": celery, "raised": raised}
    for line in sys.stdin:
        expression, values = pickle.loads(base64.b64decode(line))
        names.update(values)
        try:
            reply = True, eval(expression, names)
        except Exception as error:
            reply = False, repr(error)
        print(base64.b64encode(pickle.dumps(reply)).decode(), flush=True)


if __name__ == "__main__":
    main()
