"""Time zones by name."""

import os
from datetime import UTC, tzinfo
from zoneinfo import ZoneInfo


def zone_named(name: str | tzinfo | None) -> tzinfo:
    """Return a zone. None is the host's, with its changes of clock and not only today's offset."""
    if name is None:
        name = os.environ.get("TZ", "").removeprefix(":") or "/etc/localtime"
    if not isinstance(name, str):
        return name
    if not os.path.isabs(name):
        return UTC if name == "UTC" else ZoneInfo(name)
    if not os.path.exists(name):
        return UTC  # as the C library reads a host that has no zone file
    with open(name, "rb") as file:
        return ZoneInfo.from_file(file, key=os.path.realpath(name).rpartition("zoneinfo/")[2])
