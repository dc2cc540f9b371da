"""Registers Mayfly's page with Airflow. Every task loads this module, so it imports the page only in the API server."""

import logging
from typing import Any
from urllib.parse import urlsplit

from airflow.configuration import conf
from airflow.plugins_manager import AirflowPlugin

from mayfly.names import RUN_TAB

AIRFLOW_PATH = urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")
PAGE_PATH = f"{AIRFLOW_PATH}/mayfly"


async def _page(scope: Any, receive: Any, send: Any) -> None:
    from mayfly.ui.app import app

    await app(scope, receive, send)


def _prepare_the_page(server: Any) -> Any:
    """Builds a middleware. Only a starting API server does so, which is the moment to prepare the page."""
    if conf.getboolean("scheduler", "use_job_schedule"):  # else it only serves `mayfly run`, which must start soon
        try:
            from mayfly.ui.startup import prepare

            return prepare(server)
        except Exception:  # the first request shows it again, and Airflow itself must start
            logging.getLogger(__name__).exception("Mayfly's page could not be prepared.")
    return server


def _view(destination: str, route: str, path: str) -> dict[str, str]:
    return {"name": "Mayfly", "destination": destination, "url_route": route, "href": PAGE_PATH + path}


class PagePlugin(AirflowPlugin):
    """Mounts the page in Airflow's API server, and adds it to the navigation and to the tabs of DAGs and runs."""

    name = "mayfly_page"
    fastapi_apps = [{"name": "Mayfly", "app": _page, "url_prefix": "/mayfly"}]
    fastapi_root_middlewares = [{"name": "Mayfly", "middleware": _prepare_the_page}]
    external_views = [
        _view("nav", "mayfly", "/") | {"icon": f"{PAGE_PATH}/static/icon.svg"},
        _view("dag", "mayfly-job", "/jobs/{DAG_ID}"),
        _view("dag_run", RUN_TAB, "/jobs/{DAG_ID}/runs/{RUN_ID}"),
    ]
