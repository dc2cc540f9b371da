"""The keys of an `aks` placement, what Azure refuses of them, and the ids that follow from them."""

import re
import uuid
from typing import Annotated, Literal

from pydantic import AfterValidator

from mayfly.targets.base import ObjectionError
from mayfly.targets.pools import CloudOptions

BOOTSTRAP_GROUP = BOOTSTRAP_IDENTITY = "mayfly"
IDENTITIES = "Microsoft.ManagedIdentity/userAssignedIdentities"
REGISTRIES = "Microsoft.ContainerRegistry/registries"
ACR_PULL = "7f951dda-4ed3-4680-a7ca-43fe172d538d"
BLOB_DATA_CONTRIBUTOR = "ba92f5b4-2d11-453d-a403-e96b0029c9fe"

_MOST_TAGS = 40  # of 50: Mayfly and AKS add their own


def _check_region(region: str) -> str:
    name = region.replace(" ", "").lower()  # the portal says "East US"
    if zone := re.fullmatch(r"([a-z]+\d?)-(?:az)?([1-3])", name):
        raise ValueError(f"{region} is a zone. Write `region: {zone[1]}` and `zones: [{zone[2]}]`.")
    if not re.fullmatch(r"[a-z]{5,}\d?(euap)?", name):
        raise ValueError(f"{region!r} is no region of Azure. One is eastus.")
    return name


def _check_subscription(subscription: str) -> str:
    try:
        return str(uuid.UUID(subscription))
    except ValueError:
        raise ValueError("give the subscription's id, as `az account show --query id` prints it.") from None


def _check_ssh_key(key: str) -> str:
    if not re.fullmatch(r"ssh-rsa [A-Za-z0-9+/=]+( .*)?", key.strip()):  # it may be the private one
        raise ValueError("give the text of a public RSA key, which starts with ssh-rsa.")
    return key.strip()


def _reference_to(kind: str) -> AfterValidator:
    def check(text: str) -> str:
        whole = rf"/subscriptions/[0-9a-f-]{{36}}/resourceGroups/[\w.()-]+/providers/{kind}/[\w-]+"
        if not re.fullmatch(rf"{whole}|[\w.()-]+/[\w-]+", text, re.IGNORECASE):
            raise ValueError(f"give RESOURCE_GROUP/NAME of one of the {kind}, or its whole id.")
        return text

    return AfterValidator(check)


Region = Annotated[str, AfterValidator(_check_region)]
Subscription = Annotated[str, AfterValidator(_check_subscription)]


class AksOptions(CloudOptions):
    region: Region | None = None
    zones: list[Literal["1", "2", "3"]] = []
    subscription: Subscription | None = None
    ssh_public_key: Annotated[str, AfterValidator(_check_ssh_key)] | None = None
    identity: Annotated[str, _reference_to(IDENTITIES)] | None = None
    registry: Annotated[str, _reference_to(REGISTRIES)] | None = None


def check(labels: dict[str, str], options: AksOptions) -> None:
    if not options.region:
        raise ObjectionError("it is missing. Add it, as in `region: eastus`.", "region")
    if len(labels) > _MOST_TAGS:
        raise ObjectionError(f"aks takes {_MOST_TAGS} at most.", "labels")
    for name, value in labels.items():
        is_reserved = name.lower().startswith(("microsoft", "azure", "windows"))
        is_repeated = sum(other.lower() == name.lower() for other in labels) > 1
        if not re.fullmatch(r"[^<>%&\\?/]{1,128}", name) or is_reserved or is_repeated or len(value) > 256:
            raise ObjectionError(
                "a tag's name on Azure has up to 128 characters, none of < > % & \\ ? /, does not start with azure, "
                "microsoft or windows, and differs from the others by more than case. Its value has up to 256.",
                "labels",
                name,
            )


def arm_id(reference: str, kind: str, subscription: str) -> str:
    if reference.startswith("/"):
        return reference
    group, name = reference.split("/")
    return f"/subscriptions/{subscription}/resourceGroups/{group}/providers/{kind}/{name}"


def role_id(subscription: str, role: str) -> str:
    return f"/subscriptions/{subscription}/providers/Microsoft.Authorization/roleDefinitions/{role}"
