"""
The cases of the fault matrix. `make fault-page` writes them into the tables of docs/internals/faults.md.

A row is a fault of matrix.py or lasting.py. A column is the task that it strikes, after the target unless that is
`local`. A cell is the run's expected outcome, or None for a case that is not run.
"""

from dataclasses import dataclass

import pytest

SUCCEEDED, FAILED = "succeeded", "failed"


def reaped(outcome):
    """Only the reaper ends the run."""
    return f"{outcome}, reaper"


def waits(outcome):
    """The run has created nothing yet, so the reaper spares it."""
    return f"{outcome}, waits"


def confirmed(outcome):
    """The run stays open until a person has confirmed that nothing is left."""
    return f"{outcome}, confirmed"


def told(outcome):
    """A task's log names the fault, and the cluster may stay for as long as the fault does."""
    return f"{outcome}, told"


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: dict[str, list[str | None]]

    def parameters(self):
        """Pytest's parameters `fault`, `target`, `task` and `expected`."""
        return [
            pytest.param(fault, *["local", *column.split()][-2:], expected, id=f"{column}: {fault}")
            for fault, cells in self.rows.items()
            for column, expected in zip(self.columns, cells, strict=True)
            if expected
        ]


ON_LOCAL = Table(
    ["lease", "provision", "train", "collect", "destroy"],
    {
        "SIGTERM of the task": [FAILED, FAILED, FAILED, SUCCEEDED, SUCCEEDED],
        "SIGKILL of the task": [FAILED, FAILED, SUCCEEDED, SUCCEEDED, SUCCEEDED],
        "SIGKILL of the triggerer": [None, None, SUCCEEDED, None, None],
        "SIGKILL of the Pulumi CLI": [None, FAILED, None, None, SUCCEEDED],
        "SIGKILL of Pulumi's plugin": [None, FAILED, None, None, SUCCEEDED],
        "SIGKILL of all of Airflow": [
            reaped(FAILED),
            reaped(FAILED),
            reaped(SUCCEEDED),
            reaped(SUCCEEDED),
            reaped(SUCCEEDED),
        ],
        "The run is marked failed": [FAILED, FAILED, FAILED, SUCCEEDED, SUCCEEDED],
        "The run is marked success": [FAILED, FAILED, FAILED, SUCCEEDED, SUCCEEDED],
        "The DAG is paused": [
            waits(SUCCEEDED),
            reaped(FAILED),
            reaped(SUCCEEDED),
            reaped(SUCCEEDED),
            reaped(SUCCEEDED),
        ],
        "The job file is broken": [SUCCEEDED, SUCCEEDED, SUCCEEDED, SUCCEEDED, SUCCEEDED],
        "The job file is deleted": [SUCCEEDED, SUCCEEDED, SUCCEEDED, SUCCEEDED, SUCCEEDED],
        "The task is cleared": [SUCCEEDED, SUCCEEDED, SUCCEEDED, SUCCEEDED, SUCCEEDED],
        "The whole run is cleared": [None, SUCCEEDED, SUCCEEDED, None, None],
    },
)

ON_CLOUDS = Table(
    ["gke provision", "aks provision", "gke destroy", "aks destroy"],
    {
        "SIGKILL of the task": [FAILED, FAILED, None, None],
        "SIGKILL of the Pulumi CLI": [FAILED, FAILED, SUCCEEDED, SUCCEEDED],
        "SIGKILL of Pulumi's plugin": [FAILED, FAILED, None, None],
        "SIGKILL of all of Airflow": [reaped(FAILED), reaped(FAILED), None, None],
        "The cloud fails a create that it accepted": [FAILED, FAILED, None, None],
        "The cloud is down until the task has given up": [None, None, reaped(FAILED), reaped(FAILED)],
    },
)

