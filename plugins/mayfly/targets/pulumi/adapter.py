"""
The `pulumi` target's options, plan, program and access.

Mayfly cannot ask the program's cloud, so this target answers from the state. lifecycle/cluster/own_stack.py destroys
its clusters, and decides when that counts as proof.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator

from mayfly import connections
from mayfly.cluster import Cluster
from mayfly.errors import (
    BadInputError,
    LeakError,
    MayflyError,
    NoPermissionError,
    ProvisionError,
    QuotaError,
    StockOutError,
    UnreachableError,
)
from mayfly.gang.error_patterns import ErrorPattern, ScaleUpPolicy
from mayfly.gang.kubernetes.options import PodOptions
from mayfly.gang.spec import GangSpec
from mayfly.job import Job, Placement
from mayfly.job.document import Null, Typed
from mayfly.job.fields import Text
from mayfly.state.programs import FrozenProgram, OwnStack, folder_of
from mayfly.targets.base import Admin, CheckResult, ClusterSpec, ListedCluster, Overhead, Traits
from mayfly.targets.common.foreign_cluster import ForeignClusterAccess, ForeignClusterOptions, ForeignClusterPlan
from mayfly.targets.common.helpers import connection_of, kubeconfig_for
from mayfly.targets.common.kubeconfigs import Kubeconfigs
from mayfly.targets.common.kubernetes import PodTarget
from mayfly.targets.common.own_program import CheckScript, ProgramFileOrProject, ReplaceableProgram

if TYPE_CHECKING:
    from mayfly.targets.common.namespaces import Namespaces
    from mayfly.targets.common.shared_namespace import SharedNamespace

_USUAL_OUTPUT = "kubeconfig"
_SECONDS_FOR_A_FIRST_ANSWER = 300
# The words that several clouds use. Anything else is reported as Pulumi said it.
_ERROR_PATTERNS = (
    ErrorPattern(QuotaError, r"QuotaExceeded|QUOTA_EXCEEDED|LimitExceeded", "Ask the cloud for more quota."),
    ErrorPattern(
        StockOutError,
        r"InsufficientInstanceCapacity|UnfulfillableCapacity|RESOURCE_POOL_EXHAUSTED|AllocationFailed",
        "Try again later, or add another placement.",
    ),
    ErrorPattern(
        NoPermissionError,
        r"AccessDenied|UnauthorizedOperation|AuthorizationFailed",
        "Check the credentials in the placement's `conn_id`, or in the environment of Airflow's workers.",
    ),
)
TRAITS = Traits(
    overhead=Overhead(start=timedelta(minutes=10), save=timedelta(minutes=3), destroy=timedelta(minutes=15)),
    account_keys=(),
    knows_its_cloud=False,
    error_patterns=_ERROR_PATTERNS,
)


def _typed(value: Any) -> Any:
    """Converts `true`, `false` and plain integers. All else stays as typed, such as `no`, `010` and `1.30`."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value if not isinstance(item, Null)]
    is_plain = isinstance(value, Typed) and re.fullmatch(r"true|false|0|-?[1-9]\d*", value)
    return value.meaning if is_plain else value


class PulumiOptions(ForeignClusterOptions):
    """The keys of a `pulumi` placement. docs/guides/own-program.md describes them."""

    program: ProgramFileOrProject
    config: Annotated[dict[Text, Any], BeforeValidator(_typed)] = {}
    kubeconfig_output: Text = _USUAL_OUTPUT
    check: CheckScript | None = None


class PulumiPlan(ForeignClusterPlan):
    """The plan of a job at a `pulumi` placement."""

    def resources(self) -> list[str]:
        return [f"Whatever {self.placement.options['program']} declares. `mayfly plan --preview` lists that."]

    def notes(self) -> list[str]:
        notes = super().notes()
        if not self.placement.options.get("check"):
            notes.append(
                "Mayfly cannot ask this cloud what exists. After an interrupted create the run stays open, and alerts, "
                "until a person confirms that nothing is left. A `check` script can do that instead."
            )
        if self.price_per_hour() is None:
            notes.append("The placement has no `usd_per_hour`, so its runs count for nothing in the cost reports.")
        return notes

    def resolve_account(self) -> dict[str, str]:
        named = self.placement.options.get("conn_id")
        provider_data = {"conn_id": connections.get(named).conn_id if named else ""}
        _variables_of(provider_data)
        return provider_data


