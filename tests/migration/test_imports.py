import pytest

from potatoq.compat.rewrite import rewrite
from tests.support.commands import invoke


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from celery import Celery, states  # celery", "from potatoq import Celery, states  # celery"),
        (
            "from celery.exceptions import (\n  Retry,  # a\n)",
            "from potatoq.exceptions import (\n  Retry,  # a\n)",
        ),
        ("from billiard.exceptions import WorkerLostError", "from potatoq.exceptions import WorkerLostError"),
        ("from celery.utils.time import remaining", "from potatoq.compat.celery.utils.time import remaining"),
        ("from celery import __version__", "from potatoq.compat.celery import __version__"),
        ("import os, celery\ncelery.Celery()", "import os, potatoq as celery\ncelery.Celery()"),
        ("import celery.signals\ncelery.signals.x", "import potatoq as celery\ncelery.signals.x"),
        ("import celery.result as r, celery as c", "import potatoq.result as r, potatoq as c"),
        ("é = 'celery'; from celery import group", "é = 'celery'; from potatoq import group"),
        ("if x:\n\tfrom celery \\\n\t  import Task", "if x:\n\tfrom potatoq \\\n\t  import Task"),
    ],
)
def test_an_import_is_rewritten_in_place_and_only_once(before, after):
    assert rewrite(before.encode()).source.decode() == after
    assert not rewrite(after.encode()).changed


@pytest.mark.parametrize(
    "source",
    ["from .celery import app", "import celery_once", "from proj.celery import app", "'import celery'"],
)
def test_what_only_looks_like_celery_is_left_in_silence(source):
    result = rewrite(source.encode())
    assert (result.source.decode(), result.changed, result.left) == (source, [], [])


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("from celery.backends.couchdb import CouchBackend", "celery.backends.couchdb"),
        ("from celery.exceptions import Retry, Invented", "Invented"),
        ("import celery\ncelery.utils.log.get_logger", "utils"),
    ],
)
def test_what_cannot_be_translated_is_named_and_unchanged(source, named):
    result = rewrite(source.encode())
    assert result.source.decode() == source
    assert [(note.line, named in note.text) for note in result.left] == [(1, True)]


@pytest.mark.parametrize(
    "template",
    [
        b"\xef\xbb\xbffrom %s import Celery\n",
        b"x = 1\r\n\x0c\r\nfrom %s import Celery\r\n",
        b"# coding: latin-1\nx = '\xe9'; from %s import Celery\n",
    ],
)
def test_a_files_encoding_and_line_ends_are_kept(template):
    assert rewrite(template % b"celery").source == template % b"potatoq"


def test_the_command_rehearses_reports_and_goes_on_past_a_broken_file(tmp_path):
    source = "from celery import shared_task\n"
    (tmp_path / ".venv").mkdir()
    tasks, foreign = tmp_path / "tasks.py", tmp_path / ".venv" / "other.py"
    for file in (tasks, foreign):
        file.write_text(source)
    tasks.chmod(0o750)
    (tmp_path / "broken.py").write_text("import celery\ndef (")

    assert (
        "Would rewrite 1 import"
        in invoke(None, "migrate", "imports", str(tmp_path), "--dry-run", exit_code=1).output
    )
    assert tasks.read_text() == source
    output = invoke(None, "migrate", "imports", str(tmp_path), exit_code=1).output
    assert "broken.py: not changed" in output
    assert "line 2" in output
    assert (tasks.read_text(), tasks.stat().st_mode & 0o777) == ("from potatoq import shared_task\n", 0o750)
    assert foreign.read_text() == source


def test_rewritten_code_runs_without_importing_celery(processes):
    source = b"""
from celery.utils.time import remaining
from celery.utils.log import get_task_logger
from celery.schedules import crontab
import celery, sys
celery.shared_task
print("celery" in sys.modules)
"""
    assert processes.python(rewrite(source).source.decode()) == "False\n"
