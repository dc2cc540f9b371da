"""The calls that the command line makes to Airflow's REST API."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import httpx
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from mayfly.errors import AirflowUnavailableError, MayflyError


class AirflowApi:
    def __init__(self, url: str, user: str, password: str) -> None:
        self.url = url
        self._login = {"username": user, "password": password}
        # A proxy from the environment has no business with loopback, nor with the password.
        self._http = httpx.Client(base_url=url, timeout=60, trust_env=False)

    def is_up(self) -> bool:
        try:
            return self._http.get("/api/v2/version").is_success
        except httpx.TransportError:
            return False

    def get(self, *path: str, **query: Any) -> Any:
        """None if there is no such thing."""
        return self.call("GET", *path, query=query)

    def trigger(self, dag_id: str, run_id: str, conf: Mapping[str, Any]) -> Any:
        body = {"dag_run_id": run_id, "logical_date": None, "conf": conf}
        return self.call("POST", "dags", dag_id, "dagRuns", body=body) or self.get("dags", dag_id, "dagRuns", run_id)

    def set_paused(self, dag_id: str, paused: bool) -> None:
        self.call("PATCH", "dags", dag_id, body={"is_paused": paused})

    def mark_failed(self, dag_id: str, run_id: str) -> None:
        self.call("PATCH", "dags", dag_id, "dagRuns", run_id, body={"state": "failed"})

    def delete_run(self, dag_id: str, run_id: str) -> None:
        """Does nothing to a run that has started."""
        self.call("DELETE", "dags", dag_id, "dagRuns", run_id)

    def parse_jobs_soon(self) -> None:
        """Any job's DAG leads to the loader's file. With none yet, the next regular parse has to do."""
        for dag in self.get("dags", tags="mayfly", exclude_stale=False, limit=1)["dags"]:
            self.call("PUT", "parseDagFile", dag["file_token"])

    @retry(
        retry=retry_if_exception_type(AirflowUnavailableError),
        stop=stop_after_delay(90),
        wait=wait_fixed(1),
        reraise=True,
    )
    def call(self, method: str, *path: str, body: Any = None, query: Mapping[str, Any] | None = None) -> Any:
        """A conflict also gives None: it means that an earlier try had got through."""
        route = "/api/v2/" + "/".join(quote(part, safe="~") for part in path)
        try:
            if "Authorization" not in self._http.headers:
                token = self._http.post("/auth/token", json=self._login).raise_for_status().json()["access_token"]
                self._http.headers["Authorization"] = f"Bearer {token}"
            reply = self._http.request(method, route, json=body, params=query)
        except httpx.HTTPError as error:
            raise AirflowUnavailableError(f"Airflow at {self.url} does not answer ({error}).") from error
        if reply.status_code in {401, 403} or reply.is_server_error:
            del self._http.headers["Authorization"]  # it may have expired
            raise AirflowUnavailableError(f"Airflow at {self.url} answers {reply.status_code} to {method} {route}.")
        if reply.status_code in {404, 409}:
            return None
        if reply.is_error:
            raise MayflyError(f"Airflow refused {method} {route}: {reply.text[:500]}")
        return reply.json() if reply.content else None
