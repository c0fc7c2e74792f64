"""The flags that an app adds to commands through `app.user_options`."""

from __future__ import annotations

from contextlib import suppress
from copy import copy
from typing import Any

import click


class WithAppFlags(click.Command):
    """Parses a command. The app is imported for that only if a flag is not one of the command's own."""

    def __init__(self, command: click.Command) -> None:
        super().__init__(command.name)
        self._command = command

    def make_context(
        self, info_name: str | None, args: list[str], parent: click.Context | None = None, **extra: Any
    ) -> click.Context:
        assert parent is not None
        command = self._command
        # One that takes any flag, as Flower does, would swallow the app's. `multi` passes them on.
        if command.name == "multi" or not command.context_settings.get("ignore_unknown_options"):
            with suppress(click.NoSuchOption):
                return command.make_context(info_name, list(args), parent, **extra)
        options = options_of(parent.obj.imported_app, info_name)
        extended = copy(command)
        extended.params = [*command.params, *options]
        ctx = extended.make_context(info_name, args, parent, **extra)
        parent.obj.app_flags = {option.name: ctx.params.pop(option.name, None) for option in options}
        return ctx


def options_of(app: Any, command: str | None) -> list[click.Parameter]:
    options = [*app.user_options["preload"], *app.user_options.get(command, ())]
    for option in options:
        if not isinstance(option, click.Parameter):
            raise click.UsageError(f"app.user_options holds {option!r}. Make it a click.Option.")
    return options


def defaults_of(app: Any, command: str | None) -> dict[str, Any]:
    """Return the values of the app's flags when none of them is given."""
    flags = click.Command(command, params=options_of(app, command))
    return flags.make_context(command, [], auto_envvar_prefix=f"CELERY_{command}").params
