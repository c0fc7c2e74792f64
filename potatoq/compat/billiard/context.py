"""billiard's process class, where it defines it."""

from multiprocessing.context import ForkProcess as Process

__all__ = ["Process"]
