"""Running a `potatoq` command in this process, which is far quicker than starting one."""

from click.testing import CliRunner, Result

from potatoq import Potatoq
from potatoq.cli.group import potatoq
from potatoq.cli.invocation import Invocation


def invoke(
    app: Potatoq, *arguments: str, exit_code: int = 0, input: str = "", env: dict[str, str] | None = None
) -> Result:
    """Run a command on an app. An exception that the command does not explain reaches the test."""
    result = CliRunner().invoke(
        potatoq, arguments, obj=Invocation(app), input=input, env=env, catch_exceptions=False, color=True
    )
    assert result.exit_code == exit_code, result.output
    return result
