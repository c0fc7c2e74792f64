import re
import shlex
from pathlib import Path

import pytest
import yaml

from potatoq.cli.group import potatoq

DEPLOY = Path(__file__).parents[2] / "deploy"


def flags_of(argv):
    """Parse `potatoq -A proj COMMAND ...` as the command would."""
    name, *flags = argv[3:]
    return potatoq.commands[name].make_context(name, flags).params


@pytest.mark.parametrize("name", ["worker", "beat"])
def test_a_pod_is_probed_where_it_listens_and_has_time_to_drain(name):
    pod = yaml.safe_load((DEPLOY / f"kubernetes/{name}.yaml").read_text())["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    flags = flags_of(container["command"] + container["args"])
    assert flags["http_port"] == ("0.0.0.0", container["ports"][0]["containerPort"])
    assert pod["terminationGracePeriodSeconds"] > flags.get("shutdown_timeout", 0) + 5


@pytest.mark.parametrize("name", ["worker", "beat"])
def test_a_unit_writes_its_health_file_in_its_own_directory(name):
    unit = dict(re.findall(r"(?m)^(\w+)=(.*)", (DEPLOY / f"systemd/potatoq-{name}.service").read_text()))
    flags = flags_of(shlex.split(unit["ExecStart"]))
    assert flags["health_file"] == f"/run/{unit['RuntimeDirectory']}/health"
