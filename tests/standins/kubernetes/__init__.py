"""The Kubernetes behind a stand-in cloud: a real local one, with a cloud's front door, autoscaler and registry."""

from tests.standins.kubernetes.cluster import StandInKubernetes
from tests.standins.kubernetes.pool import Pool

__all__ = ["Pool", "StandInKubernetes"]
