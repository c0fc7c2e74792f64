"""The Redis driver's tests again, with Valkey in the place of every server."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture
def valkey(tmp_path):
    if found := shutil.which("valkey-server"):
        return found
    assert shutil.which("micromamba"), "Put valkey-server on the PATH, or micromamba, which can install it."
    prefix = tmp_path / "valkey"
    subprocess.run(
        ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "valkey-server"], check=True
    )
    return prefix / "bin" / "valkey-server"


def test_valkey_passes_the_tests_of_redis(valkey, processes, tmp_path):
    processes.write("bin/redis-server", f'#!/bin/sh\nexec "{valkey}" "$@"\n').chmod(0o755)
    env = {**os.environ, "PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    assert "Valkey" in subprocess.check_output(["redis-server", "--version"], env=env, text=True)
    paths = ["tests/brokers/redis", "tests/contract", "tests/worker/test_troubled_redis.py"]
    selection = [
        "-m",
        "not slow",
        "-k",
        "redis and not rabbitmq and not postgres and not sqlite and not memory",
    ]
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *paths, *selection], cwd=REPOSITORY, env=env, check=True
    )
