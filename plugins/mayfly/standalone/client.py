"""The client for the calls that the command line makes to Airflow's REST API."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import httpx
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from mayfly.errors import AirflowUnavailableError, BadInputError, MayflyError


class AirflowApi:
    """
    A client for the standalone Airflow or a remote one.

    It logs in when needed, and retries through short outages.

    :param is_remote: Whether a refused login is the user's mistake, which is not retried.
    """

    def __init__(
        self, url: str, user: str = "", password: str = "", *, token: str = "", is_remote: bool = False
    ) -> None:
        self.url, self._is_remote = url, is_remote
        self._login = None if token else {"username": user, "password": password}
        # Requests to loopback, and the password in them, must not go through a proxy from the environment.
        is_loopback = httpx.URL(url).host in {"127.0.0.1", "localhost", "::1"}
        self._http = httpx.Client(base_url=url, timeout=60, trust_env=not is_loopback)
        self._http.headers.update({"Authorization": f"Bearer {token}"} if token else {})

    def why_not_up(self) -> str | None:
        """Returns why no Airflow answers at the URL, or None if one does."""
        try:
            reply = self._http.get("/api/v2/version")
        except httpx.TransportError as error:
            return str(error) or type(error).__name__
        is_airflow = reply.is_success and "json" in reply.headers.get("content-type", "")
        return None if is_airflow else f"/api/v2/version gives no version, with status {reply.status_code}"

    def wake_the_task_api(self) -> None:
        """Warms up the API that tasks call. Airflow builds it on first use, which takes longer than a task waits."""
        with suppress(httpx.HTTPError):
            self._http.get("/execution/health")

    def get(self, *path: str, **query: Any) -> Any:
        """Returns the JSON at a path below /api/v2, or None if there is no such resource."""
        return self.call("GET", *path, query=query)

    def trigger(self, dag_id: str, run_id: str, conf: Mapping[str, Any]) -> Any:
        body = {"dag_run_id": run_id, "logical_date": None, "conf": conf}
        return self.call("POST", "dags", dag_id, "dagRuns", body=body) or self.get("dags", dag_id, "dagRuns", run_id)

    def set_paused(self, dag_id: str, paused: bool) -> None:
        self.call("PATCH", "dags", dag_id, body={"is_paused": paused})

    def mark_failed(self, dag_id: str, run_id: str) -> None:
        self.call("PATCH", "dags", dag_id, "dagRuns", run_id, body={"state": "failed"})

    def delete_run(self, dag_id: str, run_id: str) -> None:
        """Deletes a queued DAG run. It does nothing to one that has started."""
        self.call("DELETE", "dags", dag_id, "dagRuns", run_id)

    def parse_jobs_soon(self) -> None:
        """
        Asks Airflow to parse the jobs' DAG file next.

        That file is found through any job's DAG. If there is none yet, the next regular parse has to do.
        """
        for dag in self.get("dags", tags="mayfly", exclude_stale=False, limit=1)["dags"]:
            self.call("PUT", "parseDagFile", dag["file_token"])

    def call(self, method: str, *path: str, body: Any = None, query: Mapping[str, Any] | None = None) -> Any:
        """
        Sends a request to a path below /api/v2, and returns the JSON reply or None if there is no such resource.

        A conflict also gives None, since it means that an earlier try got through.
        """
        return self._request(method, "/api/v2/" + "/".join(quote(part, safe="~") for part in path), body, query)

    def cancel(self, run: str) -> str | None:
        """Cancels a run as the button on Mayfly's page does. Returns what happens next, or None without a lease."""
        answer = self._request("POST", "/mayfly/cancel", {"run": run}, None)
        return str(answer["message"]) if answer else None

    def promote(self, run: str) -> str | None:
        """Promotes a run as the button on Mayfly's page does. Returns a message, or None without a lease."""
        answer = self._request("POST", "/mayfly/promote", {"run": run}, None)
        return str(answer["message"]) if answer else None

    def queued_runs(self) -> list[dict[str, str]]:
        return list(self._request("GET", "/mayfly/queued", None, None) or ())

    def emit(self, uri: str, extra: Mapping[str, Any]) -> bool:
        """Gives an Asset an event. Returns False if Airflow has no such Asset."""
        ids = [
            each["id"]
            for each in self.get("assets", uri_prefix_pattern=uri, limit=100)["assets"]
            if each["uri"].rstrip("/") == uri
        ]
        return bool(ids and self.call("POST", "assets", "events", body={"asset_id": ids[0], "extra": extra}))

    @retry(
        retry=retry_if_exception_type(AirflowUnavailableError),
        stop=stop_after_delay(90),
        wait=wait_fixed(1),
        reraise=True,
    )
    def _request(self, method: str, route: str, body: Any, query: Mapping[str, Any] | None) -> Any:
        may_have_expired = self._login is not None and "Authorization" in self._http.headers
        try:
            if "Authorization" not in self._http.headers:
                self._log_in()
            reply = self._http.request(method, route, json=body, params=query, headers={"X-Mayfly": "1"})
        except httpx.HTTPError as error:
            raise AirflowUnavailableError(f"Airflow at {self.url} does not answer ({error}).") from error
        if reply.status_code in {401, 403} and self._is_remote and not may_have_expired:
            raise BadInputError(
                f"Airflow at {self.url} answers {reply.status_code} to {method} {route}. Check that the login or "
                "token is valid, and that its role may read and trigger this DAG."
            )
        if reply.status_code in {401, 403} and self._login:
            del self._http.headers["Authorization"]
        if reply.status_code in {401, 403, 429} or reply.is_server_error:
            raise AirflowUnavailableError(f"Airflow at {self.url} answers {reply.status_code} to {method} {route}.")
        if reply.status_code in {404, 405, 409}:
            return None
        if reply.is_error:
            kind = BadInputError if reply.status_code in {400, 422} else MayflyError
            if route.startswith("/mayfly/") and "json" in reply.headers.get("content-type", ""):
                raise kind(reply.json().get("message") or reply.text[:500])
            raise kind(f"Airflow refused {method} {route}: {reply.text[:500]}")
        return reply.json() if reply.content else None

    def _log_in(self) -> None:
        reply = self._http.post("/auth/token", json=self._login)
        if self._is_remote and reply.is_client_error and reply.status_code != 429:
            raise BadInputError(
                f"Airflow at {self.url} refuses the login ({reply.status_code}). Check MAYFLY_AIRFLOW_USER and "
                "MAYFLY_AIRFLOW_PASSWORD, or set MAYFLY_AIRFLOW_TOKEN."
            )
        self._http.headers["Authorization"] = f"Bearer {reply.raise_for_status().json()['access_token']}"
