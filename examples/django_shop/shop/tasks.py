from potatoq import shared_task

from .models import Order


@shared_task
def write_receipt(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    order.receipt = f"Thank you for order {order.pk}: {order.item}."  # a second run does no harm
    order.save(update_fields=["receipt"])
