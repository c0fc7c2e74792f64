from django.db import transaction
from django.http import HttpRequest, JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_POST

from .models import Order
from .tasks import write_receipt

IN_STOCK = {"potato", "leek"}


@require_POST
@transaction.atomic
def place_order(request: HttpRequest, item: str) -> JsonResponse:
    order = Order.objects.create(item=item)
    task = write_receipt.delay(order.pk)
    if item not in IN_STOCK:
        transaction.set_rollback(True)  # this undoes the task too
        return JsonResponse({"error": "Out of stock."}, status=409)
    return JsonResponse({"order": order.pk, "task": task.id}, status=201)


def show_order(request: HttpRequest, order_id: int) -> JsonResponse:
    order = get_object_or_404(Order, pk=order_id)
    return JsonResponse({"item": order.item, "receipt": order.receipt})


urlpatterns = [path("buy/<slug:item>", place_order), path("orders/<int:order_id>", show_order)]
