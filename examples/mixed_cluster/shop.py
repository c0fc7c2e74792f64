"""An ordinary Celery app, which both makes of worker run. `python shop.py` keeps sending orders."""

import itertools
import time
from typing import Any

from celery import Celery

app = Celery("shop")
app.conf.beat_schedule = {"report": {"task": "shop.report", "schedule": 5.0}}


@app.task(name="shop.ship", bind=True)
def ship(self: Any, order: int) -> str:
    time.sleep(0.5)
    return f"order {order} shipped by {self.request.hostname}"


@app.task(name="shop.report")
def report() -> str:
    return "reported"


if __name__ == "__main__":
    for first in itertools.count(step=6):
        for result in [ship.delay(order) for order in range(first, first + 6)]:
            print(result.get(timeout=120), flush=True)
