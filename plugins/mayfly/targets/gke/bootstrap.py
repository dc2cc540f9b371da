"""`mayfly bootstrap gke`."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator

from mayfly import names
from mayfly.errors import BadInputError
from mayfly.gang.support import ACCOUNT
from mayfly.job import Placement
from mayfly.job.fields import ConnectionId, Strict
from mayfly.targets.base import LastingStack
from mayfly.targets.cloud import NAMESPACE
from mayfly.targets.gke.options import Project, Region

if TYPE_CHECKING:
    from mayfly.targets.gke.api import GoogleApi


def _check_prefix(prefix: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,52}", prefix):
        raise ValueError("give the start of the two buckets' names, in lower-case letters, digits and '-'.")
    return prefix


class Options(Strict):
    region: Region
    project: Project | None = None
    storage: Annotated[str, AfterValidator(_check_prefix)] | None = None
    conn_id: ConnectionId | None = None


def stack(options: Options, api: "GoogleApi") -> LastingStack:
    if not (project := options.project or api.default_project):
        raise BadInputError("The credentials name no project. Add --project.")
    domain, _, bare = project.rpartition(":")
    nodes = f"mayfly-nodes@{bare}{f'.{domain}' if domain else ''}.iam.gserviceaccount.com"
    zone = f"{options.region}-b"  # which every region has; not all have an a
    own = {"project": project, "zone": zone, "node_service_account": nodes}
    own |= {"conn_id": options.conn_id} if options.conn_id else {}

    def next_steps(outputs: dict[str, Any]) -> str:
        keys = "".join(f"\n      {key}: {value}" for key, value in own.items())
        return (
            f"Put this in a job file, with a zone that sells its accelerators:\n"
            f"  storage: gs://{outputs['artifacts']}\n  placements:\n    - target: gke{keys}\n"
            f"The bucket for Pulumi's state, which the pods cannot reach: gs://{outputs['state']}"
        )

    return LastingStack(
        name=f"gke-{names.slug(project, 80)}",
        env=api.provider_environment() | {"GOOGLE_PROJECT": project},
        inputs={
            "project": project,
            "region": options.region,
            "bucket_prefix": options.storage or f"{bare}-mayfly",
            "kubernetes_account": f"ns/{NAMESPACE}/sa/{ACCOUNT}",
        },
        next_steps=next_steps,
        first_cluster=("Identity Pool does not exist", Placement(target="gke", **own)),
    )
