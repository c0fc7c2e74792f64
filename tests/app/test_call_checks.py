import pytest

from potatoq.app.settings.problems import SettingWarning


@pytest.fixture
def add(app):
    return app.task(lambda x, y=0: x + y, name="add")


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        ({"args": 5}, r"Write \(value,\)"),
        ({"args": "text"}, r"Write \(value,\)"),
        ({"args": [1], "kwargs": 2}, r"apply_async\(\(1, 2\)\)"),
        ({"args": [1], "link": "add"}, "link takes signatures"),
        ({"args": [1], "link_error": [print]}, "link_error takes signatures"),
    ],
)
def test_a_wrong_call_is_refused_with_the_fix(app, add, call, advice):
    with app.publisher.capture() as sent, pytest.raises(TypeError, match=advice):
        add.apply_async(**call)
    assert sent == []


def test_a_misspelt_option_is_pointed_out_and_an_apps_own_is_not(add):
    with pytest.warns(SettingWarning) as caught:
        add.apply_async([1], coutdown=60, tenant="a", user_id="guest")
    assert [str(each.message) for each in caught] == [
        "coutdown is not an option of apply_async, and has no effect. Did you mean countdown?"
    ]
