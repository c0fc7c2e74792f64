import pytest

from potatoq import Potatoq
from potatoq.beat.service import find_scheduler
from potatoq.exceptions import ImproperlyConfigured


@pytest.mark.parametrize(
    "load",
    [find_scheduler, lambda name: Potatoq(broker="memory://", backend=name, set_as_current=False).backend],
    ids=["scheduler", "backend"],
)
def test_a_package_that_django_refuses_to_load_is_one_message(tmp_path, monkeypatch, load):
    (tmp_path / "unlisted.py").write_text("raise RuntimeError('It is not in INSTALLED_APPS')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImproperlyConfigured, match=r"unlisted:Class.*INSTALLED_APPS"):
        load("unlisted:Class")
