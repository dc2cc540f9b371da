"""The routes of Mayfly's page. The whole app requires Airflow's login, so no route can be added without it."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from airflow.api_fastapi.core_api.security import get_user
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Query, Request
from fastapi.responses import FileResponse, JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException as AnyHttpError

from mayfly.airflow.connections import in_airflow
from mayfly.causes import Cause
from mayfly.errors import BadInputError, MayflyError, Reason, StorageError
from mayfly.lease import Lease
from mayfly.lifecycle import publishing
from mayfly.lifecycle.pipeline import results
from mayfly.lifecycle.pruned import require_files
from mayfly.lifecycle.request import RunRequestFile
from mayfly.lifecycle.step.metrics import metrics_of
from mayfly.lifecycle.step.telemetry import digests_of
from mayfly.lifecycle.step_summary import summaries_of
from mayfly.lifecycle.usage import usage_of
from mayfly.names import RunKey
from mayfly.state import programs
from mayfly.state.leases import LeaseStore
from mayfly.storage.run_storage import RunStorage, layout_of
from mayfly.ui import comparing, dag_runs, steps, stored
from mayfly.ui.charts import Plot
from mayfly.ui.jobs import LiveRun, Overview
from mayfly.ui.rendering import HEADERS, render
from mayfly.ui.steps import ChosenLease
from mayfly.ui.telemetry import Charts
from mayfly.ui.timeline import timeline
from mayfly.ui.viewer import CurrentViewer, Viewer, require
from mayfly.usage import PARTS

app = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(get_user)])

_STATIC = {path.name: path for path in Path(__file__).with_name("static").iterdir()}


@app.get("/")
def overview(viewer: CurrentViewer) -> Response:
    return render("overview", viewer=viewer, overview=Overview(viewer))


@app.get("/jobs/{dag_id}")
def job(
    viewer: CurrentViewer, dag_id: str, group: str = "", metric: str = "", page: Annotated[int, Query(ge=1)] = 1
) -> Response:
    require(viewer.may_see(dag_id), f"see the runs of {dag_id}")
    if not (found := Overview(viewer, dag_id)).jobs:
        return render("notice", title=f"{dag_id} is not a Mayfly job", text="", is_live=not found.past.is_current)
    history = next((each for each in found.jobs if each.group == group), found.jobs[0])
    bar = history.metrics.get(metric) or history.main_metric
    return render("job", viewer=viewer, overview=found, job=history, bar=bar, page=page)


@app.get("/jobs/{dag_id}/runs/{dag_run_id:path}")
def airflow_run(
    viewer: CurrentViewer, dag_id: str, dag_run_id: str, group: str | None = None, map_index: int = -1
) -> Response:
    """Shows the run that belongs to a DAG run or to one of its groups, or why there is none. It lists several."""
    require(viewer.may_see(dag_id), f"see the runs of {dag_id}")
    if not (dag_run := dag_runs.find(dag_id, dag_run_id)):
        raise HTTPException(404, f"{dag_id} has no run {dag_run_id}.")
    keys = dag_runs.keys_in(dag_id, dag_run_id) if group is None else [RunKey(dag_id, dag_run_id, group, map_index)]
    if keys[1:]:
        found = Overview(viewer, dag_id)
        newest = {line.key: line for each in found.jobs for line in reversed(each.lines)}
        return render("dag_run", viewer=viewer, overview=found, lines={key: newest.get(key) for key in keys})
    key = keys[0] if keys else RunKey(dag_id, dag_run_id)
    lease = LeaseStore().current_and_next_run(key, dag_run.due)[0]
    refusals = [each for each in dag_runs.refusals(dag_id, dag_run_id) if each.key == key]
    if lease and not (refusals and lease.ended and lease.ended.timestamp() < refusals[0].started):
        return _run_page(viewer, lease)
    if refusals:
        return render("notice", title="Refused before anything was created", text=refusals[0].cause, is_live=False)
    if not keys and dag_id not in dag_runs.schedules():
        return render("notice", title=f"{dag_id} is not a Mayfly job", text="", is_live=False)
    is_live = dag_run.state in {"queued", "running"}
    title = "This run has created nothing yet" if is_live else "This run ended before anything was created"
    return render("notice", title=title, text="", is_live=is_live)


@app.get("/runs/{run}")
def run(viewer: CurrentViewer, lease: ChosenLease) -> Response:
    return _run_page(viewer, lease)


@app.get("/runs/{run}/trials")
def trials(viewer: CurrentViewer, run: str, step: str) -> Response:
    lease = viewer.lease(run)
    if step not in lease.steps or not (count := lease.job.step_named(step).trial_count):
        raise HTTPException(404, f"{run} has no such sweep.")
    drawn = steps.trials_to_draw(lease, step)
    overlays, problems = steps.overlays(drawn)
    return render("trials", labels=[each.label for each in drawn], count=count, overlays=overlays, problems=problems)


@app.get("/runs/{run}/curves")
def curves(lease: ChosenLease) -> Response:
    lease = results.most_telling(lease) if lease.steps else lease
    with _connections_of(lease):
        if not (metrics := metrics_of(lease, RunStorage(lease))).curves:
            require_files(lease)
    bounds: dict[str, list[float]] = {}
    for gate in lease.job.gate:
        bounds.setdefault(gate.metric, []).extend(gate.fixed_bounds)
    shown = metrics.curves_to_show(bounds)
    plots = {name: (curve, Plot(curve.points, bounds.get(name, []))) for name, curve in shown.items()}
    return render("curves", lease=lease, plots=plots, warnings=metrics.warnings)


@app.get("/runs/{run}/usage")
def usage(lease: ChosenLease, rank: int | None = None) -> Response:
    if rank is not None and not 0 <= rank < lease.job.num_nodes:
        raise HTTPException(404, f"{lease.step_key.title} has no rank {rank}.")
    with _connections_of(lease):
        digests, absence = digests_of(lease), None
        try:
            if not digests:
                require_files(lease)
        except StorageError as error:  # the lease still has the costs
            absence = str(error)
        found = lease.step.usage or usage_of(lease, digests)
    drawn = Charts(lease, digests, rank)
    return render(
        "usage", lease=lease, usage=found, absence=absence, drawn=drawn, labels=PARTS, most_ranks=steps.MOST_CURVES
    )


@app.get("/runs/{run}/log")
def log(viewer: CurrentViewer, lease: ChosenLease, attempt: int = 1, rank: int = 0, whole: bool = False) -> Response:
    key = lease.step_key
    require(viewer.may_read_logs(lease.owner.dag_id), "read this job's logs")
    if not (1 <= attempt <= lease.step.attempt and 0 <= rank < lease.job.num_nodes):
        raise HTTPException(404, f"{key.title} has no rank {rank} in an attempt {attempt}.")
    with _connections_of(lease):
        if not whole:
            if not (tail := stored.tail_of(lease, attempt, rank)):
                require_files(lease)
            return render("log", lease=lease, attempt=attempt, rank=rank, tail=tail)
        if not (found := stored.log_of(lease, attempt, rank)):
            raise HTTPException(404, f"This log is not in storage. Try `mayfly logs {key.arguments} --rank {rank}`.")
    return _download(found[1], f"{lease.key.replace('~', '-')}-attempt-{attempt}-rank-{rank}.log")


@app.get("/runs/{run}/artifacts")
def artifacts(viewer: CurrentViewer, lease: ChosenLease, path: str | None = None) -> Response:
    # They are fetched with Airflow's credentials, so seeing a job's runs is not enough.
    require(path is None or viewer.may_change(lease.owner.dag_id), "download this job's artifacts")
    with _connections_of(lease):
        require_files(lease)
        listed = stored.artifacts_of(lease) if lease.step.manifest_sha256 else None
        if path is None:
            return render("artifacts", viewer=viewer, lease=lease, files=listed, layout=layout_of(lease))
        if not (artifact := next((each for each in listed or () if each.path == path), None)):
            raise HTTPException(404, f"{lease.step_key.title} has no artifact {path}.")
        return _download(stored.content_of(lease, artifact), path.rpartition("/")[2], artifact.size)


for _path, _route in comparing.ROUTES.items():
    app.get(_path)(_route)


@app.get("/queued")
def queued(viewer: CurrentViewer) -> list[dict[str, str]]:
    shown = dag_runs.queued(viewer.may_see)
    return [{"run": each.run, "job": each.key.dag_id, "due": each.due.isoformat()} for each in shown]


def _named_run(run: Annotated[str, Body(embed=True)], x_mayfly: Annotated[str | None, Header()] = None) -> str:
    if not x_mayfly:  # another site's form cannot set a header
        raise HTTPException(403, "This takes the header X-Mayfly.")
    return run


NamedRun = Annotated[str, Depends(_named_run)]


@app.post("/promote")
def promote(viewer: CurrentViewer, run: NamedRun) -> dict[str, str]:
    lease = viewer.lease(run)
    require(viewer.may_change(lease.owner.dag_id), "promote this job's runs")
    try:
        with _connections_of(lease):
            event = publishing.promote(lease, viewer.name)
    except (BadInputError, StorageError) as error:
        raise HTTPException(400, str(error)) from None
    asset = publishing.asset_of(lease)
    told = f"{asset} has got an event" if dag_runs.emit(asset, event) else f"Airflow has no {asset} any more"
    return {"message": f"It is now the latest run of {lease.job.name}, and {told}."}


@app.post("/cancel")
def cancel(viewer: CurrentViewer, run: NamedRun) -> dict[str, str]:
    waiting = next((each for each in dag_runs.queued(viewer.may_see) if each.run == run), None)
    if waiting:
        require(viewer.may_change(waiting.key.dag_id), "cancel this job's runs")
        if not dag_runs.cancel_queued(waiting.key):
            raise HTTPException(400, "It has just started. Cancel it again in a moment.")
        return {"message": "It is cancelled, and had created nothing."}
    lease = viewer.lease(run)
    require(viewer.may_change(lease.owner.dag_id), "cancel this job's runs")
    return {"message": _cancel(lease, f"cancelled in Airflow by {viewer.name}.")}


@app.get("/static/{name}")
def static(name: str) -> Response:
    if name not in _STATIC:
        raise HTTPException(404, f"There is no {name}.")
    return FileResponse(_STATIC[name], headers={"Cache-Control": "private, no-cache"})


@app.exception_handler(AnyHttpError)
@app.exception_handler(MayflyError)
def explain(request: Request, error: Exception) -> Response:
    """Shows an error as a page, or as JSON if the request is not a GET."""
    status, text = (error.status_code, error.detail) if isinstance(error, AnyHttpError) else (503, str(error))
    if request.method != "GET":
        return JSONResponse({"message": text}, status)
    title = {400: "This cannot be done", 401: "Log in to Airflow first", 403: "Not allowed", 404: "Not found"}.get(
        status, "This cannot be shown"
    )
    return render("notice", status, title=title, text=text, is_live=status == 503)


def _run_page(viewer: Viewer, lease: Lease) -> Response:
    alive, rank = LiveRun.of(lease), lease.failed_rank
    own: dict[str, Any] = {"steps": summaries_of(lease), "spans": timeline(lease), "first_rank": rank}
    return render("run", viewer=viewer, lease=lease, alive=alive, **own)


def _cancel(lease: Lease, why: str) -> str:
    """Cancels a run, through its DAG if that can still tear it down. Returns a message on what happens next."""
    if lease.closed:
        return "The run has ended already."
    if not dag_runs.will_tear_down(lease.owner.dag_id, lease.owner.dag_run_id):
        from mayfly.lifecycle.run.terminate import begin_termination, stop_training  # not at the top: it imports Pulumi

        with _connections_of(lease):
            begin_termination(lease.run, Cause(reason=Reason.CANCELLED, text=why))
            stops = "Training stops now." if stop_training(lease.run) else "Its ranks could not be reached from here."
        return f"{stops} Its DAG is paused or has ended, so the reaper's next sweep saves and destroys the rest."
    if not LeaseStore().request_cancel(lease.run, why):
        return "Only the clean-up is left, and is under way."
    if not programs.is_being_created(lease.clusters):
        dag_runs.mark_failed(lease.owner.key)
    return "Cancelling: the work is saved, and then the cluster is destroyed."


def _connections_of(lease: Lease) -> AbstractContextManager[None]:
    return in_airflow(RunRequestFile.of(lease))


def _download(pieces: Iterator[bytes], name: str, size: int | None = None) -> Response:
    first = next(pieces, b"")  # so that a failure can still be explained
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}
    headers |= {} if size is None else {"Content-Length": str(size)}
    return StreamingResponse(itertools.chain([first], pieces), 200, HEADERS | headers, "application/octet-stream")
