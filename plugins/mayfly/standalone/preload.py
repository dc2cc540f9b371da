"""
Imports Airflow's slow modules once, in the supervisor.

Every service and task is a fork of the supervisor, and so starts without the seconds that these imports take.
"""

import gc
import importlib
from contextlib import suppress

FOR_ALL = ("airflow.api_fastapi.execution_api.routes",)
FOR_THE_API = ("airflow.api_fastapi.core_api.routes.public", "airflow.api_fastapi.core_api.routes.ui")
FOR_TASKS = (
    *("mayfly.airflow.dags", "mayfly.airflow.step_trigger", "mayfly.lifecycle.pipeline.advance"),
    *(f"mayfly.lifecycle.run.{name}" for name in ("start", "resume", "keep", "verdict")),
    *(f"mayfly.lifecycle.step.{name}" for name in ("reconcile", "collect")),
    *("airflow.dag_processing.manager", "airflow.jobs.triggerer_job_runner"),
)


def collect_garbage_less_often() -> None:
    """Raises the garbage collector's threshold. At the default of 700, it takes a third of Airflow's import time."""
    gc.set_threshold(50_000)


def load(*modules: str) -> None:
    for module in modules:
        with suppress(ModuleNotFoundError):  # a later Airflow may have moved it, which only costs time
            importlib.import_module(module)
    gc.freeze()  # so that the forks go on sharing these pages
