"""The broker on SQL: PostgreSQL, a SQLite file, and SQLite in memory."""
