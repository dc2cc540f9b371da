"""The links that Airflow shows beside a task: to the run on Mayfly's page, and to the cloud's console."""

from typing import Any

from airflow.sdk import BaseOperator, BaseOperatorLink, Context, conf
from airflow.sdk.types import TaskInstanceKey

from mayfly import names


def airflow_url() -> str | None:
    """Returns Airflow's base URL, or None if no absolute one is configured."""
    url = conf.get("api", "base_url", fallback="") or ""
    return url if "://" in url else None


class RunLink(BaseOperatorLink):
    """The link from a task to its run on Mayfly's page."""

    @property
    def name(self) -> str:
        return "Mayfly"

    def get_link(self, operator: BaseOperator, *, ti_key: TaskInstanceKey) -> str:
        return _address(operator, ti_key)

    def show_now(self, context: Context) -> None:
        """Publishes the link while the task runs. Airflow itself asks for it only when the task defers or ends."""
        ti = context["ti"]
        ti.xcom_push(self.xcom_key, _address(context["task"], ti))


def run_key_of(operator: object, ti: Any) -> names.RunKey:
    """Returns the key of a task's run."""
    index = None if getattr(operator, "is_a_trial", False) else ti.map_index
    return names.RunKey.of_task(ti.dag_id, ti.run_id, ti.task_id, index)


def _address(operator: object, ti: Any) -> str:
    return run_key_of(operator, ti).page(conf.get("api", "base_url", fallback="") or "")


class ConsoleLink(BaseOperatorLink):
    """The link to the gang's page in a target's console. Airflow asks for it whenever the task defers or ends."""

    @property
    def name(self) -> str:
        return "Job in the cloud"

    def get_link(self, operator: BaseOperator, *, ti_key: TaskInstanceKey) -> str:
        return getattr(operator, "page", None) or ""
