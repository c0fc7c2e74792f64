import pytest

from tests.libraries.project import Project


@pytest.fixture
def project(processes, redis_url):
    project = Project(processes, redis_url)
    yield project
    assert project.notes("celery's code") == []
