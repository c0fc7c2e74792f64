import pytest

from potatoq.utils.installed import celery_is_before

compares_with_newest_celery = pytest.mark.skipif(celery_is_before(5, 7), reason="Potatoq follows Celery 5.7.")
