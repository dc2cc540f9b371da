"""`mayfly promote`: makes a run its job's latest, and announces it."""

import os

from mayfly import settings
from mayfly.cli.live import connections_of, runs_of
from mayfly.cli.running_airflow import running_airflow
from mayfly.cli.terminal import say
from mayfly.errors import BadInputError
from mayfly.job.values import is_valid_name
from mayfly.lifecycle import publishing
from mayfly.state.leases import LeaseStore


def promote(run: str) -> None:
    api = running_airflow()
    if api and os.environ.get("MAYFLY_AIRFLOW_URL"):  # whose state and storage this machine may not reach
        if (message := api.promote(run)) is None:
            raise BadInputError(f"Airflow at {api.url} has no run {run} that you may see.")
        say(message)
        return
    if not (is_valid_name(run) and (lease := LeaseStore().find(run))):
        newest = next((each.run for each in reversed(runs_of(run)) if each.outcome == "success"), "RUN")
        raise BadInputError(f"{run} is a job. Name one of its runs, as in: mayfly promote {newest}")
    with connections_of(lease):
        event = publishing.promote(lease, settings.user())
    say(f"{run} is now the latest run of {lease.job.name}.")
    asset = publishing.asset_of(lease)
    if api and api.emit(asset, event):
        say(f"{asset} has got an event.")
    else:
        say(
            f"No running Airflow has {asset}, so no DAG was told. For that, promote it again while `mayfly ui` runs, "
            "with MAYFLY_AIRFLOW_URL set, or on Mayfly's page.",
            "yellow",
        )
