"""Small helpers that know nothing of apps or brokers."""
