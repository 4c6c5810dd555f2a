import pytest

from serving import in_thread


@pytest.fixture
def api(tmp_path):
    with in_thread(tmp_path / "state", defaults={"method": "split"}) as api:
        yield api
