"""
The `destroy` task: deletes the run's cluster, and confirms that it is gone.

The work is in `mayfly.lifecycle.cluster.destroy`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException

from mayfly import alerts
from mayfly.airflow.operators.cluster import ClusterOperator
from mayfly.airflow.task_context import (
    cleaning_up,
    warn_of_a_failed_try,
)
from mayfly.causes import describe
from mayfly.errors import MayflyError, StoppedError, UnconfirmedError
from mayfly.lifecycle import phases


class DestroyOperator(ClusterOperator):
    """Destroys the cluster, after saving any files that `collect` skipped and waiting out the run's `keep` time."""

    def operate(self, context: Context) -> None:
        from mayfly.lifecycle.cluster.destroy import destroy
        from mayfly.lifecycle.run import keep
        from mayfly.lifecycle.step.collect import collect_if_skipped

        try:
            with cleaning_up(context, after="collect") as run:
                collect_if_skipped(run, self.raise_if_stopped, partial(alerts.notify_no_room, run))
                keep.wait_for_keep_expiry(run, self.raise_if_stopped)
                with _alerting(run, context), phases.recorded(run, "destroy"):
                    destroy(run, self.engine)
        except UnconfirmedError as error:  # no retry could settle it
            raise AirflowFailException(str(error)) from None
        except MayflyError as error:
            warn_of_a_failed_try(context, self.retries, error)
            raise


@contextmanager
def _alerting(run: str, context: Context) -> Iterator[None]:
    """
    Sends an alert if the block fails on the task's second try or later.

    A first failure is often transient. But the last try may be hours away, and the cluster bills meanwhile.
    """
    try:
        yield
    except Exception as error:
        if context["ti"].try_number > 1 and not isinstance(error, StoppedError):
            alerts.notify_destroy_failed(run, describe(error))
        raise
