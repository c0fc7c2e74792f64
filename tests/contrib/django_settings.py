"""Settings for Django in a test's own directory."""

from urllib.parse import urlsplit

SQLITE = {
    "ENGINE": "django.db.backends.sqlite3",
    "NAME": "site.db",
    "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 30},
}


def postgres(url):
    parts = urlsplit(url)
    place = {"HOST": parts.hostname, "PORT": parts.port, "USER": parts.username, "NAME": parts.path[1:]}
    return {"ENGINE": "django.db.backends.postgresql", **place}


def write_settings(processes, database=SQLITE, apps=(), **more):
    settings = {
        "INSTALLED_APPS": ["django.contrib.contenttypes", "potatoq.contrib.django", *apps],
        "DATABASES": {"default": database, "other": SQLITE | {"NAME": "other.db"}},
        "TIME_ZONE": "UTC",
        **more,
    }
    processes.write("settings.py", "\n".join(f"{name} = {value!r}" for name, value in settings.items()))
    processes.env["DJANGO_SETTINGS_MODULE"] = "settings"


def run_cases(processes, path, **env):
    """Run a file of tests in a process of its own, since Django is set up only once in each."""
    flags = ["-q", "--noconftest", "-c", "/dev/null", "--rootdir=.", "--import-mode=importlib"]
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    processes.run("python", "-m", "pytest", *flags, str(path), env=env, timeout=170)
