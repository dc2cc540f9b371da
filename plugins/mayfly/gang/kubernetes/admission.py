"""
Finds the form in which a namespace admits a gang's pods.

It uses dry runs, which also reveal the rules that no readable object states.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from http import HTTPStatus

from mayfly.errors import NoPermissionError
from mayfly.gang.kubernetes.api import ClusterApiError, KubernetesApi, retry_api
from mayfly.gang.kubernetes.manifests import GangManifests
from mayfly.gang.kubernetes.options import KubernetesObject, PodOptions
from mayfly.gang.kubernetes.pod_security import User, configured_user, hardened
from mayfly.gang.kubernetes.rejections import lacks_room, refusal_by
from mayfly.gang.kubernetes.sizing import Sizing
from mayfly.gang.spec import GangSpec

_USER = "mayfly-user"  # a ConfigMap, since the placeholders that find the user do not last


@dataclass(frozen=True)
class Admitted:
    """A gang's manifests, in a form that the namespace admits."""

    manifests: GangManifests
    guesses_the_user: bool  # the pods may not run as root, and nobody has looked at the image's user yet


@dataclass(frozen=True)
class Admission:
    """Adapts a gang's pods to the rules of their namespace."""

    api: KubernetesApi
    spec: GangSpec
    pod_options: PodOptions

    def fit(self, pod_of: Callable[[GangManifests], KubernetesObject], guess: User | None) -> Admitted:
        """
        Returns manifests that pass a dry run: sized for the namespace, and hardened only if it demands that.

        Raises the last refusal, unless that is only for lack of room in the quota.
        """
        sizing = Sizing(self._rules("limitranges"), self._rules("resourcequotas"), self.spec.job.num_nodes)
        plain = GangManifests(self.spec, self.pod_options, sizing.fit)
        plain_pod = pod_of(plain)
        try:
            self._check(plain_pod)
            return Admitted(plain, guesses_the_user=False)
        except ClusterApiError as error:
            if not isinstance(refusal_by(error), NoPermissionError):
                raise
            first_refusal = error
        user = configured_user(plain_pod) or self._noted_user()
        harden = partial(hardened, user=user or guess)
        strict = GangManifests(self.spec, self.pod_options, lambda pod: harden(sizing.fit(pod)))
        try:
            self._check(pod_of(strict))
            return Admitted(strict, guesses_the_user=not user)
        except ClusterApiError as error:
            # What was added contradicts `pod_config`, as beside `privileged`.
            raise (first_refusal if error.status == HTTPStatus.UNPROCESSABLE_ENTITY else error) from None

    @retry_api
    def _dry_run(self, pod: KubernetesObject) -> None:
        metadata = {key: value for key, value in pod["metadata"].items() if key != "name"}
        trial = pod | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata | {"generateName": "trial-"}}
        self.api.request("POST", f"{self._here}/pods", trial, dryRun="All", fieldValidation="Strict")

    def note(self, user: User) -> None:
        """Stores the image's user in the namespace, for the gang's pods."""
        options = self.pod_options
        metadata = {"name": options.own_name(_USER), "namespace": options.namespace, "labels": options.tenant_labels}
        data = {"user": json.dumps(asdict(user))}
        self.api.create([{"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}])

    def _check(self, pod: KubernetesObject) -> None:
        """Raises what the cluster would refuse this pod for, unless that is a lack of room in the quota."""
        try:
            self._dry_run(pod)
        except ClusterApiError as error:
            if not lacks_room(refusal_by(error)):  # Kubernetes checks the quota last, so all else has passed
                raise

    def _noted_user(self) -> User | None:
        found = retry_api(self.api.unless_missing)("GET", f"{self._here}/configmaps/{self.pod_options.own_name(_USER)}")
        return User(**json.loads(found["data"]["user"])) if found else None

    def _rules(self, kind: str) -> list[KubernetesObject]:
        try:
            return retry_api(self.api.items)(f"{self._here}/{kind}")
        except ClusterApiError as error:
            if error.status != 403:  # the permission is optional. If a rule then refuses the pods, the error names it.
                raise
            return []

    @property
    def _here(self) -> str:
        return f"/api/v1/namespaces/{self.pod_options.namespace}"
