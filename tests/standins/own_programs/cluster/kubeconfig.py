import sys

import yaml


def kubeconfig_of(endpoint, authority):
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable, "interactiveMode": "Never"}
    plugin["args"] = ["-c", _LOG_IN]
    server = {"server": f"https://{endpoint}", "certificate-authority-data": authority}
    return yaml.safe_dump(
        {
            "clusters": [{"name": "training", "cluster": server}],
            "users": [{"name": "me", "user": {"exec": plugin}}],
            "contexts": [{"name": "training", "context": {"cluster": "training", "user": "me"}}],
        }
    )


# Like `aws eks get-token`, it needs the cloud's credentials in its environment.
_LOG_IN = """
import json, os
from google.auth.transport.requests import Request
from google.oauth2.service_account import Credentials
login = Credentials.from_service_account_info(json.loads(os.environ["GOOGLE_CREDENTIALS"]), scopes=["all"])
login.refresh(Request())
print(json.dumps(json.loads(os.environ["KUBERNETES_EXEC_INFO"]) | {"status": {"token": login.token}}))
"""
