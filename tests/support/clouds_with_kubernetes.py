"""The fixtures `google` and `azure`, with a real Kubernetes behind each cluster. A test file takes them over."""

import pytest

from tests.standins.azure import Azure
from tests.standins.google import Google
from tests.support import clouds, needs_local_clusters


@pytest.fixture
def google(tmp_path, monkeypatch):
    needs_local_clusters()
    with Google(tmp_path / "google", kubernetes=True) as cloud:
        yield clouds.use(cloud, "google_cloud_default", monkeypatch)


@pytest.fixture
def azure(tmp_path, monkeypatch):
    needs_local_clusters()
    with Azure(tmp_path / "azure", kubernetes=True) as cloud:
        yield clouds.use(cloud, "azure_default", monkeypatch)
