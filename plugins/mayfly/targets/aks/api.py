"""Azure's own word on a run's resources, a subscription's quota and an identity's permissions. Needs the extra."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import quote

import yaml
from azure.core.credentials import TokenCredential
from azure.core.exceptions import AzureError, HttpResponseError
from azure.core.rest import HttpRequest
from azure.identity import ClientSecretCredential, DefaultAzureCredential
from azure.mgmt.containerservice import ContainerServiceClient
from azure.mgmt.resource.resources import ResourceManagementClient

from mayfly import settings
from mayfly.connections import Connection
from mayfly.errors import BadInputError, UnreachableError

log = logging.getLogger(__name__)

_API_VERSIONS = {"Microsoft.ManagedIdentity": "2023-01-31", "Microsoft.Authorization": "2022-04-01"}
_PATIENTLY = {"retry_total": 5, "retry_status": 5, "retry_backoff_max": 8, "connection_timeout": 15, "read_timeout": 60}


class AzureApi:
    def __init__(self, connection: Connection, subscription: str | None) -> None:
        settings.keep_loopback_off_the_proxy()
        logging.getLogger("azure").setLevel(
            logging.ERROR
        )  # it reports every request, and each credential that it tries
        connection.refuse("key_path", "key_json", "managed_identity_client_id")
        self._connection = connection
        self._tenant = connection.setting("tenantId", "tenant_id")
        if connection.password and not (connection.login and self._tenant):
            raise BadInputError(
                f"The connection {connection.conn_id} needs the client id as login, and the extra `tenantId`."
            )
        ambient = os.environ.get("AZURE_SUBSCRIPTION_ID") or os.environ.get("ARM_SUBSCRIPTION_ID")
        if not (known := subscription or connection.setting("subscriptionId", "subscription_id") or ambient):
            raise BadInputError(
                "No Azure subscription is named. Add the connection azure_default with the extra `subscriptionId`, "
                "give `subscription`, or export AZURE_SUBSCRIPTION_ID."
            )
        self.subscription = str(known)

    def provider_environment(self) -> dict[str, str]:
        """Either way the provider acts as the same identity as this class, whatever ARM_ variables are around."""
        env = {"ARM_SUBSCRIPTION_ID": self.subscription, "ARM_CLIENT_CERTIFICATE_PATH": ""}
        if not self._connection.password:
            return env | {"ARM_USE_DEFAULT_AZURE_CREDENTIAL": "true"}
        return env | {
            "ARM_USE_DEFAULT_AZURE_CREDENTIAL": "false",
            "ARM_TENANT_ID": self._tenant,
            "ARM_CLIENT_ID": str(self._connection.login),
            "ARM_CLIENT_SECRET": self._connection.password,
        }

    def group_id(self, name: str) -> str:
        return f"/subscriptions/{self.subscription}/resourceGroups/{name}"

    def get(self, resource_id: str) -> dict[str, Any] | None:
        """None only for a 404 of the resource itself."""
        with _asking(f"about {resource_id}"):
            try:
                return self._call("GET", resource_id, _api_version(resource_id))
            except HttpResponseError as error:
                if _is_not_found(error):
                    return None
                raise

    def delete_or_see_gone(self, resource_id: str) -> bool:
        if (resource := self.get(resource_id)) is None:
            return True
        if resource.get("properties", {}).get("provisioningState") != "Deleting":
            with _asking(f"to delete {resource_id}"):
                try:
                    self._call("DELETE", resource_id, _api_version(resource_id))
                except HttpResponseError as error:
                    if error.status_code != 409 and not _is_not_found(error):
                        raise
                    if error.error and error.error.code == "ScopeLocked":  # which no wait mends
                        raise
                    log.info("Azure cannot delete it yet: %s", _said(error))
        return False

    def kubeconfig(self, group: str, cluster: str) -> dict[str, Any] | None:
        client = ContainerServiceClient(self._credential, self.subscription, **self._settings)
        with _asking(f"for the credentials of {cluster}"):
            try:
                found = client.managed_clusters.list_cluster_user_credentials(group, cluster).kubeconfigs
            except HttpResponseError as error:
                if _is_not_found(error):
                    return None
                raise
        return dict(yaml.safe_load(bytes(found[0].value))) if found and found[0].value else None

    def groups_tagged(self, name: str, value: str) -> list[dict[str, Any]]:
        wanted = quote(f"tagName eq '{name}' and tagValue eq '{value}'")
        return self._list(f"/subscriptions/{self.subscription}/resourcegroups?$filter={wanted}", "2025-04-01")

    def free_quota(self, region: str) -> dict[str, float]:
        usages = self._list(
            f"/subscriptions/{self.subscription}/providers/Microsoft.Compute/locations/{region}/usages", "2024-07-01"
        )
        return {each["name"]["value"]: int(each["limit"]) - int(each["currentValue"]) for each in usages}

    def permissions(self) -> list[dict[str, Any]]:
        return self._list(
            f"/subscriptions/{self.subscription}/providers/Microsoft.Authorization/permissions", "2022-04-01"
        )

    def _list(self, path: str, version: str) -> list[dict[str, Any]]:
        with _asking(f"about {path}"):
            page = self._call("GET", path, version)
            found = list(page["value"])
            while link := page.get("nextLink"):
                page = self._call("GET", link, None)
                found += page["value"]
        return found

    def _call(self, method: str, url: str, version: str | None) -> dict[str, Any]:
        reply = self._resources.send_request(
            HttpRequest(method, url, params={"api-version": version} if version else None)
        )
        if reply.status_code >= 400:
            raise HttpResponseError(response=reply)
        return dict(reply.json()) if reply.content else {}

    @cached_property
    def _resources(self) -> ResourceManagementClient:
        return ResourceManagementClient(self._credential, self.subscription, **self._settings)

    @property
    def _settings(self) -> dict[str, Any]:
        return {
            "base_url": (os.environ.get("ARM_ENDPOINT") or "https://management.azure.com").rstrip("/"),
            **_PATIENTLY,
        }

    @cached_property
    def _credential(self) -> TokenCredential:
        # Discovery asks Microsoft's public host about the authority, which is wrong for any other.
        is_elsewhere = bool(os.environ.get("AZURE_AUTHORITY_HOST"))
        if password := self._connection.password:
            login = str(self._connection.login)
            return ClientSecretCredential(self._tenant, login, password, disable_instance_discovery=is_elsewhere)
        return DefaultAzureCredential(disable_instance_discovery=is_elsewhere)


def _api_version(resource_id: str) -> str:
    provider = resource_id.rpartition("/providers/")[2].partition("/")[0].lower()
    return next((version for name, version in _API_VERSIONS.items() if name.lower() == provider), "2025-04-01")


def _is_not_found(error: HttpResponseError) -> bool:
    """A subscription that the identity cannot see is a 404 too, and says nothing about what is in it."""
    return error.status_code == 404 and "subscription" not in str(error.error.code if error.error else "").lower()


def _said(error: Exception) -> str:
    if isinstance(error, HttpResponseError) and error.error:
        return f"{error.status_code} {error.error.code}: {error.error.message}"
    return " ".join(str(error).split())[:600]


@contextmanager
def _asking(what: str) -> Iterator[None]:
    try:
        yield
    except (AzureError, ValueError) as error:  # azure-identity raises the second for a tenant that it cannot use
        raise UnreachableError(f"Azure was asked {what}, and said: {_said(error)}") from None
