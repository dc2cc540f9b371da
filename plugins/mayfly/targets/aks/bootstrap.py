"""`mayfly bootstrap aks`."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator

from mayfly import names
from mayfly.job.model import ConnectionId, Strict
from mayfly.targets.aks.options import (
    BLOB_DATA_CONTRIBUTOR,
    BOOTSTRAP_GROUP,
    BOOTSTRAP_IDENTITY,
    Region,
    Subscription,
    role_id,
)
from mayfly.targets.base import LastingStack

if TYPE_CHECKING:
    from mayfly.targets.aks.api import AzureApi


def _check_account(account: str) -> str:
    if not re.fullmatch(r"[a-z0-9]{3,24}", account):
        raise ValueError("give the new storage account's name: 3 to 24 lower-case letters and digits.")
    return account


class Options(Strict):
    region: Region
    subscription: Subscription | None = None
    storage: Annotated[str, AfterValidator(_check_account)] | None = None
    conn_id: ConnectionId | None = None


def stack(options: Options, api: "AzureApi") -> LastingStack:
    def next_steps(outputs: dict[str, Any]) -> str:
        connection = f"\n      conn_id: {options.conn_id}" if options.conn_id else ""
        return (
            f"Put this in a job file. The pods' new role can take 10 minutes to work.\n"
            f"  storage: az://{outputs['account']}/artifacts\n  placements:\n    - target: aks\n"
            f"      region: {options.region}\n      subscription: {api.subscription}{connection}\n"
            f"The container for Pulumi's state, which the pods cannot reach: az://{outputs['account']}/state"
        )

    return LastingStack(
        name=f"aks-{api.subscription}",
        env=api.provider_environment(),
        inputs={
            "region": options.region,
            "resource_group": BOOTSTRAP_GROUP,
            "identity": BOOTSTRAP_IDENTITY,
            "account": options.storage or f"mayfly{names.digest(api.subscription, length=12)}",  # unique in all Azure
            "blob_role": role_id(api.subscription, BLOB_DATA_CONTRIBUTOR),
        },
        next_steps=next_steps,
    )
