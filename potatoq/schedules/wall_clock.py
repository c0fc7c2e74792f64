"""Between instants, which are in UTC, and naive readings of a clock that sometimes jumps.

Only the conversion from UTC is asked of a zone. It is the one on which zoneinfo, dateutil and pytz agree.
"""

from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

MINUTE, HOUR, DAY = timedelta(minutes=1), timedelta(hours=1), timedelta(days=1)


def find_zone(zone: str | tzinfo) -> tzinfo:
    if isinstance(zone, tzinfo):
        return zone
    try:
        return ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise ValueError(f"{zone!r} is not a time zone. Use an IANA name, such as 'Europe/Paris'.") from None


def in_utc(moment: datetime) -> datetime:
    """A naive time is taken to be in UTC already, as Celery takes it."""
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def reading(instant: datetime, zone: tzinfo) -> datetime:
    return instant.astimezone(zone).replace(tzinfo=None, fold=0)


def offset(instant: datetime, zone: tzinfo) -> timedelta:
    return instant.astimezone(zone).replace(tzinfo=UTC) - instant


def instants(wall: datetime, zone: tzinfo) -> list[datetime]:
    """Return when the clock reads `wall`: once, twice in order if it is set back, or never."""
    as_utc = wall.replace(tzinfo=UTC)
    before, after = offset(as_utc - DAY, zone), offset(as_utc + DAY, zone)
    if before == after:
        return [as_utc - before]
    return [as_utc - shift for shift in (before, after) if offset(as_utc - shift, zone) == shift]


def instants_or_jump(wall: datetime, zone: tzinfo) -> list[datetime]:
    """As `instants`, but a reading that is skipped stands for the moment at which the clock jumps."""
    while not (found := instants(wall, zone)):
        wall += MINUTE
    return found
