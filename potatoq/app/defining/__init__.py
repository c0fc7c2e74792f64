"""How a function or a class becomes a task of an app."""
