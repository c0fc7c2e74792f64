"""pytest-celery's fixtures drive a Potatoq worker beside a Celery one."""

from pathlib import Path

import pytest

from tests.celery_interop.cluster import LAUNCHERS


@pytest.mark.parametrize(("client", "chosen", "count"), [("celery", "", 4), ("potatoq", "not killed", 3)])
def test_its_fixtures_work_with_either_client(client, chosen, count, redis_server, redis_url, processes):
    cases = str(Path(__file__).with_name("pytest_celery_cases.py"))
    flags = [
        "-q",
        "-p",
        "pytest_celery.plugin",
        "--noconftest",
        "-c",
        "/dev/null",
        "--rootdir=.",
        "-k",
        chosen,
    ]
    env = {
        "BROKER": redis_server.fresh_url(),
        "BACKEND": redis_url,
        "CLIENT": client,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    argv = [*LAUNCHERS[client], "python", "-m", "pytest", "--import-mode=importlib", *flags, cases]
    assert f"{count} passed" in processes.run(*argv, env=env, timeout=170).stdout
