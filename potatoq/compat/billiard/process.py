"""billiard's view of this process. In a slot, `current_process().index` is the slot's place."""

from multiprocessing.process import BaseProcess, active_children, current_process

from potatoq.compat.billiard.context import Process

__all__ = ["BaseProcess", "Process", "active_children", "current_process"]
