"""Where Celery's versions differ, an app that is switched must go on as its own version did."""


def celery_is_before(major: int, minor: int) -> bool:
    """Return whether Celery is installed, and older than this."""
    from importlib.metadata import PackageNotFoundError, version

    try:
        installed = version("celery").split(".")[:2]
    except PackageNotFoundError:
        return False
    return tuple(map(int, installed)) < (major, minor)
