import asyncio
import gc

import pytest

from mayfly.ui import startup

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(("base", "prefix"), [("", ""), ("/airflow", "/airflow"), ("/airflow", "")])
def test_objects_are_frozen_once_after_the_first_answer_to_a_task(monkeypatch, base, prefix):
    events = []
    monkeypatch.setattr(startup, "AIRFLOW_PATH", base)
    monkeypatch.setattr(gc, "freeze", lambda: events.append("freeze"))

    async def server(scope, receive, send):
        events.append(scope.get("path"))

    middleware = startup.FreezeAfterFirstTask(server)
    page, task = f"{prefix}/mayfly/jobs/execution/runs/one", f"{prefix}/execution/health"

    for scope in ({"type": "lifespan"}, {"path": page}, {"path": task}, {"path": task}):
        asyncio.run(middleware(scope, None, None))

    assert events == [None, page, task, "freeze", task]
