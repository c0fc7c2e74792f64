"""Finding the files that matter, and parsing each of them once."""

from __future__ import annotations

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from potatoq.doctor.values import Place

MAX_BYTES = 2 * 2**20

# Parsing is what takes the time, so a file with none of these words is parsed only if another needs it.
_SIGNS = (
    *(b"celery", b"billiard", b"potatoq", b"broker_url", b"acks_late", b"consumer_timeout"),
    *(b"django_settings_module", b"atomic_requests", b"installed_apps"),
    *(b".delay(", b"apply_async", b"send_task", b".task(", b".task\n", b".task\r", b"shared_task"),
)
_SKIPPED_DIRECTORY = re.compile(r"\..*|node_modules|site-packages|__pycache__|docs?|build|dist|static|locale")
_TEST = re.compile(r"tests?|testing|testutils|conftest|tests?_.*|.*_tests?|.*\.test")
_DEPLOYMENT = re.compile(
    r"(Procfile|Dockerfile|Containerfile).*|.*\.(ya?ml|service|sh|bash|conf|ini|dockerfile)|(start|run|entrypoint)[\w-]*"
)


class Files:
    def __init__(self, paths: Sequence[Path], exclude: Sequence[str] = ()) -> None:
        paths = [Path(os.path.abspath(path)) for path in paths]
        self.named = [path for path in paths if not path.is_dir()]
        self.directories = [path for path in paths if path.is_dir()]
        self.unreadable: dict[Place, str] = {}
        self._exclude = exclude
        self._bytes: dict[Path, bytes] = {}
        self._trees: dict[Path, ast.Module | None] = {}
        seen = dict.fromkeys([*self.named, *(path for top in self.directories for path in self._walk(top))])
        self.relevant = [path for path in seen if path in self.named or self.has_signs(path)]

    def _walk(self, top: Path) -> Iterator[Path]:
        for directory, inner, names in os.walk(top, onerror=self._cannot_open):
            if "pyvenv.cfg" in names:
                inner.clear()
                continue
            inner[:] = sorted(
                name for name in inner if not (_SKIPPED_DIRECTORY.fullmatch(name) or _TEST.fullmatch(name))
            )
            for name in sorted(names):
                if name.endswith(".py") or _DEPLOYMENT.fullmatch(name):
                    path = Path(directory, name)
                    if not (_TEST.fullmatch(path.stem) or self._is_excluded(path)) and path.is_file():
                        yield path

    def _is_excluded(self, path: Path) -> bool:
        return any(fnmatch(str(path), glob) or fnmatch(str(path), f"{glob}/*") for glob in self._exclude)

    def _cannot_open(self, error: OSError) -> None:
        self.unreadable[Place(Path(error.filename))] = f"{error.strerror}."

    def read(self, path: Path) -> bytes:
        if path not in self._bytes:
            self._bytes[path] = b""
            try:
                with path.open("rb") as file:
                    self._bytes[path] = file.read(MAX_BYTES + 1)
            except OSError as error:
                self._cannot_open(error)
        return self._bytes[path]

    def has_signs(self, path: Path) -> bool:
        text = self.read(path).lower()
        return "celery" in path.name or any(sign in text for sign in _SIGNS)

    def whole(self, path: Path) -> bytes | None:
        if len(self.read(path)) <= MAX_BYTES:
            return self.read(path)
        self.unreadable[Place(path)] = f"It is larger than {MAX_BYTES // 2**20} MiB."
        return None

    def tree(self, path: Path) -> ast.Module | None:
        if path not in self._trees:
            self._trees[path] = self._parse(path)
        return self._trees[path]

    def _parse(self, path: Path) -> ast.Module | None:
        if (source := self.whole(path)) is None:
            return None
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(source)
        except SyntaxError as error:
            version = "{}.{}".format(*sys.version_info)
            self.unreadable[Place(path, error.lineno or 1)] = (
                f"Syntax error for Python {version}: {error.msg}."
            )
        except (ValueError, RecursionError, MemoryError) as error:
            self.unreadable[Place(path, 1)] = f"Python cannot parse it: {error or 'it is nested too deeply'}."
        return None


def module_name(path: Path) -> str:
    parts = [] if path.stem == "__init__" else [path.stem]
    while (path := path.parent) != path.parent and (path / "__init__.py").is_file():
        parts.insert(0, path.name)
    return ".".join(parts)
