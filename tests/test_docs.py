"""The Python examples of README.md and docs/ run. docs/development.md gives the convention."""

import re
import shlex
import textwrap
from collections.abc import Iterator

import pytest

from tests.support.processes import REPOSITORY

STEP = re.compile(
    r"^[ ]*<!-- start: (?P<command>[^\n]+?) -->"
    r"|^(?:[ ]*<!-- (?:tested in (?P<test>\S+)|(?P<run>run)) -->\s*?\n)?"
    r"(?P<indent>[ ]*)(?P<fence>```+)(?P<language>\w*)[^\n]*\n(?P<code>.*?)^(?P=indent)(?P=fence)",
    re.MULTILINE | re.DOTALL,
)
FILE_NAME = re.compile(r"# ((?:\w+/)*\w+)\.py\n")
# What a page calls a server, and the fixture that takes its place.
ADDRESSES = {
    "redis_url": r"redis://localhost(:6379)?(/\d+)?",
    "rabbitmq_url": r"amqp://(guest(:guest)?@)?localhost(:5672)?/{0,2}",
    "postgres_url": r"postgresql://localhost(:5432)?/\w+",
}
PREAMBLE = """\
import doctest as _doctest, importlib as _importlib, pathlib as _pathlib, subprocess as _subprocess

def _save(stem, source):
    path = _pathlib.Path(stem + ".py")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    _importlib.invalidate_caches()
    module = _importlib.import_module(stem.replace("/", ".").removesuffix(".__init__"))
    globals().update({name: value for name, value in vars(module).items() if not name.startswith("_")})

def _session(text, where):
    test = _doctest.DocTestParser().get_doctest(text, globals(), where, where, 0)
    assert not _doctest.DocTestRunner(optionflags=_doctest.ELLIPSIS).run(test, clear_globs=False).failed
    globals().update(test.globs)

def _terminal(text):
    for exchange in ("\\n" + text).split("\\n$ ")[1:]:
        command, _, shown = exchange.partition("\\n")
        printed = _subprocess.check_output(command, shell=True, text=True)
        flags = _doctest.ELLIPSIS | _doctest.NORMALIZE_WHITESPACE
        assert _doctest.OutputChecker().check_output(shown, printed, flags), f"{command} printed {printed}"
"""


def statements(page: str) -> Iterator[str]:
    """Turn each step of a page into a line of Python."""
    for step in STEP.finditer(page):
        line = page.count("\n", 0, step.start()) + 1
        where, code = f"the example at line {line}", textwrap.dedent(step["code"] or "")
        if step["command"]:
            yield f"_subprocess.Popen({shlex.split(step['command'])!r})"
        elif step["test"]:
            yield f"assert _pathlib.Path({str(REPOSITORY / step['test'])!r}).is_file(), 'no such test'"
        elif step["run"]:
            yield f"_terminal({code!r})"
        elif step["language"] == "pycon":
            yield f"_session({code!r}, {where!r})"
        elif step["language"] in ("python", "py"):
            name = FILE_NAME.match(code)
            yield f"_save({name[1]!r}, {code!r})" if name else f"exec(compile({code!r}, {where!r}, 'exec'))"


@pytest.fixture
def run_page(processes, request):
    def run(page: str):
        for fixture, address in ADDRESSES.items():
            if re.search(address, "\n".join(statements(page))):
                page = re.sub(address, request.getfixturevalue(fixture), page)
        processes.write("_page.py", PREAMBLE + "\n".join(statements(page)))
        process = processes.start("python", "_page.py")
        process.wait(120)
        return process

    return run


PAGES = {
    str(path.relative_to(REPOSITORY)): path.read_text()
    for path in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
}


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if any(statements(page))])
def test_the_examples_of_a_page_run(name, run_page):
    process = run_page(PAGES[name])
    assert process.returncode == 0, process.log


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```python\nx = 0\n```\n\n- Then:\n\n  ```python\n  1 / x\n  ```\n", "ZeroDivisionError"),
        ("```python\n# a/b.py\nx = 2\n```\n```pycon\n>>> import a.b; a.b.x\n3\n```\n", "Got:\n    2"),
        ("<!-- tested in tests/absent.py -->\n```python\npass\n```\n", "no such test"),
        ("<!-- run -->\n```console\n$ echo a\na\n$ echo b\nc\n```\n", "echo b printed b"),
    ],
)
def test_a_wrong_example_is_caught(page, complaint, run_page):
    process = run_page(page)
    assert process.returncode == 1
    assert complaint in process.log
