import pytest

from potatoq.utils.printable import inert, mask_passwords


def test_control_characters_are_spelt_out():
    assert inert("a\x1b[2J\r\n\x9b\u202eb\udc80é") == r"a\x1b[2J\r\n\x9b\u202eb\udc80é"


def test_chosen_characters_are_kept():
    assert inert("a\n\rb", keep="\n") == "a\n\\rb"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("redis://:hunter2@host:1/0", "redis://:**@host:1/0"),
        ("at amqp://me:hun@ter/2@host//.", "at amqp://me:**@host//."),
        ("redis://a:1/0;redis://:hunter2@b", "redis://a:1/0;redis://:**@b"),
        ("redis+socket:///s?db=1&password=hunter2&x=1", "redis+socket:///s?db=1&password=**&x=1"),
        ("redis://host:1/0 for w@host", "redis://host:1/0 for w@host"),
    ],
)
def test_passwords_in_urls_are_masked(text, masked):
    assert mask_passwords(text) == masked
