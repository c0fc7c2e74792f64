"""An ordinary Celery app. CELERY_BROKER_URL and CELERY_RESULT_BACKEND say where it connects."""

import time

from celery import Celery

app = Celery("shop")
app.conf.update(
    task_default_queue="shop-demo",
    task_track_started=True,
    # Celery ignores this setting. Potatoq's default, 30, would only make you wait longer.
    task_lease_seconds=5,
)


@app.task(name="shop.ship")
def ship(order: int) -> str:
    time.sleep(0.4)
    return f"order {order} shipped"
