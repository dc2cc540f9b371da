"""Google's refusals, as its APIs and the Terraform code under pulumi-gcp word them."""

from tests.standins.google.project import NUMBER, PROJECT
from tests.standins.refusal import Refusal

_REASONS = {400: "badRequest", 403: "forbidden", 404: "notFound", 409: "alreadyExists", 429: "rateLimitExceeded"}
_TITLES = {"container": "Kubernetes Engine", "compute": "Compute Engine"}


def require(condition, message):
    if not condition:
        raise Refusal(400, "INVALID_ARGUMENT", message)


def not_found(name):
    return Refusal(404, "NOT_FOUND", f"Not found: {name}.")


def denied(permission, project=PROJECT):
    return Refusal(403, "PERMISSION_DENIED", f'Required "{permission}" permission(s) for "projects/{project}".')


def incompatible_operation(name):
    message = f"Cluster is running incompatible operation operation-{name}."
    return Refusal(400, "FAILED_PRECONDITION", message, reason="failedPrecondition")


def insufficient_quota(metric, wanted, limit, used):
    left = max(limit - used, 0)
    return Refusal(
        403,
        "PERMISSION_DENIED",
        f"Insufficient regional quota to satisfy request: resource \"{metric}\": request requires '{wanted:.1f}' and "
        f"is short '{wanted - left:.1f}'. project has a quota of '{limit:.1f}' with '{left:.1f}' available. View and "
        f"manage quotas at https://console.cloud.google.com/iam-admin/quotas?usage=USED&project={PROJECT}.",
    )


def service_disabled(api):
    info = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": "SERVICE_DISABLED",
        "domain": "googleapis.com",
    }
    return Refusal(
        403,
        "PERMISSION_DENIED",
        f"{_TITLES[api]} API has not been used in project {PROJECT} before or it is disabled. Enable it by visiting "
        f"https://console.developers.google.com/apis/api/{api}.googleapis.com/overview?project={PROJECT} then retry.",
        reason="accessNotConfigured",
        details=[info | {"metadata": {"consumer": f"projects/{NUMBER}", "service": f"{api}.googleapis.com"}}],
    )


def api_wording(refusal):
    error = {"code": refusal.status, "message": refusal.message, "status": refusal.code}
    error["errors"] = [{"message": refusal.message, "domain": "global", "reason": _reason(refusal)}]
    return {"error": error | ({"details": refusal.details} if refusal.details else {})}


def provider_wording(refusal):
    text = refusal.message
    if refusal.status:
        details = "".join(f'\nDetails:\n[{{"reason": "{detail["reason"]}"}}]\n' for detail in refusal.details)
        text = f"googleapi: Error {refusal.status}: {text}{details}, {_reason(refusal)}"
    return f"1 error occurred:\n\t* {text}\n\n"


def _reason(refusal):
    return refusal.reason or _REASONS.get(refusal.status, "backendError")
