"""The web dashboard. It needs the `dashboard` extra."""

from potatoq.dashboard.server import create_dashboard
from potatoq.dashboard.users import User, hash_password, read_users

__all__ = ["User", "create_dashboard", "hash_password", "read_users"]
