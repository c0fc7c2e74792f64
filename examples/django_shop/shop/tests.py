from django.test import TransactionTestCase

from potatoq import current_app
from potatoq.contrib.testing import ManualWorker


class OrderTests(TransactionTestCase):
    def setUp(self) -> None:
        self.worker = self.enterContext(ManualWorker(current_app))

    def test_an_order_gets_its_receipt(self) -> None:
        order = self.client.post("/buy/potato").json()["order"]
        self.worker.run()
        self.assertIn("potato", self.client.get(f"/orders/{order}").json()["receipt"])

    def test_a_refused_order_sends_no_task(self) -> None:
        self.assertEqual(self.client.post("/buy/caviar").status_code, 409)
        self.assertEqual(self.worker.queued, [])
