"""The potatoq command."""
