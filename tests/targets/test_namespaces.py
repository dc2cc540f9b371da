"""When a deleted namespace counts as gone."""

from datetime import timedelta

import pytest

from mayfly.gang.kubernetes.api import KubernetesApi
from mayfly.records import now
from mayfly.targets.common.namespaces import Namespaces

pytestmark = pytest.mark.unit


def deleted(minutes_ago, condition=None, **status):
    metadata = {"name": "run", "deletionTimestamp": (now() - timedelta(minutes=minutes_ago)).isoformat()}
    conditions = [{"type": condition, "status": "True"}] if condition else []
    return {"metadata": metadata, "status": {"conditions": conditions, **status}}


@pytest.mark.parametrize(
    ("minutes", "condition", "pod", "exists"),
    [
        (3, "NamespaceFinalizersRemaining", None, True),
        (5, "NamespaceFinalizersRemaining", None, False),
        (0, "NamespaceDeletionDiscoveryFailure", (0, None, "Failed"), False),
        (0, "NamespaceDeletionDiscoveryFailure", (-2, None, "Running"), True),
        (60, "NamespaceContentRemaining", (50, "Ready", "Running"), True),
        (60, "NamespaceContentRemaining", (50, None, "Running"), False),
    ],
    ids=["slow", "held", "a broken API", "a pod in its grace", "a pod that runs on", "a pod on a dead node"],
)
def test_only_a_stuck_namespace_without_a_live_pod_is_gone(monkeypatch, minutes, condition, pod, exists):
    pods = [deleted(*pod[:2], phase=pod[2])] if pod else []
    monkeypatch.setattr(KubernetesApi, "unless_missing", lambda *_: deleted(minutes, condition))
    monkeypatch.setattr(KubernetesApi, "items", lambda *_: pods)

    assert Namespaces(dict).exists("run") is exists
