"""The shop on one broker, driven only as a user would drive it."""

import json
import shutil
import textwrap
from pathlib import Path

from tests.support.wait import until

SAMPLES = Path(__file__).with_name("samples")


class Site:
    def __init__(self, processes, url):
        self.processes = processes
        processes.env["BROKER"] = url
        shutil.copy(Path(__file__).with_name("shop.py"), processes.directory)
        self._journal = processes.write("journal", "")

    def start(self, *arguments):
        return self.processes.potatoq("-A", "shop", *arguments)

    def client(self, source):
        """Run code beside the app, and return what it leaves in `answer`."""
        head = "import json\nfrom shop import *\nfrom tests.support.commands import invoke\nanswer = None\n"
        return json.loads(
            self.processes.python(f"{head}{textwrap.dedent(source)}\nprint(json.dumps(answer))")
        )

    def journal(self):
        return self._journal.read_text().splitlines()

    def wait_for(self, *lines):
        try:
            until(lambda: set(lines) <= set(self.journal()), 60, f"{lines} in the journal")
        except TimeoutError as error:
            error.add_note(f"It has {self.journal()}.\n{self.processes.logs()}")
            raise
