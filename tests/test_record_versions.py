"""Records are written so that the oldest supported release reads them. tests/system/upgrade has that release do so."""

import json
import re
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from mayfly.errors import RecordError
from mayfly.job import Job, newer_keys
from mayfly.lease import Lease
from mayfly.records import NewField, NewValue, Record
from mayfly.targets.registry import target_names
from tests.support import make_lease
from tests.support.stored_fields import STRICT, fields_of, record_classes

pytestmark = pytest.mark.unit

SAMPLES = Path(__file__).with_name("formats")
RELEASED = json.loads((SAMPLES / "released-fields.json").read_text())


def undecided(record, released):
    """The fields that differ from the release's, and whose way into its hands nobody has thought about."""
    before, today = released["fields"], fields_of(record)
    changed = {path for path in before.keys() | today.keys() if before.get(path) != today.get(path)}
    for addition in record.additions:
        added = addition.path.removeprefix("step.")
        is_refused = isinstance(addition, NewValue) or STRICT in before.get(added.rpartition(".")[0], "")
        if not is_refused or addition.path.startswith("job.") or addition.version > released["version"]:
            changed = {path for path in changed if not f"{path}.".startswith(f"{added}.")}
    # Those are set aside for a cluster, whose placement never has a choice of accelerators.
    aside = {key for target in target_names() for key in newer_keys.newer_placement_keys(target)}
    return sorted(
        path
        for path in changed
        if not re.search(r"placement\..*accelerators\.alternatives", path)
        and path.partition("placement.")[2].partition(".")[0] not in aside
    )


@pytest.mark.parametrize("name", RELEASED)
def test_each_change_to_a_released_record_is_listed_in_its_additions(name):
    record = record_classes()[name]

    assert record.model_fields["version"].default == RELEASED[name]["version"], "raise it in an addition instead"
    assert undecided(record, RELEASED[name]) == [], (
        f"list these in {name}.additions: see docs/reference/state.md#versions"
    )


class LaterJob(Job):
    priority: int = 0
    notes: list[str] = []
    max_active_runs: int | Literal["any"] = 1


class Unlisted(Lease):
    job: LaterJob
    remark: str = ""


class Later(Unlisted):
    additions = (
        *Lease.additions,
        NewField(path="job.priority", default=0, version=6),
        NewField(path="job.notes", default=[], version=6, decides_outcome=True),
        NewValue(path="job.max_active_runs", value="any", substitute=1000, version=6),
        NewField(path="remark", default="", version=9),
    )


def later(**keys):
    lease = make_lease(gate={"metric": "loss", "max": 1})
    return Later(**dict(lease) | {"job": LaterJob(**dict(lease.job) | keys)})


def test_a_field_or_a_value_that_is_not_listed_is_found():
    released = {"version": 6, "fields": fields_of(Lease)}

    assert undecided(Unlisted, released) == [
        "job.max_active_runs",
        "job.notes",
        "job.notes.*",
        "job.priority",
        "remark",
    ]
    assert undecided(Later, released) == []


def test_a_lease_that_uses_nothing_new_is_written_as_the_release_wrote_it():
    text = (SAMPLES / "lease-v6.json").read_text()

    assert json.loads(Lease.parse(text, "the sample").to_json()) == json.loads(text)
    assert json.loads(Later.parse(text, "the sample").to_json()) == json.loads(text)


@pytest.mark.parametrize("keys", [{"priority": 2}, {"max_active_runs": "any"}, {"notes": ["ü"], "priority": 1}])
def test_newer_job_keys_survive_a_mayfly_that_does_not_know_them(keys):
    lease = later(**keys)

    older = Lease.parse(lease.to_json(), "the store")
    older.ending = True

    assert older.version == 6
    assert older.job.max_active_runs == (1000 if "max_active_runs" in keys else 1)
    assert len(older.job.gate) == 1 + ("notes" in keys)  # which keeps it from calling the run green
    assert Later.parse(older.to_json(), "the store") == lease.model_copy(update={"ending": True})


def test_a_record_has_the_next_version_only_while_it_uses_what_needs_that():
    lease = later()
    lease.remark = "quota"

    assert Later.parse(lease.to_json(), "the store") == lease.model_copy(update={"version": 9})
    with pytest.raises(RecordError, match="format 9, from a newer Mayfly"):
        Lease.parse(lease.to_json(), "the store")

    lease = Later.parse(lease.to_json(), "the store")
    lease.remark = ""
    assert Lease.parse(lease.to_json(), "the store").version == 6


def test_an_addition_inside_a_list_or_a_dict_is_stored_only_where_it_is_used():
    class Item(BaseModel):
        size: int = 0

    class Box(Record):
        additions = (
            NewField(path="rows.*.size", default=0, version=1),
            NewField(path="named.*.size", default=0, version=2),
        )
        rows: list[Item] | None = None
        named: dict[str, Item] = {}

    def stored(**fields):
        return json.loads(Box(**fields).to_json())

    assert stored(rows=[Item(), Item(size=1)]) == {"version": 1, "rows": [{}, {"size": 1}], "named": {}}
    assert stored(named={"a.b": Item(size=1)}) == {"version": 2, "rows": None, "named": {"a.b": {"size": 1}}}


def test_a_lease_whose_newer_key_is_damaged_is_reported():
    data = json.loads(later(priority=2).to_json())
    data["origin"]["overrides"]["newer:priority"] = "{"

    with pytest.raises(RecordError, match="damaged"):
        Later.parse(json.dumps(data), "the store")
