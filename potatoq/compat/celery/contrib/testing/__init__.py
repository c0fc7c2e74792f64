"""Helpers for an app's own tests."""
