"""Running a `potatoq` command in this process, which is far quicker than starting one."""

from importlib.metadata import version
from typing import Any

from click.testing import CliRunner, Result

from potatoq import Potatoq
from potatoq.cli.group import potatoq
from potatoq.cli.invocation import Invocation

# Before 8.2, Click's runner either mixes the two streams or keeps them apart, and tests read them both ways.
IS_OLD_CLICK = version("click").startswith("8.1.")


class _BothStreams(Result):
    @property
    def output(self) -> str:
        return self.stdout + self.stderr


def run(*arguments: str, **options: Any) -> Result:
    """An exception that the command does not explain reaches the test."""
    runner = CliRunner(mix_stderr=False) if IS_OLD_CLICK else CliRunner()  # type: ignore[call-arg]
    result = runner.invoke(potatoq, arguments, catch_exceptions=False, **options)
    if IS_OLD_CLICK:
        result.__class__ = _BothStreams
    return result


def invoke(
    app: Potatoq, *arguments: str, exit_code: int = 0, input: str = "", env: dict[str, str] | None = None
) -> Result:
    """Run a command on an app, and check its exit code."""
    result = run(*arguments, obj=Invocation(app), input=input, env=env, color=True)
    assert result.exit_code == exit_code, result.output
    return result
