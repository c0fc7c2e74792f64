"""billiard's description of an exception."""

from potatoq.protocol.failures import ExceptionInfo, ExceptionWithTraceback, RemoteTraceback, rebuild_exc

__all__ = ["ExceptionInfo", "ExceptionWithTraceback", "RemoteTraceback", "rebuild_exc"]
