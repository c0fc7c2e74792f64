"""An app written for Celery, its workers and clients, and the journal in which they leave notes."""

import json
import textwrap

from tests.support.wait import until

JOURNAL = """
import json, os, sys, time

def note(kind, detail=None):
    with open("journal", "a") as journal:
        journal.write(json.dumps([kind, detail], default=str) + "\\n")

def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.02)

def first_time(name):
    is_first = not os.path.exists(name)
    open(name, "w").close()
    return is_first

def watch_for_real_celery(event, arguments):
    if event == "exec" and any(part in getattr(arguments[0], "co_filename", "") for part in REAL):
        note("celery's code", arguments[0].co_filename)

REAL = ("site-packages/celery/", "site-packages/billiard/")
if "POTATOQ_EXPECTS_CELERY" not in os.environ:
    sys.addaudithook(watch_for_real_celery)
    for module in list(sys.modules.values()):
        if any(part in (vars(module).get("__file__") or "") for part in REAL):
            note("celery's code", module.__file__)
"""
APP = """
import os
from journal import *
from celery import Celery

app = Celery("proj", broker=os.environ["BROKER"], backend=os.environ["BACKEND"])
"""
DJANGO_SETTINGS = """
SECRET_KEY = "test"
INSTALLED_APPS = [{app!r}]
MIGRATION_MODULES = {{{app!r}: None}}  # the same tables, far sooner
DATABASES = {{"default": {database!r}}}
"""


class Project:
    def __init__(self, processes, redis_url):
        self.processes, self.directory = processes, processes.directory
        processes.env |= {"BROKER": redis_url, "BACKEND": redis_url}
        processes.write("journal.py", JOURNAL)
        processes.write("journal", "")

    def define(self, source):
        self.processes.write("proj.py", APP + textwrap.dedent(source))

    def use_django(self, app, database, more=""):
        self.processes.env["DJANGO_SETTINGS_MODULE"] = "settings"
        self.processes.write("settings.py", DJANGO_SETTINGS.format(app=app, database=database) + more)

    def worker(self, *flags, slots=1):
        worker = self.processes.potatoq("-A", "proj", "worker", "-l", "INFO", "-c", str(slots), *flags)
        worker.wait_for_log(r"celery@\S+ ready")
        return worker

    def client(self, source):
        """Run code with the app's names at hand, and return what it prints."""
        source = "from proj import *\n" + textwrap.dedent(source)
        return self.processes.run("potatoq", "run", "--", "python", "-c", source).stdout.strip()

    def command(self, *words):
        return self.processes.run("potatoq", "-A", "proj", *words, check=False)

    def open(self, name):
        (self.directory / name).touch()

    def story(self):
        return [json.loads(line) for line in (self.directory / "journal").read_text().split("\n")[:-1]]

    def notes(self, kind):
        return [detail for found, detail in self.story() if found == kind]

    def wait(self, kind, count=1):
        until(lambda: len(self.notes(kind)) >= count, 60, f"{count} of {kind}")
        return self.notes(kind)
