"""A rank's telemetry stays small and exact, however long it runs."""

import json

import pytest

from mayfly.errors import RecordError
from mayfly.telemetry.digest import MOST_POINTS, Digest
from mayfly.telemetry.samples import GpuSample, Sample
from tests.standins.gpu import digest_of, recorded
from tests.support import CHECKOUT

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(("state", "use"), [("idle", 0), ("busy", 98), ("starved", 14), ("spinning", 0)])
def test_a_kernel_that_only_spins_is_no_use(state, use):
    assert (recorded(state).use, recorded(state).spins) == (use, state == "spinning")


@pytest.mark.parametrize("changes", [{"watts": None}, {"watts": 650}, {"memory_traffic": None}, {"memory_traffic": 3}])
def test_full_utilization_counts_unless_both_power_and_memory_traffic_show_a_spin(changes):
    assert recorded("spinning", **changes).use == 100


def test_a_long_attempt_keeps_its_totals_and_its_peak_in_few_points():
    digest = digest_of(["busy idle"], 1000)
    digest.add(Sample(11_010, gpus=[recorded("idle", memory_mib=70_000)]))
    for turn in range(999):
        digest.add(Sample(11_020 + turn, gpus=[recorded("idle")]))

    assert MOST_POINTS / 2 < len(digest.times) <= MOST_POINTS
    assert {len(each) for each in digest.series.values()} == {len(digest.times)}
    assert (digest.totals[0].samples, digest.totals[0].use) == (2000, 250 * (98 + 99))
    assert max(digest.series["memory_mib.0"]) == digest.totals[0].peak_memory_mib == 70_000
    assert (digest.series["use.0"][0], digest.series["use.0"][-1]) == (pytest.approx(49.25, abs=0.1), 0)


def test_setup_is_drawn_and_not_counted_and_a_late_gpu_leaves_a_gap():
    digest = Digest(1, 0, up=0, run_began=25)

    for at, gpus in ((10, []), (20, [recorded("idle")]), (30, [recorded("busy")]), (40, [GpuSample(0)])):
        digest.add(Sample(at, gpus=gpus))

    assert (digest.series["use.0"], digest.totals[0].samples) == ([None, 0, 98, None], 1)


def test_the_stored_format_opens_whole():
    text = (CHECKOUT / "tests/formats/telemetry-v1.json").read_bytes()

    assert Digest.parse(text, "it") == digest_of(["busy", "spinning"], 3, setup=5)
    assert json.loads(Digest.parse(text, "it").to_json()) == json.loads(text)


@pytest.mark.parametrize(("text", "said"), [(b'{"version": 2}', "newer"), (b'{"vers', "damaged"), (b"[]", "damaged")])
def test_a_newer_or_cut_digest_is_named(text, said):
    with pytest.raises(RecordError, match=f"it is .*{said}"):
        Digest.parse(text, "it")
