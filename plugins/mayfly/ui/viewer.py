"""The user who is viewing the page, and what Airflow's permissions let them see and do."""

from typing import Annotated

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.base_auth_manager import ResourceMethod
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.configuration import conf
from airflow.models.dag import DagModel
from fastapi import Depends, HTTPException

from mayfly.job.values import is_valid_name
from mayfly.lease import Lease
from mayfly.state.leases import LeaseStore


class Viewer:
    """The logged-in user of one request. It caches the answers of Airflow's auth manager."""

    def __init__(self, user: GetUserDep) -> None:
        self._user = user
        self._answers: dict[tuple[object, ...], bool] = {}

    @property
    def name(self) -> str:
        return str(self._user.get_name())

    def may_see(self, dag_id: str) -> bool:
        return self._may("GET", DagAccessEntity.RUN, dag_id)

    def may_read_logs(self, dag_id: str) -> bool:
        return self._may("GET", DagAccessEntity.TASK_LOGS, dag_id)

    def may_change(self, dag_id: str) -> bool:
        return self._may("PUT", DagAccessEntity.RUN, dag_id)

    def lease(self, run: str) -> Lease:
        """Returns a run's lease. A run that the viewer may not see gives the same 404 as a missing one."""
        lease = LeaseStore().find(run) if is_valid_name(run) else None
        if lease is None or not self.may_see(lease.owner.dag_id):
            raise HTTPException(404, f"There is no run {run} that you may see.")
        return lease

    def _may(self, method: ResourceMethod, entity: DagAccessEntity, dag_id: str) -> bool:
        if (question := (method, entity, dag_id)) not in self._answers:
            team = DagModel.get_team_name(dag_id) if conf.getboolean("core", "multi_team", fallback=False) else None
            self._answers[question] = bool(dag_id) and get_auth_manager().is_authorized_dag(
                method=method, access_entity=entity, details=DagDetails(id=dag_id, team_name=team), user=self._user
            )
        return self._answers[question]


CurrentViewer = Annotated[Viewer, Depends(Viewer)]


def require(is_allowed: bool, what: str) -> None:
    if not is_allowed:
        raise HTTPException(403, f"Your role in Airflow may not {what}.")
