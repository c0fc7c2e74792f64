"""The named queries in `queries/`, and the form in which text travels to and from them.

The files are written in what PostgreSQL and SQLite share, plus three forms that each dialect
rewrites: `:now`, the clock; `each(:list)`, a table with the column `value`; and `FOR UPDATE`.
"""

import re
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

Row = tuple[Any, ...]
Step = tuple[str, dict[str, Any]]  # a query's name and its parameters

PARAMETER = re.compile(r":(\w+)")
LIST_TABLE = re.compile(r"\beach\((:\w+)\)")
_DIALECTS = {"postgres", "sqlite"}
# PostgreSQL indexes up to 2,700 bytes, and an escaped character takes up to 10.
MAX_KEY_LENGTH = 255


def step(query: str, /, **parameters: Any) -> Step:
    return query, parameters


def notify(subject: str) -> Step:
    """Return the step that wakes whoever watches a subject, once its transaction commits."""
    return "notify", {"channel": channel(subject)}


def channel(subject: str) -> str:
    """Return a name that is safe in `LISTEN`, which takes no parameter and only 63 bytes."""
    return "potatoq_" + sha256(subject.encode(errors="surrogatepass")).hexdigest()[:32]


def index_key(text: str) -> str:
    """Return a stand-in for text that is only ever looked up, short enough for an index."""
    return text if len(text) <= MAX_KEY_LENGTH else text[:200] + channel(text)


def load_queries(dialect: str) -> dict[str, str]:
    queries = {}
    for path in Path(__file__).with_name("queries").glob("*.sql"):
        if path.stem == dialect or path.stem not in _DIALECTS:
            for section in path.read_text("utf-8").split("-- name: ")[1:]:
                name, _, text = section.partition("\n")
                queries[name] = re.sub(r"--.*", "", text).strip()
    return queries


def escape(value: Any) -> Any:
    """Make text ASCII, since no database stores a NUL or a lone surrogate as it is."""
    if isinstance(value, str):
        is_plain = value.isascii() and value.isprintable() and "\\" not in value
        return value if is_plain else value.encode("unicode_escape").decode()
    return [escape(item) for item in value] if isinstance(value, list) else value


def unescape_rows(rows: Sequence[Row]) -> list[Row]:
    return [
        tuple([v.encode().decode("unicode_escape") if type(v) is str and "\\" in v else v for v in row])
        for row in rows
    ]
