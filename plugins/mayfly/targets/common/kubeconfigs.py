"""Reads one context's server and user from the user's kubeconfig files, or from an Airflow connection."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from mayfly.connections import Connection
from mayfly.errors import BadInputError

_IN_CLUSTER = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_NAME_OF_A_CREDENTIAL = re.compile(r"(token|key-data|password|secret|secret_access_key)$", re.IGNORECASE)
_SHORTEST_CREDENTIAL = 8


def usual_files() -> list[Path]:
    named = filter(None, os.environ.get("KUBECONFIG", "").split(os.pathsep))
    return [Path(path).expanduser().absolute() for path in named] or [Path.home() / ".kube" / "config"]


def credentials_in(kubeconfig: str) -> set[str]:
    """Returns the tokens, keys and passwords in a kubeconfig's text, including those that it gives to a plugin."""
    found: list[tuple[object, object]] = []
    with suppress(yaml.YAMLError, AttributeError, KeyError, TypeError):  # `Kubeconfigs` reports a malformed one
        for user in (each["user"] for each in yaml.safe_load(kubeconfig)["users"]):
            found += [*user.items(), *(user.get("auth-provider") or {}).get("config", {}).items()]
            plugin = user.get("exec") or {}
            found += [(each["name"], each["value"]) for each in plugin.get("env") or ()]
            words = [word for each in plugin.get("args") or () for word in str(each).split("=", 1)]
            found += [(flag, value) for flag, value in pairwise(words) if flag.startswith("--")]
    named = (str(value) for name, value in found if _NAME_OF_A_CREDENTIAL.search(str(name)))
    return {each for each in named if len(each) >= _SHORTEST_CREDENTIAL}


class Kubeconfigs:
    """
    Several kubeconfigs, merged as kubectl does: the first to define a name wins.

    :param connection: An Airflow connection. If it has a kubeconfig of its own, that replaces the files.
    :param files: The kubeconfig files. Missing ones are skipped.
    """

    def __init__(self, connection: Connection, files: Sequence[Path]) -> None:
        self._entries: dict[str, dict[str, dict[str, Any]]] = {"cluster": {}, "user": {}, "context": {}}
        self.current: str | None = None
        self._insecure = connection.flag("disable_verify_ssl")
        if connection.flag("in_cluster"):
            self.origin = "this pod's service account"
            self._add(_in_cluster(connection), _IN_CLUSTER)
        elif text := connection.setting("kube_config"):
            self.origin = f"the connection {connection.conn_id}"
            self._add(text, Path.cwd())
        else:
            files = [Path(own).expanduser()] if (own := connection.setting("kube_config_path")) else files
            self.origin = ", ".join(map(str, files))
            for path in filter(Path.exists, files):
                try:
                    self._add(path.read_bytes(), path.parent)
                except OSError as error:
                    raise BadInputError(
                        f"{path} cannot be read ({error.strerror}). Name another as `kubeconfig`."
                    ) from None

    @classmethod
    def in_text(cls, text: str, folder: Path, origin: str) -> "Kubeconfigs":
        """Reads one kubeconfig, whose relative paths start at `folder`. Without a current context, its only one is."""
        known = cls(Connection("none"), [])
        known.origin = origin
        known._add(text, folder)
        if len(names := list(known._entries["context"])) == 1:
            known.current = names[0]
        return known

    @property
    def contexts(self) -> str:
        """A list of the available contexts, for error messages."""
        return f"{self.origin} has: {', '.join(self._entries['context']) or 'none'}"

    def server_and_user(self, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
        if (context := self._entries["context"].get(name)) is None:
            raise BadInputError(
                f"There is no context `{name}` ({self.contexts}). Name one, or its file as `kubeconfig`."
            )
        server = self._entries["cluster"].get(context.get("cluster", ""), {})
        if "server" not in server:
            raise BadInputError(f"The context `{name}` in {self.origin} names no server. Fix it.")
        if self._insecure:
            server = {"server": server["server"], "insecure-skip-tls-verify": True}
        return server, self._entries["user"].get(context.get("user", ""), {})

    def _add(self, source: str | bytes | Mapping[str, Any], folder: Path) -> None:
        try:
            config = source if isinstance(source, Mapping) else yaml.safe_load(source) or {}
            self.current = self.current or config.get("current-context")
            for kind, entries in self._entries.items():
                for entry in config.get(f"{kind}s") or []:
                    entries.setdefault(str(entry["name"]), _with_resolved_paths(entry[kind] or {}, folder))
        except (yaml.YAMLError, AttributeError, KeyError, TypeError):  # not quoted, since its text may show a key
            raise BadInputError(
                f"The content of {self.origin} is not a kubeconfig. Check it with `kubectl config view`."
            ) from None


def _with_resolved_paths(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns a kubeconfig entry with its relative paths resolved against the kubeconfig's folder."""
    entry = entry | {key: str(folder / entry[key]) for key in _PATHS if entry.get(key)}
    if "/" in (entry.get("exec") or {}).get("command", ""):
        entry["exec"] = entry["exec"] | {"command": str(folder / entry["exec"]["command"])}
    return entry


def _in_cluster(connection: Connection) -> dict[str, Any]:
    if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        raise BadInputError(
            f"The connection {connection.conn_id} says `in_cluster`, and this is not a pod. Name another."
        )
    server = f"https://{f'[{host}]' if ':' in host else host}:{os.environ.get('KUBERNETES_SERVICE_PORT', '443')}"
    return {
        "current-context": "in-cluster",
        "clusters": [{"name": "own", "cluster": {"server": server, "certificate-authority": "ca.crt"}}],
        "users": [{"name": "own", "user": {"tokenFile": "token"}}],
        "contexts": [{"name": "in-cluster", "context": {"cluster": "own", "user": "own"}}],
    }
