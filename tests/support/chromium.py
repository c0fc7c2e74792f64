"""Finding the browser that the dashboard's tests drive."""

import os
import shutil
from pathlib import Path

from tests.support.servers import ServerError


class Chromium:
    package = "chromium"

    @classmethod
    def find(cls) -> Path:
        """Return the program that CHROMIUM names, or else Debian's."""
        if not (found := shutil.which(os.environ.get("CHROMIUM", "chromium"))):
            raise ServerError("chromium is not installed. Run: sudo apt-get install chromium")
        return Path(found)
