"""The `pulumi` connection type."""

from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseHook
from airflow.sdk.log import mask_secret

from mayfly.errors import MayflyError

if TYPE_CHECKING:
    from mayfly.stacks import Engine

__all__ = ["PulumiHook"]


class PulumiHook(BaseHook):
    """
    Reaches a Pulumi backend. The connection's host is the backend's URL, and its password the passphrase.
    Its extras may hold `access_token`, `secrets_provider` and `env`, a mapping of variables for the CLI.

    :param pulumi_conn_id: None leaves all to the worker's environment and its `pulumi login`.
    """

    conn_name_attr = "pulumi_conn_id"
    default_conn_name = "pulumi_default"
    conn_type = "pulumi"
    hook_name = "Pulumi"

    def __init__(self, pulumi_conn_id: str | None = default_conn_name, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pulumi_conn_id = pulumi_conn_id

    def get_conn(self) -> "Engine":
        from mayfly.stacks import Backend, Engine  # not at the top: parsing a DAG must not import Pulumi

        if self.pulumi_conn_id is None:
            return Engine(Backend())
        connection = self.get_connection(self.pulumi_conn_id)
        extra = connection.extra_dejson
        env = {name: str(value) for name, value in (extra.get("env") or {}).items()}
        if token := extra.get("access_token"):
            env["PULUMI_ACCESS_TOKEN"] = token
        for secret in filter(None, (connection.password, token)):
            mask_secret(secret)
        for name, value in env.items():
            mask_secret(value, name)  # if the name sounds like a secret's
        passphrase, provider = connection.password or None, extra.get("secrets_provider") or None
        return Engine(Backend(connection.host or None, passphrase, provider, env))

    def test_connection(self) -> tuple[bool, str]:
        try:
            return True, f"Reached the backend as {self.get_conn().whoami()}."
        except MayflyError as error:
            return False, str(error)
