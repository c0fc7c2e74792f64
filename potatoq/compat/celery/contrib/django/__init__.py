"""Only the task class. The Django app is `potatoq.contrib.django`."""
