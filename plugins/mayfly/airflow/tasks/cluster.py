"""provision and destroy: Pulumi operators whose stack comes from the lease."""

import logging
from typing import TYPE_CHECKING

from airflow.sdk import Context

from mayfly.airflow.stoppable import EngineOperator
from mayfly.airflow.tasks.common import current_run, final_when_explained, warn_of_a_failed_try, with_connections
from mayfly.errors import MayflyError, StateError, StoppedError
from mayfly.lifecycle import keeping, phases
from mayfly.lifecycle.collecting import collect_patiently
from mayfly.state.leases import LeaseStore

if TYPE_CHECKING:
    from mayfly.stacks import Engine

log = logging.getLogger(__name__)


class ClusterOperator(EngineOperator):
    """Pulumi is imported inside the methods, since parsing a DAG must not import it."""

    def create_engine(self) -> "Engine":
        from mayfly.state.stacks import new_engine

        return new_engine()


class ProvisionOperator(ClusterOperator):
    def operate(self, context: Context) -> None:
        from mayfly.lifecycle import provisioning

        run = current_run(context)
        with with_connections(context), final_when_explained(), phases.recorded(run, "provision"):
            provisioning.provision(run, self.engine)
            self.raise_if_stopped()


class DestroyOperator(ClusterOperator):
    def operate(self, context: Context) -> None:
        from mayfly.lifecycle import removal

        try:
            with with_connections(context):
                run = current_run(context)
                self._collect_if_nobody_has(run)
                keeping.wait(run, self.raise_if_stopped)
                with phases.recorded(run, "destroy"):
                    removal.destroy(run, self.engine)
        except MayflyError as error:
            warn_of_a_failed_try(context, self.retries, error)
            raise

    def _collect_if_nobody_has(self, run: str) -> None:
        """That task may have been marked by hand, or have used up its retries while the state was down."""
        lease = LeaseStore().get(run)
        was_tried = "collect" in lease.phases and lease.phases["collect"].ended
        if lease.ready_cluster and "train" in lease.phases and not was_tried and not lease.taken_over:
            try:
                collect_patiently(run, self.raise_if_stopped)
            except (StateError, StoppedError):
                raise
            except Exception as error:
                log.warning("Not all the work was saved: %s", phases.describe(error))
