import gc

import pytest

from potatoq.utils.dispatch import Signal
from potatoq.utils.proxy import Proxy


def test_a_receiver_is_connected_once_and_hears_only_its_sender():
    signal, heard = Signal(), []

    @signal.connect(sender="mail.send")
    def receiver(sender, **_):
        heard.append(sender)

    signal.connect(receiver, sender="mail.send")
    for sender in (".".join(["mail", "send"]), "other"):
        signal.send(sender=sender)
    assert heard == ["mail.send"]
    assert signal.disconnect(receiver, sender="mail.send") and not signal.receivers


def test_a_proxy_as_sender_is_resolved_only_when_the_signal_is_sent():
    signal, target, resolved = Signal(), object(), []
    signal.connect(lambda **_: "heard", sender=Proxy(lambda: resolved.append(1) or target), weak=False)
    assert not resolved
    assert [answer for _, answer in signal.send(sender=target)] == ["heard"]


def test_a_weak_receiver_lasts_as_long_as_its_object():
    class Step:
        def receive(self, **_): ...

    signal, step = Signal(), Step()
    signal.connect(step.receive)
    gc.collect()
    assert len(signal.send()) == 1
    del step
    gc.collect()
    assert not signal.receivers


def test_a_failing_receiver_is_logged_and_the_rest_still_run(caplog):
    signal = Signal(name="task_prerun")
    signal.connect(lambda **_: 1 / 0, weak=False)
    signal.connect(lambda **_: "fine", weak=False)
    (_, error), (_, answer) = signal.send()
    assert isinstance(error, ZeroDivisionError) and answer == "fine" and "task_prerun" in caplog.text


def test_a_receiver_must_take_keywords():
    with pytest.raises(ValueError, match=r"Add \*\*kwargs"):
        Signal().connect(lambda sender: None)
