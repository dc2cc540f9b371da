import pytest

from tests.standins.azure import Azure
from tests.standins.google import Google
from tests.support import clouds


@pytest.fixture
def google(tmp_path, monkeypatch):
    with Google(tmp_path / "google") as cloud:
        yield clouds.use(cloud, "google_cloud_default", monkeypatch)


@pytest.fixture
def azure(tmp_path, monkeypatch):
    with Azure(tmp_path / "azure") as cloud:
        yield clouds.use(cloud, "azure_default", monkeypatch)
