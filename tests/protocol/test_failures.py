import json
import pickle
import sys
import types

import pytest

from potatoq import exceptions
from potatoq.protocol.failures import ExceptionInfo, describe, pickleable, rebuild


class NeedsKeyword(Exception):
    def __init__(self, text, *, code):
        super().__init__(text)
        self.code = code


def stored(module, name, *arguments):
    return {"exc_module": module, "exc_type": name, "exc_message": list(arguments)}


@pytest.mark.parametrize(
    ("error", "module"),
    [
        (ValueError("bad", 1), "builtins"),
        (exceptions.TaskRevokedError("expired"), "celery.exceptions"),
        (exceptions.NotRegistered("proj.add"), "celery.exceptions"),
        (exceptions.PublishError("late"), "celery.exceptions"),
        (exceptions.SoftTimeLimitExceeded(), "billiard.exceptions"),
        (exceptions.WorkerLostError("gone"), "billiard.exceptions"),
    ],
)
def test_an_exception_is_stored_under_celerys_name_and_read_as_ours(error, module):
    record = describe(error, json.dumps)
    assert record == stored(module, type(error).__name__, *error.args)
    assert (type(rebuild(record)), rebuild(record).args) == (type(error), error.args)


def test_an_argument_that_cannot_be_encoded_becomes_its_repr():
    assert describe(KeyError({1}, "kept"), json.dumps)["exc_message"] == ["{1}", "kept"]


def test_reading_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "not_yet_imported.py").write_text("class Error(Exception): pass")
    monkeypatch.syspath_prepend(tmp_path)
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = lambda name: __import__("not_yet_imported").Error
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    for module in ("not_yet_imported", "lazy"):
        error = rebuild(stored(module, "Error", "text"))
        assert (type(error).__name__, error.args) == ("Error", ("text",))
    assert "not_yet_imported" not in sys.modules


@pytest.mark.parametrize(("module", "name"), [("os", "mkdir"), ("io", "FileIO"), ("shutil", "os.mkdir")])
def test_reading_calls_nothing_but_an_exception_class(module, name, tmp_path):
    with pytest.raises(exceptions.SecurityError, match=name):
        rebuild(stored(module, name, str(tmp_path / "made")))
    assert not list(tmp_path.iterdir())


def test_a_class_whose_constructor_wants_more_still_matches_except(monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, sys.modules.get(__name__) or types.ModuleType(__name__))
    monkeypatch.setattr(sys.modules[__name__], "NeedsKeyword", NeedsKeyword, raising=False)
    original = NeedsKeyword("text", code=7)
    for record in (describe(original, json.dumps), pickle.loads(pickle.dumps(pickleable(original)))):
        error = rebuild(record)
        assert isinstance(error, NeedsKeyword)
        assert (error.args, str(error)) == (("text",), "NeedsKeyword('text')")


def test_a_failure_that_was_set_by_hand_is_still_an_exception():
    assert rebuild({"progress": 3}).args == ({"progress": 3},)
    assert rebuild(None) is None


def test_exception_info_describes_the_exception_being_handled():
    try:
        raise KeyError("missing")
    except KeyError as error:
        info, raised = ExceptionInfo(), error
    assert info.exc_info == (KeyError, raised, raised.__traceback__)
    assert 'raise KeyError("missing")' in str(info)
    assert pickle.loads(pickle.dumps(info)).traceback == info.traceback
