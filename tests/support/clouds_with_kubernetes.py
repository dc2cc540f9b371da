"""The fixtures `google` and `azure`, with a real Kubernetes behind each cluster, and a `bucket` for their runs."""

import json

import pytest

from tests.standins.azure import Azure
from tests.standins.emulators import emulator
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


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    with emulator("s3", tmp_path / "s3") as store:
        monkeypatch.setenv("AIRFLOW_CONN_STORE", json.dumps(store.connection))
        yield {"storage": store.url, "storage_conn_id": "store"}
