"""The table of settings, and how an app reads its values."""
