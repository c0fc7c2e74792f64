import pytest

from potatoq import Potatoq
from tests.support.commands import invoke


@pytest.mark.parametrize("scheme", ["postgresql+psycopg", "sqla+postgresql", "db+postgresql"])
def test_a_sqlalchemy_url_is_given_its_plain_form(scheme):
    app = Potatoq(broker=f"{scheme}://me:hunter2@db/shop", set_as_current=False)
    output = invoke(app, "call", "work", exit_code=2).output
    assert "with postgresql:// instead" in output and "hunter2" not in output


def test_every_command_blames_a_missing_password(own_redis):
    own_redis.client().config_set("requirepass", "secret")
    with Potatoq(broker=own_redis.url(), set_as_current=False) as app:
        for command in (["status"], ["call", "work"], ["failed", "list"]):
            assert "Check the user and password" in invoke(app, *command, exit_code=2).output
