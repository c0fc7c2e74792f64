"""What one run of a task has, in a worker or in its caller: a request, limits and retries."""
