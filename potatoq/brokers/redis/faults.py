"""Sorting what goes wrong into faults that pass and faults that need a person."""

import re
import ssl

import hiredis
from redis import exceptions

from potatoq.brokers.redis.address import Address
from potatoq.exceptions import BrokerUnavailable, ImproperlyConfigured

FAULTS = (exceptions.RedisError, hiredis.HiredisError, OSError)

# Redis 6.2 wraps a script's error in other text, so a code is looked for anywhere.
_PASSING_CODES = re.compile(
    r"\b(ASK|BUSY|CLUSTERDOWN|LOADING|MASTERDOWN|MISCONF|MOVED|NOREPLICAS|NOSCRIPT|READONLY|TRYAGAIN|UNBLOCKED)\b"
    r"|max number of clients"
)
# redis-py strips the code from the text of these.
_PASSING_TYPES = (
    OSError,
    exceptions.AskError,
    exceptions.ClusterDownError,
    exceptions.ConnectionError,
    exceptions.ReadOnlyError,
    exceptions.TimeoutError,
    exceptions.TryAgainError,
)


class RedisFull(BrokerUnavailable):
    """Redis is at `maxmemory`. It refuses new data, and still lets workers drain it."""


class WrongType(ImproperlyConfigured):
    """A key holds something else than the command works on."""


def translate(error: BaseException, address: Address) -> Exception:
    """Return the error to raise in place of one of `FAULTS`."""
    text = _without_secrets(str(error) or type(error).__name__, address)
    if isinstance(error, exceptions.OutOfMemoryError) or re.search(r"\bOOM command", text):
        return RedisFull(f"Redis at {address} is full. Let the workers drain it, or raise its maxmemory.")
    if fix := _fix_for(error, text, address):
        kind = WrongType if "WRONGTYPE" in text else ImproperlyConfigured
        return kind(f"Redis at {address} refused: {text}. {fix}")
    if isinstance(error, _PASSING_TYPES) or _PASSING_CODES.search(text):
        return BrokerUnavailable(f"Redis at {address} is unavailable: {text}.")
    return ImproperlyConfigured(f"Redis at {address} refused: {text}. Check the URL and the server's setup.")


def _fix_for(error: BaseException, text: str, address: Address) -> str | None:
    # Before a login, Redis answers a long command with a protocol error that says "unauthenticated".
    if isinstance(error, exceptions.AuthenticationError) or re.search(
        r"\b(NOAUTH|WRONGPASS|unauthenticated)\b", text
    ):
        return "Check the user and password in the URL."
    if isinstance(error, exceptions.NoPermissionError) or re.search(r"\bNOPERM\b|user executing", text):
        return "Give this ACL user the rights that docs/redis.md lists."
    if isinstance(error.__context__, ssl.SSLCertVerificationError):
        return "Point ssl_ca_certs at the authority that signed its certificate, and use the name on it."
    if "WRONGTYPE" in text:
        return "Another program uses a key with the name of a queue. Rename one, or set global_keyprefix."
    clustered = isinstance(error, exceptions.MovedError) or re.search(r"\b(MOVED|CROSSSLOT)\b", text)
    if clustered and address.topology != "cluster":
        return "It is a Cluster node: use a redis+cluster:// URL."
    return None


def _without_secrets(text: str, address: Address) -> str:
    # The error for an unknown command goes on to quote its arguments.
    text = text.partition(", with args beginning with")[0].rstrip(". ")
    password = address.arguments.get("password")
    return text.replace(password, "***") if password else text
