"""The keys of an `azureml` placement, and the names that follow from them."""

import re
from datetime import timedelta
from typing import Annotated

from pydantic import AfterValidator

from mayfly import names
from mayfly.job.units import Duration
from mayfly.targets.common.azure_network import Subnet
from mayfly.targets.common.azure_rules import IDENTITIES, Region, Subscription, reference_to
from mayfly.targets.common.pools import CloudOptions

USUAL_GROUP, USUAL_WORKSPACE = "mayfly-ml", "mayfly"
WORKSPACES = "Microsoft.MachineLearningServices/workspaces"


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.IGNORECASE | re.ASCII):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


GroupName = Annotated[str, _matching(r"[\w.()-]{0,89}[\w()-]", "give the resource group's name alone, as in ml.")]
WorkspaceName = Annotated[
    str, _matching(r"[a-z0-9][\w-]{2,32}", "give the workspace's name alone: 3 to 33 letters, digits, '-' and '_'.")
]


class AzureMlOptions(CloudOptions):
    """The keys of an `azureml` placement. docs/guides/azureml.md describes them."""

    region: Region | None = None
    subscription: Subscription | None = None
    resource_group: GroupName = USUAL_GROUP
    workspace: WorkspaceName = USUAL_WORKSPACE
    identity: Annotated[str, reference_to(IDENTITIES)] | None = None
    idle_scale_down: Duration = timedelta(seconds=120)
    subnet: Subnet | None = None
    private_nodes: bool = False


def usual_identity(workspace: str) -> str:
    """Returns the name of the nodes' default managed identity, which is in the workspace's resource group."""
    return f"mayfly-{workspace}-nodes"


def pool_name(cluster: str, pool: int) -> str:
    """Returns the name after which a cluster's compute is named. Steps have a compute for each kind of machine."""
    return f"{cluster}-{pool + 1}" if pool else cluster


def of_the_pool(key: str, pool: int) -> str:
    """Returns the key of the provider data that holds a fact about one compute's machines."""
    return f"{key}_{pool + 1}" if pool else key


def compute_name(cluster: str) -> str:
    """
    Returns the name of a cluster's compute.

    Azure's documentation disagrees with itself on the limits. 16 lower-case letters and digits are within all of them.
    """
    return f"mayfly{names.digest(cluster, length=10)}"
