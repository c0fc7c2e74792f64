import pytest

from potatoq.exceptions import ImproperlyConfigured


@pytest.mark.parametrize("setting", ["task_routes", "task_annotations"])
@pytest.mark.parametrize("path", ["no_such.module", "os.no_such_name", "not a path"])
def test_a_path_that_leads_nowhere_names_its_setting(app, setting, path):
    app.conf[setting] = path
    with pytest.raises(ImproperlyConfigured, match=f"{path}', which {setting} names"):
        app.task(lambda: None, name="work").delay()
