"""The backend of an app that has none: writes are dropped, and reads say what to set."""

from typing import Any, NoReturn

from potatoq.backends.base import Backend
from potatoq.exceptions import ResultsDisabled

_FIX = "Set result_backend, for instance to a redis:// URL."


class DisabledBackend(Backend):
    enabled = False

    def store_result(self, *args: Any, **options: Any) -> None:
        return None

    def as_uri(self, include_password: bool = False) -> str:
        return "disabled://"

    def _refuse(self, *args: Any, **options: Any) -> NoReturn:
        error = NotImplementedError if self.app.defaults.like_celery else ResultsDisabled
        raise error(f"No result backend is configured. {_FIX}")

    _get_task_meta_for = _forget = _save_group = _restore_group = _delete_group = _refuse
