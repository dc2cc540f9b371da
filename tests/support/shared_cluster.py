"""A team's cluster, which gives each new namespace its rules as Rancher or Kyverno would. Kubernetes enforces them."""

import base64
import json
import os
from contextlib import contextmanager

import pytest

from tests.standins.kubernetes import Pool, StandInKubernetes
from tests.support import needs_local_clusters, wait_for

GPU = "nvidia.com/gpu"
TOKEN = "a-token-1234"


class SharedCluster:
    def __init__(self, folder):
        pools = [Pool("all", 1, {}, [], {GPU: 8}, nodes=1)]
        self.kubernetes = StandInKubernetes(folder / "shared", "plain", pools, self._accepts, 1, is_faithful=True)
        self.placement = {"target": "kubernetes", "kubeconfig": str(folder / "kubeconfig")}
        self._known = set()
        self.set_rules()

    def set_rules(self, standard=None, quota=None, limits=None):
        """For the namespaces to come."""
        self._rules = standard, quota, limits
        self.kubernetes.pods_seen.clear()

    def ranks(self):
        pods = self.kubernetes.pods_seen
        return [pod for pod in pods if pod["metadata"]["labels"].get("mayfly/gang", "").startswith("gang-")]

    def impose(self, namespace, standard=None, quota=None, limits=None):
        here = f"/api/v1/namespaces/{namespace}"
        if standard:
            self.api.merge(here, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": standard}}})
        if limits:
            self.api.create(f"{here}/limitranges", {"metadata": {"name": "sizes"}, "spec": {"limits": limits}})
        if quota:
            self.api.create(f"{here}/resourcequotas", {"metadata": {"name": "team"}, "spec": {"hard": quota}})
            wait_for(lambda: self.api.find(f"{here}/resourcequotas/team")["status"].get("used"), "the quota")

    def account_in(self, namespace, rules, folder):
        """Returns a placement whose user has these rules in one namespace, and no other right."""
        here, rbac = f"/namespaces/{namespace}", "rbac.authorization.k8s.io"
        self.api.create("/api/v1/namespaces", {"metadata": {"name": namespace}})
        self.api.create(f"/api/v1{here}/serviceaccounts", {"metadata": {"name": "airflow"}})
        self.api.create(f"/apis/{rbac}/v1{here}/roles", {"metadata": {"name": "mayfly"}, "rules": rules})
        binding = {"metadata": {"name": "mayfly"}, "roleRef": {"apiGroup": rbac, "kind": "Role", "name": "mayfly"}}
        binding["subjects"] = [{"kind": "ServiceAccount", "name": "airflow", "namespace": namespace}]
        self.api.create(f"/apis/{rbac}/v1{here}/rolebindings", binding)
        token = self.api.create(f"/api/v1{here}/serviceaccounts/airflow/token", {"spec": {}})["status"]["token"]
        self._write_kubeconfig(path := folder / f"{namespace}.kubeconfig", str(self.api.base_url).rstrip("/"), token)
        return {"target": "kubernetes", "kubeconfig": str(path), "namespace": namespace}

    def _write_kubeconfig(self, path, url, token):
        server = {"server": url, "certificate-authority-data": base64.b64encode(self.kubernetes.ca_pem).decode()}
        kubeconfig = {
            "current-context": "team",
            "clusters": [{"name": "team", "cluster": server}],
            "users": [{"name": "me", "user": {"token": token}}],
            "contexts": [{"name": "team", "context": {"cluster": "team", "user": "me"}}],
        }
        path.write_text(json.dumps(kubeconfig))

    def _accepts(self, token):
        """Every request passes here, so the rules are in force before the first pod."""
        for namespace in self.api.items("/api/v1/namespaces?labelSelector=mayfly-run") if any(self._rules) else ():
            if (name := namespace["metadata"]["name"]) not in self._known and namespace["status"]["phase"] == "Active":
                self._known.add(name)
                self.impose(name, *self._rules)
        return token == TOKEN


@contextmanager
def shared_cluster(folder):
    needs_local_clusters()
    if os.getuid():
        pytest.skip("Only root can give a local cluster more users than one.")
    cluster = SharedCluster(folder)
    cluster.kubernetes.start()
    try:
        cluster._write_kubeconfig(folder / "kubeconfig", f"https://{cluster.kubernetes.endpoint}", TOKEN)
        with cluster.kubernetes.plain_api() as cluster.api:
            yield cluster
    finally:
        cluster.kubernetes.stop()
