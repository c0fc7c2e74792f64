"""Pools whose slots share one process: threads, gevent and asyncio."""
