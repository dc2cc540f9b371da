"""The administrator's ways into the real cluster, past the front."""

import json
import ssl

import httpx
from kubernetes import client


def server_of(spec):
    return httpx.URL(json.loads(spec.path("kubeconfig").read_text())["clusters"][0]["cluster"]["server"])


def admin_tls(spec):
    tls = ssl.create_default_context(cafile=spec.path("pki", "ca.crt"))
    tls.load_cert_chain(spec.path("pki", "admin.crt"), spec.path("pki", "admin.key"))
    return tls


def official_client(spec):
    configuration = client.Configuration(host=str(server_of(spec)))
    configuration.proxy = None
    configuration.ssl_ca_cert = str(spec.path("pki", "ca.crt"))
    configuration.cert_file = str(spec.path("pki", "admin.crt"))
    configuration.key_file = str(spec.path("pki", "admin.key"))
    return client.ApiClient(configuration)


class Api(httpx.Client):
    """Speaks plain dictionaries, as admission does."""

    def __init__(self, spec):
        super().__init__(base_url=server_of(spec), verify=admin_tls(spec), trust_env=False, timeout=60)

    def find(self, path):
        reply = self.get(path)
        return None if reply.status_code == 404 else reply.raise_for_status().json()

    def items(self, path):
        return self.get(path).raise_for_status().json()["items"]

    def create(self, path, body):
        return self.post(path, json=body).raise_for_status().json()

    def merge(self, path, patch):
        self.patch(path, json=patch, headers={"Content-Type": "application/merge-patch+json"}).raise_for_status()

    def discard(self, path):
        reply = self.delete(path, params={"gracePeriodSeconds": 0})
        if reply.status_code != 404:
            reply.raise_for_status()
