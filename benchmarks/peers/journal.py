"""What every peer's app shares: its settings, and the whole body of its task."""

import os
from functools import partial

URL = os.environ["BENCH_URL"]
RESULTS = bool(os.environ["BENCH_RESULTS"])

# One byte per task, so the benchmark counts by the file's size and trusts no worker's word.
record = partial(os.write, os.open(os.environ["BENCH_JOURNAL"], os.O_WRONLY | os.O_APPEND), b".")
