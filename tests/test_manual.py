"""The commands, flags and messages that the manual quotes are the product's."""

import ast
import re

import click
import pytest

from potatoq.cli.group import potatoq
from tests.support.processes import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
COMMAND = re.compile(r"(?:^\$? ?|`)potatoq ((?:-[Ab] \S+ )*[a-z][^`#>|\n]*)", re.MULTILINE)


def unknown_words(line):
    """Return the subcommands and flags of a command line that do not exist."""
    command, words = potatoq, re.sub(r"^(-[Ab] \S+ )*", "", line).partition(" -- ")[0].split()
    while isinstance(command, click.Group) and words and re.fullmatch("[a-z]+", words[0]):
        name = words.pop(0)
        # Not `get_command`, which installs the import alias in this process for a library's command.
        if not (command := command.commands.get(name)):
            return [name]
    if command.context_settings.get("ignore_unknown_options") and command.name != "worker":
        return []
    flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    return [word for word in words if re.fullmatch(r"--?\w[\w-]*", word) and word not in flags]


def test_a_wrong_command_or_flag_is_caught():
    assert unknown_words("-A proj failed replay") == ["replay"]
    assert unknown_words("failed retry --all --quietly") == ["--quietly"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_on_a_page_exists(page):
    lines = COMMAND.findall(page.read_text())
    # Flower adds its own subcommand.
    assert {line: words for line in lines if (words := unknown_words(line)) and words != ["flower"]} == {}


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_text()) for path in REPOSITORY.glob("potatoq/**/*.py"))
    texts = "\n".join(
        str(node.value) for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant
    )
    quotes = re.findall(r"\*([^*\n]+)\*", (REPOSITORY / "docs/troubleshooting.md").read_text())
    assert quotes
    assert [part for quote in quotes for part in quote.split("…") if part.strip() not in texts] == []