class PulumiProgram(ReplaceableProgram):
    """Tells the user's program about the run."""

    can_ask_the_cloud = False

    @property
    def kubeconfig_output(self) -> str:
        return str(self.cluster.placement.options.get("kubeconfig_output", _USUAL_OUTPUT))

    def environment(self) -> dict[str, str]:
        return _variables_of(self.cluster.provider_data)

    def inputs(self, spec: ClusterSpec) -> dict[str, Any]:
        return {**self._facts(spec), **self.cluster.placement.options.get("config", {})}

    def config(self, spec: ClusterSpec) -> dict[str, Any]:
        facts = {f"mayfly:{name}": value for name, value in self._facts(spec).items() if value is not None}
        return {**self.cluster.placement.options.get("config", {}), **facts}

    def _facts(self, spec: ClusterSpec) -> dict[str, Any]:
        accelerators = spec.job.accelerators
        return {
            "name": self.cluster.name,
            "labels": spec.labels,
            "num_nodes": spec.job.num_nodes,
            "accelerator": accelerators.name if accelerators else None,
            "accelerators_per_node": accelerators.count if accelerators else 0,
        }

    def is_found_by_name(self, resource_type: str, inputs: Mapping[str, Any]) -> bool:
        return False

    def describe(self) -> dict[str, str]:
        PulumiAccess(self.cluster).kubeconfig()  # so that an unusable one is reported as that
        return {}

    def before_the_destroy(self) -> None:
        # So that the script stops, and the disks of its volume claims are released while there is a cluster to do that.
        with suppress(MayflyError):
            if objects := _objects_of_runs(self.cluster):
                objects.begin_delete(self.cluster.name)

    def after_the_destroy(self) -> None:
        if not (objects := _objects_of_runs(self.cluster)):
            return
        try:
            is_left = objects.exists(self.cluster.name)
        except UnreachableError:  # the program has deleted the cluster, or its own login to it
            return
        try:
            if is_left:
                objects.delete(self.cluster.name)
        except UnreachableError as error:
            raise LeakError(f"The cluster outlives the stack, and still has the run's pods. {error}") from None


class PulumiAccess(ForeignClusterAccess):
    """Decrypts the kubeconfig that the program exported."""

    def kubeconfig(self) -> dict[str, Any]:
        cluster = self.cluster
        if not (record := OwnStack.find(cluster.name)) or not (text := record.kubeconfig()):
            raise ProvisionError(f"The cluster {cluster.name} is {'still being built' if record else 'gone'}.")
        origin = f"the program's output `{PulumiProgram(cluster).kubeconfig_output}`"
        try:
            known = Kubeconfigs.in_text(text, folder_of(cluster), origin)
            if not known.current:
                raise BadInputError(f"There is no current context in {origin}. Export a whole kubeconfig, as text.")
            server, user = known.server_and_user(known.current)
        except BadInputError as error:
            raise ProvisionError(str(error)) from None
        if str(folder_of(cluster)) in str([server, user]):  # it names one of the program's files
            FrozenProgram.unpacked_for(cluster)
        if isinstance(plugin := user.get("exec"), dict):  # such as `aws eks get-token`, which needs the same login
            ours = [{"name": name, "value": value} for name, value in _variables_of(cluster.provider_data).items()]
            user = user | {"exec": plugin | {"env": [*ours, *(plugin.get("env") or ())]}}
        return kubeconfig_for(cluster, server, user)

    def pod_options(self, spec: GangSpec) -> PodOptions:
        namespace = {
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": self.namespace(), "labels": dict(spec.labels)},
        }
        return replace(super().pod_options(spec), cluster_objects=[] if self.tenant() else [namespace])

    def scale_up_policy(self, job: Job) -> ScaleUpPolicy:
        return ScaleUpPolicy(
            advice_on_a_timeout="Check that the program creates nodes that fit the job, with a GPU device plugin.",
            seconds_for_a_first_answer=_SECONDS_FOR_A_FIRST_ANSWER,
        )


class PulumiAdmin(Admin):
    """Says what `mayfly doctor` cannot check."""

    def examine(self, job: Job, cluster: Cluster) -> Iterator[CheckResult]:
        yield None, "the program and its credentials are not checked. `mayfly plan --preview` tries them."


class PulumiTarget(PodTarget):
    """Runs each job on a cluster that the user's own Pulumi program creates, and whose kubeconfig it exports."""

    name = "pulumi"
    options = PulumiOptions
    traits = TRAITS
    admin = PulumiAdmin()

    def plan(self, job: Job, placement: Placement) -> PulumiPlan:
        return PulumiPlan(job, placement)

    def program(self, cluster: Cluster) -> PulumiProgram:
        return PulumiProgram(cluster)

    def access(self, cluster: Cluster) -> PulumiAccess:
        return PulumiAccess(cluster)

    def exists(self, cluster: Cluster) -> bool:
        return OwnStack.find(cluster.name) is not None

    def delete(self, cluster: Cluster) -> None:
        raise LeakError(f"Only Pulumi can delete {cluster.name}.")

    def inventory(self, provider_data: Mapping[str, str], installation: str) -> list[ListedCluster]:
        """Returns nothing, since the reaper itself lists the stacks of all users' programs."""
        return []


def _objects_of_runs(cluster: Cluster) -> "Namespaces | SharedNamespace | None":
    """Returns the client that finds and deletes the gang's objects, or None if the cluster does not answer."""
    from mayfly.gang.kubernetes.api import KubernetesApi

    access = PulumiAccess(cluster)
    try:
        KubernetesApi(access.kubeconfig).request("GET", "/version")
    except MayflyError:
        return None
    return access.objects_of_runs()


def _variables_of(provider_data: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment variables in the extra `env` of the placement's connection."""
    connection = connection_of(provider_data)
    variables = connection.setting("env")
    if provider_data["conn_id"] and not isinstance(variables, dict):
        raise BadInputError(
            f"The connection {connection.conn_id} has no extra `env`. Put the cloud's credentials there, as in "
            '{"env": {"AWS_PROFILE": "training"}}, or drop `conn_id` to use the workers\' own.'
        )
    return {name: str(value) for name, value in (variables or {}).items()}


TARGET = PulumiTarget()
