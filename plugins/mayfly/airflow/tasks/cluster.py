"""provision and destroy: Pulumi operators whose stack comes from the lease."""

from typing import TYPE_CHECKING

from airflow.sdk import Context

from mayfly.airflow.stoppable import EngineOperator
from mayfly.airflow.tasks.common import current_run, final_when_explained, warn_of_a_failed_try, with_connections
from mayfly.errors import MayflyError
from mayfly.lifecycle import keeping, phases
from mayfly.lifecycle.collecting import collect_if_nobody_has

if TYPE_CHECKING:
    from mayfly.stacks import Engine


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
                collect_if_nobody_has(run, self.raise_if_stopped)
                keeping.wait(run, self.raise_if_stopped)
                with phases.recorded(run, "destroy"):
                    removal.destroy(run, self.engine)
        except MayflyError as error:
            warn_of_a_failed_try(context, self.retries, error)
            raise
