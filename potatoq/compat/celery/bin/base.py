"""The Click classes from which libraries build their commands and apps their flags."""

from typing import Any

import click

CeleryCommand = click.Command


class CeleryOption(click.Option):
    def __init__(self, *args: Any, help_group: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.help_group = help_group
