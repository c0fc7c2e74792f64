"""Signatures and the workflows that are built from them."""
