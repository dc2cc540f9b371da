import json
import re
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mayfly import names
from mayfly.alerts.outbox import Posting
from mayfly.errors import RecordError
from mayfly.gang.kubernetes.options import PodOptions
from mayfly.gang.kubernetes.pods import gang_name
from mayfly.lease import Lease
from mayfly.lifecycle.pending_writes import PendingWrites
from mayfly.lifecycle.record import Latest, RunRecord
from mayfly.lifecycle.request import Failures, RunRequest
from mayfly.state.heartbeats import Heartbeat
from mayfly.state.leases import LeaseStore
from mayfly.state.locks import LockRecord
from mayfly.state.programs import FrozenProgram, OwnStack
from mayfly.state.scan_scopes import Recheck, ScanScope
from mayfly.step_lease import StepRecord
from mayfly.storage.manifest import Manifest, Receipt
from tests.support import make_lease, spec_of

pytestmark = pytest.mark.unit

FORMATS = {
    "lease": Lease,
    "run": RunRecord,
    "latest": Latest,
    "manifest": Manifest,
    "receipt": Receipt,
    "request": RunRequest,
    "account": ScanScope,
    "second-look": Recheck,
    "heartbeat": Heartbeat,
    "ticket": LockRecord,
    "posting": Posting,
    "failures": Failures,
    "pending-writes": PendingWrites,
    "frozen-program": FrozenProgram,
    "own-stack": OwnStack,
    "step": StepRecord,
}


SAMPLES = Path(__file__).with_name("formats")


@pytest.mark.parametrize(
    ("name", "version"),
    [(name, version + 1) for name, kind in FORMATS.items() for version in range(kind.newest_version())],
)
def test_every_version_of_every_stored_format_opens_whole(name, version):
    path = SAMPLES / f"{name}-v{version}.json"

    record = FORMATS[name].parse(path.read_bytes(), path)

    opened = record.model_dump(mode="json", exclude_unset=True)
    step = opened.pop("step", {}) if name == "lease" else {}  # whose fields a lease stores as its own
    assert opened | step == json.loads(path.read_text())


def test_an_older_lease_is_saved_in_the_newer_format_and_loses_nothing():
    old = Lease.parse((SAMPLES / "lease-v1.json").read_bytes(), "the sample")

    assert Lease.parse(old.to_json(), "the store") == old.model_copy(update={"version": 6})


def test_a_closed_lease_moves_to_the_history():
    store, lease = LeaseStore(), make_lease(accelerators="A100:8")
    store.add(lease)
    assert store.get(lease.run) == lease
    assert (len(store.open()), len(store.all())) == (1, 1)

    with store.edit(lease.run) as stored:
        stored.closed = True
    assert (len(store.open()), len(store.all())) == (0, 1)


@pytest.mark.parametrize(
    ("text", "said"), [('{"version": 99}', "from a newer Mayfly"), ("{", "damaged"), ("[]", "damaged")]
)
def test_an_unreadable_lease_is_reported_and_left_alone(home, caplog, text, said):
    store = LeaseStore()
    store.add(make_lease())
    (home / "leases/open/odd.json").write_text(text)

    assert len(store.open()) == 1
    assert said in caplog.text
    with pytest.raises(RecordError, match=said), store.edit("odd"):
        pass
    assert (home / "leases/open/odd.json").read_text() == text


@given(st.text(min_size=1), st.text(), st.text())
def test_any_job_and_run_id_give_valid_distinct_names(job, one, other):
    runs = [names.run_name(job, run_id, datetime(2026, 1, 1, tzinfo=UTC)) for run_id in (one, other)]
    clusters = {names.cluster_name("installation", job, run, placement) for run in runs for placement in (0, 1)}

    assert len(clusters) == (2 if one == other else 4)
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,38}[a-z0-9]", name) for name in clusters)


def test_the_names_by_which_a_later_release_finds_a_live_runs_things_never_change():
    run = names.run_name("Nightly fine-tune", "scheduled__2026-01-02", datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC))
    spec = replace(spec_of(make_lease()), run=run, attempt=2)

    assert (
        run,
        names.cluster_name("0123456789ab", "Nightly fine-tune", run, 1),
        gang_name(spec, PodOptions("default", "image")),
    ) == (
        "nightly-fine-tune-20260102-030405-79eb2f",
        "mayfly-nightly-fine-tune-72301409c823",
        "gang-ce6b5648-a2",
    )
