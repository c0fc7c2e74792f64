"""`potatoq shell`."""

import code
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import click

import potatoq
from potatoq.cli.invocation import Invocation

_TOOLS = ("Task", "chain", "chord", "chunks", "group", "signature", "subtask", "xmap", "xstarmap")


@click.command()
@click.option(
    "-I", "--ipython", "flavour", flag_value="IPython", help="Use IPython, the default if installed."
)
@click.option("-B", "--bpython", "flavour", flag_value="bpython", help="Use bpython.")
@click.option("--python", "flavour", flag_value="python", help="Use the plain interpreter.")
@click.option("-T", "--without-tasks", is_flag=True, help="Do not define the tasks' names.")
@click.pass_obj
def shell(cli: Invocation, flavour: str | None, without_tasks: bool) -> None:
    """Start Python with `app`, its tasks and the canvas functions defined."""
    app = cli.app_with_tasks
    tasks = {} if without_tasks else app.tasks
    names: dict[str, Any] = {
        type(task).__name__: task for name, task in tasks.items() if not name.startswith("celery.")
    }
    names.update({name: getattr(potatoq, name) for name in _TOOLS}, app=app, celery=app)
    flavour = flavour or next(filter(find_spec, ["IPython", "bpython"]), "python")
    if flavour == "python":
        _plain_shell(names)
    elif not find_spec(flavour):
        raise click.UsageError(f"{flavour} is not installed. Install it, or use --python.")
    elif flavour == "IPython":
        import_module(flavour).start_ipython(argv=[], user_ns=names)
    else:
        import_module(flavour).embed(names)


def _plain_shell(names: dict[str, Any]) -> None:
    with suppress(ImportError):  # some builds of Python have no readline
        import readline
        import rlcompleter

        readline.set_completer(rlcompleter.Completer(names).complete)
        readline.parse_and_bind("tab: complete")
    code.interact(banner="", local=names, exitmsg="")
