"""The several ways in which one setting can be spelt."""

from functools import cache, lru_cache

from potatoq.app.settings.table import OLD_NAMES, SETTINGS
from potatoq.utils.installed import celery_is_before


def prefix_of(namespace: str | None) -> str:
    return namespace.rstrip("_") + "_" if namespace else ""


def canonical(key: str, namespace: str | None) -> str:
    """Return the current name of the setting that a key stands for, or else the key."""
    prefix = prefix_of(namespace)
    if not isinstance(key, str):
        return key
    if prefix and key.startswith(prefix) and key[len(prefix) :].lower() in SETTINGS:
        return key[len(prefix) :].lower()
    return OLD_NAMES.get(key, key)


@lru_cache(maxsize=2048)
def spellings(name: str, namespace: str | None) -> tuple[str, ...]:
    """Return the keys under which a source may hold a setting, the strongest first."""
    prefix = prefix_of(namespace)
    keys = [name]
    if prefix and isinstance(name, str) and not name.startswith(prefix):
        keys.insert(0, (prefix + name).upper() if prefix.isupper() else (prefix + name).lower())
    old = SETTINGS[name].old if name in SETTINGS else None
    if old and old not in keys and (not prefix or reads_old_names_under_a_namespace()):
        keys.append(old)
    return tuple(keys)


@cache
def reads_old_names_under_a_namespace() -> bool:
    """Follow the installed Celery, so that a switch changes nothing: before 5.7 it ignores such names."""
    return not celery_is_before(5, 7)
