"""A worker with what only Linux has taken away. This stands in for macOS, on which nothing has been run."""

import re
from pathlib import Path

import psutil
import pytest

from potatoq.exceptions import TimeLimitExceeded
from potatoq.utils import system
from tests.support.processes import REPOSITORY
from tests.support.wait import until
from tests.worker.cluster import Cluster

LINUX_ONLY = (
    r"prctl|pidfd_\w+|epoll|eventfd\w*|memfd_create|timerfd_\w+|sched_[gs]etaffinity|pipe2|fdatasync|splice"
    r"|posix_f\w+|[gs]etres[ug]id|sigtimedwait|sigwaitinfo|SIGRTM\w+|SIGPWR|RUSAGE_THREAD|CLOCK_BOOTTIME"
    r"|TCP_(?:KEEPIDLE|USER_TIMEOUT|CORK|QUICKACK)|SO_PEERCRED|SOCK_(?:CLOEXEC|NONBLOCK)|MSG_MORE|POLLRDHUP"
    r"|F_[GS]ETSIG|F_[GS]ETPIPE_SZ|F_OFD_\w+|O_TMPFILE|MAP_POPULATE"
)
NOT_LINUX = f"""
    import fcntl, mmap, os, re, resource, select, signal, socket, sys, time
    import ctypes, sysconfig, urllib.request, uuid  # on macOS these load modules that Linux lacks

    for module in (fcntl, mmap, os, resource, select, signal, socket, time):
        for name in list(filter(re.compile({LINUX_ONLY!r}).fullmatch, vars(module))):
            delattr(module, name)
    sysconfig.get_config_vars()
    sys.platform = "darwin"
    fcntl.F_FULLFSYNC = fcntl.F_GETFD  # what only macOS has, as a command that does nothing

    def refuse_linux_files(path):
        if str(path).startswith(("/proc/", "/sys/", "/dev/shm/")):
            raise FileNotFoundError(2, "No such file or directory", path)

    def audit(event, arguments):
        if event in ("open", "os.listdir", "os.scandir"):
            refuse_linux_files(arguments[0])
        if event == "ctypes.dlsym" and arguments[1] == "prctl":
            raise AttributeError("prctl")
        if event in ("socket.bind", "socket.connect") and arguments[1][:1] in ("\\0", b"\\0"):
            raise OSError("There are no abstract sockets.")

    sys.addaudithook(audit)
    os.stat = lambda path, _stat=os.stat, **options: refuse_linux_files(path) or _stat(path, **options)
    print("This is not Linux.")
"""


def test_what_only_linux_has_is_named_in_one_module():
    pattern = re.compile(rf"\b(?:{LINUX_ONLY}|ru_maxrss)\b|/proc/|/sys/|sys\.platform")
    found = {path: set(pattern.findall(path.read_text())) for path in REPOSITORY.glob("potatoq/**/*.py")}
    assert found.pop(Path(system.__file__).resolve())
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "broker",
    ["sqlite", "redis", *(pytest.param(name, marks=pytest.mark.slow) for name in ("postgres", "rabbitmq"))],
)
def test_a_worker_runs_limits_and_ends_its_slots(processes, request, redis_url, broker):
    url = (
        f"sqlite:///{processes.directory}/db"
        if broker == "sqlite"
        else request.getfixturevalue(f"{broker}_url")
    )
    processes.env["PYTHONPATH"] += f":{processes.write('system/sitecustomize.py', NOT_LINUX).parent}"
    with Cluster(processes, url, redis_url) as cluster:
        worker = cluster.worker("--max-memory-per-child", "90%")
        assert "This is not Linux." in worker.log
        assert cluster.send("act", "plain", "fine").get(60) == "fine"
        with pytest.raises(TimeLimitExceeded):
            cluster.send("gated", "endless", time_limit=0.3).get(60)
        assert cluster.client.control.inspect(["a@test"], timeout=60).stats()["a@test"]["rusage"]

        _, run = cluster.begin("gated", "orphan")
        slot = psutil.Process(run.pid)
        slot.parent().kill()
        until(lambda: not slot.is_running() or slot.status() == psutil.STATUS_ZOMBIE, 60)
