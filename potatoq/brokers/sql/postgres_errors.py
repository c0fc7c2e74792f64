"""From PostgreSQL's errors to ours: whether trying again can help, and what else would."""

import psycopg

from potatoq.exceptions import BrokerUnavailable, ImproperlyConfigured

# By SQLSTATE, or by its first two characters, which are its class.
_PASSING = {
    "53100": "Free some disk space. What it has accepted is safe.",
    "55P03": "Look for a long transaction, or maintenance, that holds a lock on the potatoq_ tables.",
    "25006": "Use the primary server, or wait for the failover to end.",
    "54000": "",  # a full queue of notifications, or a stop before transaction ids wrap around
    "23505": "",  # a claim met its own earlier attempt, which had timed out
    **dict.fromkeys(("08", "25", "40", "53", "55", "57", "58"), ""),
}
_LASTING = {
    "42501": "Grant this role SELECT, INSERT, UPDATE and DELETE on the potatoq_ tables. If they are missing "
    "or old, run `potatoq db upgrade` as a role that may create tables, or apply what `potatoq db schema` "
    "prints.",
    "3F000": "Create the schema that search_path names, and grant this role USAGE on it.",
    "XX": "The database may be corrupt: see the server's log.",
}
# A refused connection has no SQLSTATE, so only its text tells that a retry is pointless.
_REFUSALS = (
    "authentication failed",
    "no password",
    "does not exist",
    "pg_hba.conf",
    "permission denied",
    "invalid",
    "no such database",  # this and the next are PgBouncer's
    "unsupported startup parameter",
)


def explain(error: psycopg.Error, server: str) -> Exception:
    code = error.sqlstate or ""
    # The primary message leaves out the detail, which can quote a row.
    cause = error.diag.message_primary or str(error).partition("\n")[0]
    problem = f"Cannot use {server}: {cause}."
    if not code and any(words in cause for words in _REFUSALS):
        return ImproperlyConfigured(f"{problem} Check the URL's user, password, database and options.")
    if code == "54000" and "index row" in cause:
        return ImproperlyConfigured(f"{problem} Use a shorter name.")
    if not code or code in _PASSING or code[:2] in _PASSING:
        return BrokerUnavailable(f"{problem} {_PASSING.get(code, '')}".strip())
    return ImproperlyConfigured(f"{problem} {_LASTING.get(code) or _LASTING.get(code[:2], '')}".strip())
