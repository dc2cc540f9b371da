"""The public names for a target in another package. docs/internals/adding-a-target.md shows how to write one."""

from mayfly.cluster import INSTALLATION_LABEL, Cluster
from mayfly.connections import get as get_connection
from mayfly.errors import (
    BadInputError,
    NoPermissionError,
    ProvisionError,
    QuotaError,
    StockOutError,
    UnreachableError,
)
from mayfly.gang.error_patterns import ErrorPattern, ScaleUpPolicy
from mayfly.gang.images import image_of
from mayfly.gang.kubernetes.options import PodOptions
from mayfly.gang.spec import GangSpec
from mayfly.job.model import Job as ValidatedJob
from mayfly.job.model import Placement, PlacementOptions
from mayfly.job.values import JobPath
from mayfly.targets.base import (
    Admin,
    ClusterSpec,
    ListedCluster,
    Overhead,
    PlacementError,
    PlacementPlan,
    Program,
    Traits,
)
from mayfly.targets.common.helpers import kubeconfig_for, wait_until_gone
from mayfly.targets.common.kubernetes import ClusterAccess, PodTarget

__all__ = [
    "INSTALLATION_LABEL",
    "Admin",
    "BadInputError",
    "Cluster",
    "ClusterAccess",
    "ClusterSpec",
    "ErrorPattern",
    "GangSpec",
    "JobPath",
    "ListedCluster",
    "NoPermissionError",
    "Overhead",
    "Placement",
    "PlacementError",
    "PlacementOptions",
    "PlacementPlan",
    "PodOptions",
    "PodTarget",
    "Program",
    "ProvisionError",
    "QuotaError",
    "ScaleUpPolicy",
    "StockOutError",
    "Traits",
    "UnreachableError",
    "ValidatedJob",
    "get_connection",
    "image_of",
    "kubeconfig_for",
    "wait_until_gone",
]
