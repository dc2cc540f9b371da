import json

import pytest

from mayfly.targets.common.kubeconfigs import credentials_in

pytestmark = pytest.mark.unit


def test_what_a_kubeconfig_gives_to_its_plugin_may_be_a_credential_too():
    plugin = {"args": ["get-token", "--client-secret", "secret-one", "--password=secret-two", "--region", "us-east-1"]}
    plugin["env"] = [
        {"name": "AWS_SECRET_ACCESS_KEY", "value": "secret-three"},
        {"name": "AWS_PROFILE", "value": "training"},
    ]

    found = credentials_in(json.dumps({"users": [{"user": {"exec": plugin}}]}))

    assert found == {"secret-one", "secret-two", "secret-three"}
