"""The example projects work as their READMEs say."""

import json
import shutil
import socket
from http.client import HTTPConnection

import pytest

from tests.support.processes import REPOSITORY
from tests.support.wait import until


@pytest.fixture
def port():
    # Bound and not listening, it keeps the port from others, and both servers set SO_REUSEADDR too.
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


def copy_example(name, processes):
    leftovers = shutil.ignore_patterns("*.sqlite3*")
    shutil.copytree(REPOSITORY / "examples" / name, processes.directory, dirs_exist_ok=True, ignore=leftovers)


def ask(port, method, path, body=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=90)
    connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
    with connection.getresponse() as response:
        return response.status, json.load(response)


def wait_for_server(port):
    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    until(is_listening, 60)


def test_the_django_shop(processes, port):
    copy_example("django_shop", processes)
    own_tests = processes.start("python", "manage.py", "test")
    processes.run("python", "manage.py", "migrate")
    worker = processes.start("python", "manage.py", "potatoq", "worker", "-c", "1", "-l", "info")
    processes.start("python", "manage.py", "runserver", "--noreload", str(port))
    wait_for_server(port)
    assert ask(port, "POST", "/buy/caviar")[0] == 409
    _, placed = ask(port, "POST", "/buy/potato")
    receipt = until(lambda: ask(port, "GET", f"/orders/{placed['order']}")[1]["receipt"], 60)
    assert receipt == "Thank you for order 1: potato."
    assert worker.stop() == 0
    assert worker.log.count("received") == 1 and placed["task"] in worker.log
    assert own_tests.wait() == 0 and "Ran 2 tests" in own_tests.log


def test_the_fastapi_reports(processes, port):
    copy_example("fastapi_reports", processes)
    processes.start("uvicorn", "reports:api", "--port", str(port))
    wait_for_server(port)
    status, report = ask(port, "POST", "/reports", {"text": "One potato two potato"})
    assert status == 202
    assert ask(port, "GET", f"/reports/{report['id']}?wait=0.05") == (202, {"words": None})
    assert ask(port, "GET", "/reports/unheard-of")[0] == 404
    processes.potatoq("-A", "reports", "worker", "-c", "1")
    words = {"one": 1, "potato": 2, "two": 1}
    assert ask(port, "GET", f"/reports/{report['id']}?wait=60") == (200, {"words": words})
