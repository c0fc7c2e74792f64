"""Logging belongs to the whole process, so each test has one of its own."""

import io
import logging
import textwrap

import pytest

from potatoq.utils.log import LoggingProxy, get_task_logger

PRELUDE = """
import logging, sys
from potatoq import Potatoq, signals
from potatoq.app.log import Logging, TaskFormatter
from potatoq.utils.log import get_task_logger

app = Potatoq(broker="memory://")
app.conf.worker_log_format = "%(levelname)s %(message)s"
app.conf.worker_task_log_format = "%(task_name)s[%(task_id)s] %(message)s"

@app.task(name="greet")
def greet():
    get_task_logger("proj.tasks").info("hello")
"""


@pytest.fixture
def run(processes):
    return lambda source: processes.run("python", "-c", PRELUDE + textwrap.dedent(source))


def test_an_unconfigured_process_logs_to_stderr_and_names_the_task(run):
    done = run("""
        app.log.setup("info", redirect_stdouts=True)
        app.log.setup("info")
        greet.apply(task_id="t1\\nforged")
        logging.getLogger("library").info("plain")
        print("100% printed")
        import click; click.echo("echoed")
    """)
    lines = [line for line in done.stderr.splitlines() if "succeeded" not in line]
    assert lines == [r"greet[t1\nforged] hello", "INFO plain", "WARNING 100% printed", "WARNING echoed"]
    assert done.stdout == ""


def test_a_configured_root_logger_is_left_alone_and_gains_the_tasks_context(run):
    done = run("""
        mine = "mine %(task_name)s %(task_id)s %(message)s"
        logging.basicConfig(stream=sys.stdout, level="INFO", format=mine)
        handlers = list(logging.root.handlers)
        app.log.setup()
        assert (logging.root.handlers, logging.root.level) == (handlers, logging.INFO)
        greet.apply(task_id="t1")
        logging.info("outside")
    """)
    assert "mine greet t1 hello\n" in done.stdout
    assert done.stdout.endswith("mine ??? ??? outside\n")
    assert done.stderr == ""


def test_flags_still_work_beside_a_configured_root_logger(run, tmp_path):
    done = run("""
        logging.basicConfig(stream=sys.stdout, level="ERROR", format="%(message)s")
        app.log.setup("info", "%n.log", hostname="w1@box")
        greet.apply()
        logging.getLogger("library").info("too quiet")
    """)
    assert "hello" in done.stdout and "too quiet" not in done.stdout
    assert "INFO hello" in (tmp_path / "w1.log").read_text()


def test_an_explicit_hijack_replaces_the_handlers(run):
    done = run("""
        logging.basicConfig(stream=sys.stdout)
        app.conf.worker_hijack_root_logger = True
        app.log.setup()
        logging.warning("ours")
    """)
    assert (done.stdout, done.stderr) == ("", "WARNING ours\n")


def test_a_setup_logging_receiver_takes_over(run):
    done = run("""
        @signals.setup_logging.connect
        def mine(loglevel, logfile, **_):
            print(loglevel, logfile)
        app.log.setup("debug", redirect_stdouts=True)
        print(logging.root.handlers, logging.root.level)
    """)
    assert done.stdout == "10 None\n[] 30\n"


def test_receivers_can_change_the_handlers_afterwards(run):
    done = run("""
        @signals.after_setup_logger.connect
        @signals.after_setup_task_logger.connect
        def restyle(logger, **_):
            formatter = TaskFormatter(logger.name + " %(task_name)s %(message)s", use_color=False)
            logger.handlers[0].setFormatter(formatter)
        app.log.setup("info")
        greet()
        logging.info("outside")
    """)
    assert done.stderr == "celery.task greet hello\nroot ??? outside\n"


def test_an_app_can_bring_its_own_logging_class(run):
    done = run("""
        class Shouting(Logging):
            def setup_handlers(self, logger, logfile, format, *more, **options):
                return super().setup_handlers(logger, logfile, "%(message)s!", *more, **options)
        Potatoq(broker="memory://", log=Shouting).log.setup()
        logging.warning("hey")
    """)
    assert done.stderr == "hey!\n"


def test_a_handler_that_prints_neither_loops_nor_loses_the_line(run):
    done = run("""
        class Printing(logging.Handler):
            def emit(self, record):
                print("handled", record.getMessage())
        logging.root.addHandler(Printing())
        app.log.setup(redirect_stdouts=True)
        print("once")
    """)
    assert done.stderr == "handled once\n"


def test_the_proxy_is_a_text_file():
    lines, logger = io.StringIO(), logging.Logger("proxied")
    logger.addHandler(logging.StreamHandler(lines))
    proxy = LoggingProxy(logger, "info")
    proxy.writelines(["one\n", "\n", b"two"])
    assert (lines.getvalue(), proxy.write("é\n"), proxy.isatty()) == ("one\ntwo\n", 2, False)


def test_celerys_own_logger_names_are_reserved():
    with pytest.raises(RuntimeError, match="reserved"):
        get_task_logger("celery.task")
