"""Prepares a starting API server, so that neither the page's first answer nor a garbage collection is slow."""

import gc
import importlib

from starlette.types import ASGIApp, Receive, Scope, Send

from mayfly.ui import history
from mayfly.ui.plugin import AIRFLOW_PATH
from mayfly.ui.rendering import compile_templates


def prepare(server: ASGIApp) -> ASGIApp:
    """Does what the first request would otherwise wait for, starts to read the history, and wraps the server."""
    importlib.import_module("mayfly.ui.app")
    compile_templates()
    # A long history sets off full garbage collections, and each would stall an answer to walk Airflow's modules.
    gc.freeze()
    history.past()
    return FreezeAfterFirstTask(server)


class FreezeAfterFirstTask:
    """A middleware that hides the Execution API from the garbage collector. Airflow builds it for the first task."""

    def __init__(self, server: ASGIApp) -> None:
        self._server, self._has_frozen = server, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_from_a_task = scope.get("path", "").removeprefix(AIRFLOW_PATH).startswith("/execution/")
        await self._server(scope, receive, send)
        if is_from_a_task and not self._has_frozen:
            self._has_frozen = True  # only once, since the garbage of that moment is never collected
            gc.freeze()
