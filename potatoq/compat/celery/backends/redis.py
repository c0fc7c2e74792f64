"""The Redis result backend, which apps subclass."""

from potatoq.backends.redis import RedisBackend

__all__ = ["RedisBackend"]
