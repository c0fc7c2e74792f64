import sys

import pytest

from potatoq import current
from potatoq.cli.find_app import AppNotLoaded, find_app

APP = "from potatoq import Potatoq\n{} = Potatoq('found', set_as_current=False)\n"


@pytest.fixture
def write(processes, monkeypatch):
    monkeypatch.chdir(processes.directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(current, "latest_app", current.latest_app)
    yield processes.write
    for name in [name for name in sys.modules if name.partition(".")[0] == "proj"]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("proj", {"proj.py": APP.format("app")}),
        ("proj", {"proj.py": APP.format("celery")}),
        ("proj", {"proj.py": APP.format("anything")}),
        ("proj", {"proj.py": "app = 'a web application'\n" + APP.format("celery")}),
        ("proj", {"proj/__init__.py": "", "proj/celery.py": APP.format("anything")}),
        (
            "proj",
            {"proj/__init__.py": "from . import app", "proj/app.py": "", "proj/celery.py": APP.format("app")},
        ),
        ("proj", {"proj/__init__.py": APP.format("mine"), "proj/celery.py": ""}),
        ("proj.jobs", {"proj/__init__.py": "", "proj/jobs.py": APP.format("app")}),
        ("proj.jobs.mine", {"proj/jobs.py": APP.format("mine")}),
        ("proj:mine", {"proj.py": APP.format("mine") + "app = Potatoq('other', set_as_current=False)"}),
        ("proj:Holder.app", {"proj.py": APP.format("mine") + "class Holder: app = mine"}),
    ],
)
def test_the_app_is_found(write, name, files):
    for path, source in files.items():
        write(path, source)
    assert find_app(name).main == "found"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("porj", "Check the spelling of -A"),
        ("porj.celery:app", "--workdir"),
        ("proj.nothing", "Cannot find 'proj.nothing'"),
        ("proj:nothing", "has no attribute 'nothing'"),
        ("proj:text", "is a str, not an app"),
        ("proj", "has no app in it"),
        ("proj.py", "Try -A proj."),
        ("./proj/celery.py", "Try -A proj.celery."),
        ("", "Cannot find ''"),
    ],
)
def test_a_wrong_name_gets_advice_and_no_traceback(write, name, advice):
    write("proj.py", "text = ''")
    with pytest.raises(AppNotLoaded) as caught:
        find_app(name)
    assert advice in caught.value.message
    assert "Traceback" not in caught.value.message


def test_a_failed_import_shows_only_the_users_frames(write):
    write("proj/__init__.py", "")
    write("proj/celery.py", "\nimport uninstalled_library")
    with pytest.raises(AppNotLoaded) as caught:
        find_app("proj")
    files = [line.split('"')[1] for line in caught.value.message.splitlines() if line.startswith("  File")]
    assert [file.rpartition("/proj/")[2] for file in files] == ["celery.py"]
    assert "No module named 'uninstalled_library'" in caught.value.message


@pytest.mark.parametrize("module", ["proj.setings", "porj.settings"])
def test_a_wrong_django_settings_module_is_named(write, monkeypatch, module):
    write("proj/__init__.py", "from potatoq import Potatoq\napp = Potatoq(fixups=(), set_as_current=False)")
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", module)
    with pytest.raises(AppNotLoaded, match=f"DJANGO_SETTINGS_MODULE is '{module}'"):
        find_app("proj")
