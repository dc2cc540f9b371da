"""The base class of the `lease` and `destroy` tasks, which may have to destroy a run's cluster."""

from typing import TYPE_CHECKING

from mayfly.airflow.links import RunLink
from mayfly.airflow.operators.base import EngineOperator

if TYPE_CHECKING:
    from mayfly.stacks import Engine


class ClusterOperator(EngineOperator):
    """An operator whose Pulumi engine uses Mayfly's own state."""

    operator_extra_links = (RunLink(),)

    def create_engine(self) -> "Engine":
        from mayfly.state.stacks import new_engine

        return new_engine()
