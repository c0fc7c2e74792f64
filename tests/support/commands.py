"""Running a `potatoq` command in this process, which is far quicker than starting one."""

from importlib.metadata import version

from click.testing import CliRunner, Result

from potatoq import Potatoq
from potatoq.cli.group import potatoq
from potatoq.cli.invocation import Invocation

# Before 8.2, Click's runner either mixes the two streams or keeps them apart, and tests read them both ways.
_IS_OLD_CLICK = version("click").startswith("8.1.")


class _BothStreams(Result):
    @property
    def output(self) -> str:
        return self.stdout + self.stderr


def _runner() -> CliRunner:
    return CliRunner(mix_stderr=False) if _IS_OLD_CLICK else CliRunner()  # type: ignore[call-arg]


def invoke(
    app: Potatoq, *arguments: str, exit_code: int = 0, input: str = "", env: dict[str, str] | None = None
) -> Result:
    """Run a command on an app. An exception that the command does not explain reaches the test."""
    result = _runner().invoke(
        potatoq, arguments, obj=Invocation(app), input=input, env=env, catch_exceptions=False, color=True
    )
    if _IS_OLD_CLICK:
        result.__class__ = _BothStreams
    assert result.exit_code == exit_code, result.output
    return result