ON_AZUREML = Table(
    ["azureml provision", "azureml train", "azureml collect", "azureml destroy"],
    {
        "SIGTERM of the task": [FAILED, FAILED, SUCCEEDED, SUCCEEDED],
        "SIGKILL of the task": [FAILED, SUCCEEDED, SUCCEEDED, SUCCEEDED],
        "SIGKILL of the triggerer": [None, SUCCEEDED, None, None],
        "SIGKILL of the Pulumi CLI": [FAILED, None, None, None],
        "SIGKILL of Pulumi's plugin": [FAILED, None, None, None],
        "SIGKILL of all of Airflow": [reaped(FAILED), reaped(SUCCEEDED), reaped(SUCCEEDED), reaped(SUCCEEDED)],
        "The run is marked failed": [None, FAILED, None, None],
        "The task is cleared": [None, SUCCEEDED, None, None],
        "The cloud fails a create that it accepted": [FAILED, None, None, None],
    },
)

ON_PULUMI = Table(
    ["pulumi provision", "pulumi train", "pulumi collect", "pulumi destroy"],
    {
        "SIGTERM of the task": [FAILED, FAILED, SUCCEEDED, SUCCEEDED],
        "SIGKILL of the task": [confirmed(FAILED), SUCCEEDED, SUCCEEDED, SUCCEEDED],
        "SIGKILL of the triggerer": [None, SUCCEEDED, None, None],
        "SIGKILL of the Pulumi CLI": [confirmed(FAILED), None, None, SUCCEEDED],
        "SIGKILL of Pulumi's plugin": [confirmed(FAILED), None, None, SUCCEEDED],
        "SIGKILL of all of Airflow": [confirmed(FAILED), reaped(SUCCEEDED), None, reaped(SUCCEEDED)],
        "The run is cancelled on Mayfly's page": [FAILED, None, None, None],
        "The run is marked failed": [confirmed(FAILED), FAILED, None, None],
        "The job file is deleted": [SUCCEEDED, None, None, None],
        "The task is cleared": [confirmed(FAILED), SUCCEEDED, None, None],
        "The cloud fails a create that it accepted": [FAILED, None, None, None],
    },
)

IN_STEPS = Table(
    ["second", "sweep"],
    {
        "SIGTERM of the task": [SUCCEEDED, SUCCEEDED],
        "SIGKILL of the task": [SUCCEEDED, SUCCEEDED],
        "SIGKILL of the triggerer": [None, SUCCEEDED],
        "SIGKILL of all of Airflow": [reaped(FAILED), reaped(FAILED)],
        "The run is marked failed": [FAILED, FAILED],
        "One trial is marked failed": [None, SUCCEEDED],
        "The DAG is paused": [None, reaped(FAILED)],
        "The job file is deleted": [SUCCEEDED, SUCCEEDED],
        "The task is cleared": [SUCCEEDED, SUCCEEDED],
    },
)

DISKS_AND_SILENCE = Table(
    ["provision", "train", "collect", "destroy"],
    {
        "The state is full": [FAILED, SUCCEEDED, SUCCEEDED, SUCCEEDED],
        "The state is read-only": [FAILED, SUCCEEDED, SUCCEEDED, SUCCEEDED],
        "The state hangs": [None, told(SUCCEEDED), told(SUCCEEDED), SUCCEEDED],
        "The storage folder is full": [None, FAILED, None, None],
        "The storage folder is read-only": [None, FAILED, FAILED, None],
        "The storage folder hangs for Airflow": [None, FAILED, None, None],
        "The temporary folder is full": [None, SUCCEEDED, None, SUCCEEDED],
        "The temporary folder is read-only": [None, SUCCEEDED, None, SUCCEEDED],
        "The bucket never answers": [None, FAILED, FAILED, None],
        "The cluster's API hangs": [None, told(SUCCEEDED), None, None],
        "The Pulumi CLI hangs": [told(SUCCEEDED), None, None, SUCCEEDED],
    },
)

SILENT_CLOUD = Table(
    ["gke destroy", "aks destroy"],
    {
        "The cloud never answers": [told(SUCCEEDED), told(SUCCEEDED)],
    },
)
