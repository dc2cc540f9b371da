"""ARM's refusals, as its API and pulumi-azure-native word them."""

from tests.standins.azure.subscription import CALLER, CLIENT, SCOPE
from tests.standins.refusal import Refusal


def require(condition, message, code="InvalidParameter"):
    if not condition:
        raise Refusal(400, code, message)


def group_not_found(name):
    return Refusal(404, "ResourceGroupNotFound", f"Resource group '{name}' could not be found.")


def not_found(resource_id, code="ResourceNotFound"):
    return Refusal(404, code, f"The Resource '{resource_id.rpartition('/providers/')[2]}' was not found.")


def denied(action):
    return Refusal(
        403,
        "AuthorizationFailed",
        f"The client '{CLIENT}' with object id '{CALLER}' does not have authorization to perform action '{action}' "
        f"over scope '{SCOPE}' or the scope is invalid. If access was recently granted, refresh your credentials.",
    )


def insufficient_quota(family, wanted, left, region):
    return Refusal(
        400,
        "ErrCode_InsufficientVCPUQuota",
        f"Insufficient vcpu quota requested {wanted}, remaining {left} for family {family} for region {region}.",
    )


def api_wording(refusal):
    return {"error": {"code": refusal.code, "message": refusal.message}}


def provider_wording(refusal):
    if not refusal.status:
        return refusal.message
    return f'Status={refusal.status} Code="{refusal.code}" Message="{refusal.message}"'
