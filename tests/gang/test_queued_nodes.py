"""The wait in GKE's queue, against what becomes of a request."""

from types import SimpleNamespace

import pytest

from mayfly.errors import ProvisionError, StockOutError
from mayfly.gang.error_patterns import ScaleUpPolicy
from mayfly.gang.kubernetes.nodes import NodeWatch
from mayfly.gang.kubernetes.queued_nodes import QueuedNodes
from mayfly.targets.gke.error_patterns import ERROR_PATTERNS
from tests.support import make_lease, spec_of

pytestmark = pytest.mark.unit


class Queue:
    """A request that has these conditions, and placeholders that get no node."""

    pod_options = SimpleNamespace(step_id=None)

    def __init__(self, *, outlasts=False, **reasons):
        conditions = [{"type": kind, "status": "True", "reason": reason} for kind, reason in reasons.items()]
        self.request, self.time = {"metadata": {"name": "old"}, "status": {"conditions": conditions}}, 0
        watch = NodeWatch(None, "mayfly", 2, 1000, ScaleUpPolicy(ERROR_PATTERNS), lambda: self.time, lacks_a_node=True)
        client = SimpleNamespace(evict_placeholders=list)
        placeholders = SimpleNamespace(watch=watch, are_ready=bool, client=client)
        manifests = SimpleNamespace(
            spec=spec_of(make_lease()), placeholder=dict, pods=SimpleNamespace(seconds_left=9000)
        )
        self._nodes = QueuedNodes(self, manifests, lambda _: placeholders, outlasts)

    def current(self):
        return self.request

    def submit(self, *_):
        self.request = {"metadata": {"name": "new"}}

    def withdraw(self):
        self.request = None

    def for_its_nodes(self, request):
        return None

    def at(self, time):
        """The name of the request after a look."""
        self.time = time
        assert not self._nodes.are_ready()
        return self.request and self.request["metadata"]["name"]


def test_a_grant_that_ran_out_before_the_first_attempt_is_asked_for_again():
    fresh, expired = Queue(Provisioned=""), Queue(Provisioned="", BookingExpired="")

    assert [fresh.at(time) for time in (0, 61, 62)] == ["old"] * 3
    assert [expired.at(time) for time in (0, 61, 62)] == ["old", None, "new"]


def test_a_run_with_nowhere_else_to_go_queues_again_after_a_pause():
    queue = Queue(outlasts=True, Failed="WaitTimeExceeded")

    assert [queue.at(time) for time in (0, 59, 60)] == [None, None, "new"]


@pytest.mark.parametrize(
    ("outlasts", "reason", "time", "kind"),
    [
        (False, "WaitTimeExceeded", 0, StockOutError),
        (True, "WaitTimeExceeded", 990, StockOutError),
        (True, "InvalidArgument", 0, ProvisionError),
        (True, "UnsupportedOperation", 0, ProvisionError),
    ],
)
def test_any_other_refusal_ends_the_wait(outlasts, reason, time, kind):
    with pytest.raises(ProvisionError, match=reason) as refusal:
        Queue(outlasts=outlasts, Failed=reason).at(time)

    assert type(refusal.value) is kind
