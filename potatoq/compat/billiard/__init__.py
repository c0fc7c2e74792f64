"""What `import billiard` gives under the alias."""

__version__ = "4.2.0"
VERSION = (4, 2, 0, "")
