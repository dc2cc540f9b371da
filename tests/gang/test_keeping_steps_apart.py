"""Which pods of a run's steps may share a node."""

import pytest

from mayfly.gang.kubernetes.manifests import GangManifests
from mayfly.gang.kubernetes.options import PodOptions
from tests.standins.kubernetes.fit import Room
from tests.support import make_lease, spec_of

pytestmark = pytest.mark.unit


def pods_of(step_id):
    manifests = GangManifests(spec_of(make_lease(num_nodes=2)), PodOptions("mayfly", "image", step_id=step_id))
    pods = {"rank": manifests.leader(), "placeholder": manifests.placeholder()}
    return {kind: pod | {"metadata": pod["metadata"] | {"namespace": "mayfly"}} for kind, pod in pods.items()}


def test_a_rank_shares_a_node_only_with_its_own_placeholder():
    pods = {(step, kind): pod for step in "ab" for kind, pod in pods_of(step).items()}

    def fits(one, other):
        return not Room(pods[one]["spec"]["nodeSelector"], [], {}, [pods[other]]).objection(pods[one])

    assert [other for other in pods if fits(("a", "rank"), other)] == [("a", "placeholder")]
    assert [other for other in pods if fits(("a", "placeholder"), other)] == [("a", "rank")]


@pytest.mark.parametrize("kind", ["rank", "placeholder"])
def test_there_is_one_term_since_the_scheduler_wakes_a_pod_only_when_one_that_matches_all_has_left(kind):
    rules = pods_of("a")[kind]["spec"]["affinity"]["podAntiAffinity"]

    assert len(rules["requiredDuringSchedulingIgnoredDuringExecution"]) == 1
