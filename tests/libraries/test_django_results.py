"""django-celery-results, unmodified, on Postgres."""

from urllib.parse import urlsplit

APP = """
import django, signal
from celery import chord, signals

app.conf.update(result_extended=True, result_chord_retry_interval=0.1)

def rows():
    from django_celery_results.models import TaskResult
    return TaskResult.objects

@app.task(name="member")
def member(value):
    note("member", value)
    if value == "slow":
        wait_for_file("go")
    if value == "bad":
        raise KeyError(value)
    return value

@app.task(name="body")
def body(values):
    note("body", values)
    return values

@signals.worker_process_init.connect
def note_refusals(**_):
    from django.db import connections
    connection = connections["default"]
    connect = connection.get_new_connection

    def noting(parameters):
        try:
            return connect(parameters)
        except Exception:
            note("refused")
            raise

    connection.get_new_connection = noting

@signals.task_postrun.connect
def after(task, task_id, args, **_):
    if task.name == "member":
        note("stored", rows().get(task_id=task_id).status)
        if args[0] == "dies" and first_time(task_id):
            os.kill(os.getpid(), signal.SIGKILL)  # counted, but not acknowledged
"""


def set_up(project, url):
    server = urlsplit(url)
    database = {"HOST": server.hostname, "PORT": server.port, "NAME": server.path[1:], "USER": "postgres"}
    project.use_django("django_celery_results", {"ENGINE": "django.db.backends.postgresql", **database})
    project.processes.env["BACKEND"] = "django-db"
    project.define(APP)
    project.processes.run("potatoq", "run", "--", "django-admin", "migrate", "--run-syncdb", "--pythonpath=.")


def test_results_are_rows_and_a_chords_body_runs_once_whatever_repeats(project, postgres_url):
    set_up(project, postgres_url)
    project.worker(slots=3)
    printed = project.client("""
        django.setup()
        from django_celery_results.models import ChordCounter

        def wait_for_runs(value, count):
            while open("journal").read().count(f'["member", "{value}"]') < count:
                time.sleep(0.02)

        def run(*values):
            return chord(member.s(value) for value in values)(body.s())

        def outcome(result):
            return result.get(60, propagate=False, interval=0.05)

        result = member.delay("plain")
        print(outcome(result), *rows().values_list("task_name", "status").get(task_id=result.id))
        print(outcome(run(1, 2)), type(outcome(run(3, "bad"))).__name__, outcome(run("dies")))

        with app.publisher.capture() as messages:
            doubled = run("twice", "slow")
        app.broker.publish([messages[0]], 60)
        outcome(doubled.parent.results[0])
        app.broker.publish(messages, 60)
        crashed = run("dies", "slow")
        wait_for_runs("twice", 2)
        wait_for_runs("dies", 4)
        open("go", "w").close()
        print(outcome(crashed), outcome(doubled), ChordCounter.objects.count())
    """)
    assert printed.splitlines() == [
        "plain member SUCCESS",
        "[1, 2] ChordError ['dies']",
        "['dies', 'slow'] ['twice', 'slow'] 0",
    ]
    assert len(project.notes("body")) == 4
    assert set(project.notes("stored")) == {"SUCCESS", "FAILURE"}


def test_a_result_waits_for_its_database_to_return(project, own_postgres):
    set_up(project, own_postgres.url())
    project.worker()
    project.client("member.delay('slow')")
    project.wait("member")
    own_postgres.kill()
    project.open("go")
    project.wait("refused")
    own_postgres.start()
    assert project.wait("stored") == ["SUCCESS"]
    assert project.notes("member") == ["slow"]


def test_the_cache_backend_keeps_results_and_polls_chords(project):
    cache = {"BACKEND": "django.core.cache.backends.filebased.FileBasedCache", "LOCATION": "cache"}
    project.use_django("django_celery_results", {}, "CACHES = " + repr({"default": cache}))
    project.processes.env["BACKEND"] = "django-cache"
    project.define(APP.partition("@signals")[0])
    project.worker()
    printed = project.client("""
        django.setup()
        print(chord([member.s(1), member.s(2)])(body.s()).get(60))
        print(repr(member.delay("bad").get(60, propagate=False)))
    """)
    assert printed == "[1, 2]\nKeyError('bad')"
