import pytest

from tests.support.hub import Hub


@pytest.fixture
def hub():
    stand_in = Hub()
    yield stand_in
    stand_in.stop()


@pytest.fixture
def serve_from_hub(serve, hub, tmp_path):
    def start(*arguments, **environment):
        own = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "hub", "HF_HOME": tmp_path}
        return serve(*arguments, **{"HF_TOKEN": "", **own, **environment})

    return start
