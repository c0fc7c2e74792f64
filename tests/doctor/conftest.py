import json
from textwrap import dedent

import pytest

from potatoq import current
from tests.support import commands


class Doctor:
    """Writes a project into the working directory, and audits it."""

    def __init__(self, directory):
        self.directory = directory

    def write(self, files):
        for name, content in files.items():
            path = self.directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else dedent(content).lstrip("\n").encode())
        return self

    def run(self, *arguments):
        return commands.run("doctor", *arguments)

    def report(self, *arguments):
        return json.loads(self.run("--format", "json", *arguments).stdout)

    def findings(self, rule, *arguments):
        return [finding for finding in self.report(*arguments)["findings"] if finding["rule"] == rule]

    def places(self, rule, *arguments):
        return [f"{finding['file']}:{finding['line']}" for finding in self.findings(rule, *arguments)]

    def unresolved(self, *arguments):
        return " ".join(one["message"] for one in self.report(*arguments)["unresolved"])


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Asking what `celery` exports loads its stand-in, which chooses the default app's class.
    monkeypatch.setattr(current, "fallback_class", current.fallback_class)
    return Doctor(tmp_path)
