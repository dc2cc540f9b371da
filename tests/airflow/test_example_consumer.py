"""The example DAG that takes up each published model, fed with the events of real runs' records."""

import runpy
from types import SimpleNamespace

import pytest
from airflow import sdk

from mayfly.lifecycle import publishing
from tests.support import CHECKOUT
from tests.support.month import Month

pytestmark = pytest.mark.integration

GATE = {"metric": "accuracy", "min": 0.5}


def test_it_skips_a_waived_gate_and_an_old_event_but_follows_a_promotion(tmp_path, monkeypatch):
    month, variables, events = Month(tmp_path), {}, []
    in_memory = SimpleNamespace(
        get=lambda name, **_: variables.get(name), set=lambda name, value, **_: variables.update({name: value})
    )
    monkeypatch.setattr(sdk, "Variable", in_memory)
    monkeypatch.setattr(sdk, "get_current_context", lambda: {"triggering_asset_events": {"job": events}})
    dag = runpy.run_path(CHECKOUT / "dags/mayfly_promote.py")["mayfly_promote"]()

    def model_after(extra):
        events[:] = [SimpleNamespace(extra=extra)]
        dag.task_dict["promote"].python_callable()
        return variables["model_job"]["run"]

    old, new = month.run(gate=GATE), month.run(gate=GATE)
    waived = month.run(gate=GATE, accuracy=0.1, overrides={"gate": ""})
    waived.origin.gate_waived = True  # as the lease task finds

    assert [model_after(publishing.result_of(each)) for each in (old, new, waived, old)] == [old.run, *[new.run] * 3]
    assert [model_after(publishing.promote(each, "admin")) for each in (old, waived)] == [old.run, waived.run]
