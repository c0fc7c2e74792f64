"""interface.txt is what programs may rely on. Once it is released, a line may widen but never go."""

import re

from potatoq.compat.alias import SAME_MODULE
from tests.public.describe import LIST, all_but_python_names
from tests.support.processes import REPOSITORY

ADVICE = "If that is meant, run `python -m tests.public.describe` and review the difference."
LINES = LIST.read_text().splitlines()
NAMES = {found[0]: line for line in LINES if (found := re.match(r"[\w.]+:[\w.]+", line))}


def test_every_public_name_is_there_and_takes_the_same_arguments(processes):
    assert len(NAMES) > 500
    processes.write("names", "\n".join(NAMES))
    now = processes.python("""
        from tests.public.describe import line_for
        print(*map(line_for, open("names").read().split()), sep="\\n")
    """)
    assert now.splitlines() == list(NAMES.values()), ADVICE


def test_the_settings_flags_routes_and_metrics_are_those_listed():
    assert list(all_but_python_names()) == LINES[len(NAMES) :], ADVICE


def test_the_manual_imports_only_public_names():
    celerys_path = {ours: theirs for theirs, ours in SAME_MODULE.items()}
    pages = "".join(path.read_text() for path in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md")])
    imports = re.findall(r"from (potatoq[\w.]*) import ([\w, ]+)", pages)
    assert len(imports) > 20
    private = [
        (module, name)
        for module, names in imports
        for name in names.replace(",", " ").split()
        if not (
            {f"{module}:{name}", f"{celerys_path.get(module)}:{name}"} & NAMES.keys()
            or f"{module}.{name}" in celerys_path
        )
    ]
    assert private == []
