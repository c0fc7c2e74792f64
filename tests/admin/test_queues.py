from potatoq.worker.embedded import EmbeddedWorker
from potatoq.worker.options import WorkerOptions
from tests.support.commands import invoke
from tests.support.wait import until


def test_a_paused_queue_waits_while_others_run(app):
    runs = []
    note = app.task(name="note", shared=False)(lambda text: runs.append(text))
    note.apply_async(["held"], queue="mail")
    assert invoke(app, "queue", "pause", "mail").output == "Paused mail.\n"
    assert invoke(app, "queue", "paused").output == "mail\n"
    with EmbeddedWorker(app, WorkerOptions(queues={"mail": None, "celery": None})):
        for _ in range(3):
            note.delay("free")
        until(lambda: len(runs) >= 3)
        assert runs == ["free"] * 3
        assert invoke(app, "queue", "resume", "mail").output == "Resumed mail.\n"
        until(lambda: "held" in runs)


def test_a_misspelt_queue_is_pointed_out(app):
    assert "check its spelling" in invoke(app, "queue", "pause", "mial").output
    assert invoke(app, "queue", "resume", "mail").output == "mail was not paused.\nStill paused: mial.\n"


def test_purge_asks_and_deletes_only_the_chosen_queues(app):
    app.send_task("a")
    app.send_task("a", countdown=3600)
    app.send_task("a", queue="mail")
    invoke(app, "purge", input="n\n", exit_code=1)
    assert "no queue" in invoke(app, "purge", "-f", "-Q", "", exit_code=2).output
    assert invoke(app, "purge", "-f", "-X", "mail").output == "Purged 2 messages from 1 queue.\n"
    assert "Purged 1 message " in invoke(app, "purge", "-Q", "mail", input="y\n").output
