import pytest

from potatoq.utils.nodenames import default_nodename, gethostname, host_format, node_format


@pytest.mark.parametrize(
    ("given", "name"),
    [(None, "celery@{}"), ("w1@", "w1@{}"), ("box", "celery@box"), ("@box", "celery@box"), ("a@b", "a@b")],
)
def test_a_partial_name_is_completed(given, name):
    assert default_nodename(given) == name.format(gethostname())


def test_host_codes_are_the_parts_of_the_host():
    assert host_format("%h %n %d %%h", "box.example.org") == "box.example.org box example.org %h"


def test_node_codes_are_the_parts_of_the_name():
    assert node_format("%n %h %p %i%I.log", "w1@box") == "w1 box w1@box 0.log"


def test_an_unknown_code_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"unknown code %z\. Use one of %h"):
        host_format("w@%z")
