"""The routes that compare runs."""

from collections.abc import Callable
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends, HTTPException, Query
from fastapi.responses import Response

from mayfly.airflow.connections import in_airflow
from mayfly.lease import Lease
from mayfly.lifecycle.comparison import Workdirs, compare
from mayfly.lifecycle.pipeline import results
from mayfly.lifecycle.request import RunRequestFile
from mayfly.ui import steps
from mayfly.ui.rendering import render
from mayfly.ui.viewer import CurrentViewer, require


def _ticked(viewer: CurrentViewer, run: Annotated[list[str] | None, Query()] = None) -> list[Lease]:
    """Returns the runs that the address names, the oldest first."""
    if not 2 <= len(names := set(run or ())) <= steps.MOST_CURVES:
        raise HTTPException(400, f"Tick 2 to {steps.MOST_CURVES} runs to compare them.")
    return sorted(map(viewer.lease, names), key=lambda lease: lease.created)


Ticked = Annotated[list[Lease], Depends(_ticked)]


def comparison(leases: Ticked) -> Response:
    query, files_differ = urlencode([("run", each.run) for each in leases]), Workdirs.differ(leases[0], leases[-1])
    return render("compare", leases=leases, sections=compare(leases), query=query, files_differ=files_differ)


def curves(leases: Ticked) -> Response:
    drawn = [results.most_telling(each) if each.steps else each for each in leases]
    overlays, problems = steps.overlays(drawn)
    labels = [each.step_key.title for each in drawn]
    return render("trials", labels=labels, count=len(drawn), overlays=overlays, problems=problems)


def files(viewer: CurrentViewer, leases: Ticked) -> Response:
    workdirs = []
    for lease in (leases[0], leases[-1]):
        require(viewer.may_change(lease.owner.dag_id), "read this job's code")  # as for its artifacts
        with in_airflow(RunRequestFile.of(lease)):
            workdirs.append(Workdirs(lease))
    return render("files", leases=leases, changes=workdirs[0].changes_to(workdirs[1]))


ROUTES: dict[str, Callable[..., Response]] = {
    "/compare": comparison,
    "/compare/curves": curves,
    "/compare/files": files,
}
