"""
Makes the standalone Airflow's API write its audit log in a thread.

Airflow commits that entry on its event loop. SQLite has one writer at a time, so the loop may then wait for a request
that needs the loop to commit. The whole API stands still until the wait times out, and the tasks that it serves fail.
"""

import asyncio
from collections.abc import Callable, Coroutine
from functools import cache, wraps
from typing import Any

Dependency = Callable[..., Coroutine[Any, Any, None]]


@cache
def move_off_the_event_loop() -> None:
    """Replaces Airflow's `action_logging`. Call it before the API's routes are imported."""
    from airflow.api_fastapi.logging import decorators

    usual = decorators.action_logging

    def action_logging(event: str | None = None) -> Dependency:
        return _in_a_thread(usual(event))

    decorators.action_logging = action_logging


def _in_a_thread(log_action: Dependency) -> Dependency:
    @wraps(log_action)
    async def dependency(request: Any, **others: Any) -> None:
        await request.body()  # which the request then keeps, since only this loop can receive it
        await asyncio.to_thread(asyncio.run, log_action(request=request, **others))

    return dependency
