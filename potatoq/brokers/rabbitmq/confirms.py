"""What RabbitMQ has said so far of each packet in a batch."""

from potatoq.brokers.rabbitmq.properties import decode_properties
from potatoq.brokers.rabbitmq.wire import Packet
from potatoq.protocol.message import UnreadableMessage


class Confirms:
    """Its packets are kept by their sequence numbers on the channel."""

    def __init__(self, packets: list[Packet], first: int) -> None:
        self.awaited = dict(enumerate(packets, first))
        self.nacked: dict[int, Packet] = {}
        self.returned: dict[int, Packet] = {}

    def note_answer(self, last: int, and_earlier: bool, is_nack: bool) -> None:
        for number in range(next(iter(self.awaited)) if and_earlier else last, last + 1):
            if (packet := self.awaited.pop(number, None)) and is_nack:
                self.nacked[number] = packet

    def note_return(self, copy: Packet) -> None:
        """A return has no number, and RabbitMQ 4 rewrites its headers."""
        for number, packet in self.awaited.items():
            is_alike = number not in self.returned and packet[:2] == copy[:2] and packet.body == copy.body
            if is_alike and _task_id(packet) == _task_id(copy):
                self.returned[number] = packet
                return

    def unsent(self) -> list[Packet]:
        """Return the packets that may be in no queue, in their order."""
        unsent = self.awaited | self.nacked | self.returned
        return [unsent[number] for number in sorted(unsent)]


def _task_id(packet: Packet) -> object:
    try:
        return decode_properties(packet.properties).get("correlation_id")
    except UnreadableMessage:
        return None
