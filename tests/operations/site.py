import json
import shutil
from http.client import HTTPConnection
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.apps import CeleryDefaults
from tests.support.wait import until

HOSTILE = 'a"\\\n\x1b[2J<b>\u202e'
SPELT_OUT = r'a"\\n\x1b[2J<b>\u202e'
HOUR = 3600


class Site:
    """Processes on `watched.py`, and a client of ours."""

    def __init__(self, processes, url):
        self.processes, self.url = processes, url
        shutil.copy(Path(__file__).with_name("watched.py"), processes.directory)
        self.app = CeleryDefaults("watched", set_as_current=False, broker_url=url, result_backend=url)

    def start(self, program, *arguments, **settings):
        settings = {"broker_url": self.url, "result_backend": self.url, **settings}
        env = {"SETTINGS": json.dumps(settings)}
        return self.processes.start(program, "-A", "watched", *arguments, "-l", "INFO", env=env)

    def serve(self, *arguments, **settings):
        return Served(self.start("potatoq", *arguments, "--http-port", "0", **settings))

    def send(self, task, *args, **options):
        return self.app.send_task(task if task == HOSTILE else f"watched.{task}", args, **options)

    def hold(self, name, **options):
        """Start a task that ends when the file `name` exists."""
        result = self.send("hold", name, **options)
        until(self.file(f"{name}.waiting").exists)
        return result

    def file(self, name):
        return self.processes.directory / name


class Served:
    def __init__(self, process):
        self.process = process
        self.port = int(process.wait_for_log(r"/metrics on port (\d+)")[1])

    def get(self, path):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def becomes(self, word):
        until(lambda: self.get("/readyz") == (200 if word == "ready" else 503, f"{word}\n"), 60, word)

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def total(self, name, **labels):
        """Return the sum of the matching samples, or None if there is none."""
        found = [
            one.value for one in self.samples() if one.name == name and labels.items() <= one.labels.items()
        ]
        return sum(found) if found else None
