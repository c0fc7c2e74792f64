"""The table of result backends, to which apps add their own."""

from potatoq.backends import BACKEND_ALIASES

__all__ = ["BACKEND_ALIASES"]
