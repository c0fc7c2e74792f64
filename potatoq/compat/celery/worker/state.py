"""Importable, and empty: a worker's state is in the broker here, and `app.control.inspect()` reads it."""
