"""Optional libraries are installed here, and still load only when they are used."""

import sys
from importlib.util import find_spec

# Kombu's JSON imports one small module of Django's, if that is installed, and none of the framework.
OPTIONAL = ["celery", "django.conf", "ephem", "fastapi", "gevent", "psycopg", "pytest", "sqlalchemy"]
ON_DEMAND = ["asyncio", "prometheus_client", "pydantic"]


def test_importing_and_publishing_load_no_optional_library(processes):
    source = """
        import sys

        def show():
            print(*set(sys.modules) - at_start)

        at_start = set(sys.modules)
        import potatoq
        show()
        app = potatoq.Potatoq(broker="memory://")
        task = app.task(name="noop")(lambda: None)
        (task.s() | task.si()).delay()
        show()
    """
    assert [name for name in OPTIONAL + ON_DEMAND if not find_spec(name)] == []
    imported, published = (set(line.split()) for line in processes.python(source).splitlines())
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"potatoq"}
    assert published.intersection(OPTIONAL + ON_DEMAND) == set()
