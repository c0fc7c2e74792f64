"""Who may sign in, and the file that lists them."""

import json
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from argon2 import PasswordHasher, extract_parameters
from argon2.exceptions import InvalidHashError, VerificationError

from potatoq.exceptions import ImproperlyConfigured

Role = Literal["viewer", "operator"]

_FILE_VERSION = 1
_HOW_TO_ADD = "`potatoq dashboard user NAME` prints an entry."


@dataclass(frozen=True)
class User:
    name: str
    role: Role
    password_hash: str = field(repr=False)

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):
            raise ImproperlyConfigured(f'The role of {self.name!r} must be "viewer" or "operator".')
        try:
            extract_parameters(self.password_hash)
        except InvalidHashError:
            raise ImproperlyConfigured(
                f"The password_hash of {self.name!r} is not an Argon2 hash. {_HOW_TO_ADD}"
            ) from None

    def has_password(self, password: str) -> bool:
        try:
            return PasswordHasher().verify(self.password_hash, password)
        except VerificationError:
            return False

    def as_toml(self) -> str:
        name = json.dumps(self.name, ensure_ascii=False)
        return f'\n[users.{name}]\nrole = "{self.role}"\npassword_hash = "{self.password_hash}"'


def hash_password(password: str) -> str:
    return PasswordHasher().hash(password)


def read_users(path: str | Path) -> list[User]:
    try:
        raw = Path(path).read_bytes()
        # Windows PowerShell's `>>` writes UTF-16.
        document = tomllib.loads(raw.decode("utf-16" if raw.startswith(b"\xff\xfe") else "utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ImproperlyConfigured(f"Cannot read the users in {path}: {error}. {_HOW_TO_ADD}") from None
    if document.get("version", _FILE_VERSION) != _FILE_VERSION:
        raise ImproperlyConfigured(f"{path} has the format of another release. Upgrade Potatoq.")
    entries = document.get("users")
    if not (isinstance(entries, dict) and entries):
        raise ImproperlyConfigured(f"{path} lists no users. {_HOW_TO_ADD}")
    return [_user(name, entry) for name, entry in entries.items()]


def _user(name: str, entry: Any) -> User:
    if not isinstance(entry, dict) or entry.keys() != {"role", "password_hash"}:
        raise ImproperlyConfigured(f"{name!r} needs a role and a password_hash, and no more. {_HOW_TO_ADD}")
    return User(name, entry["role"], str(entry["password_hash"]))
