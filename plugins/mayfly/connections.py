"""Airflow's connections, for code that does not import Airflow. Each entry point says where they come from."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from mayfly.errors import BadInputError, MissingConnectionError


@dataclass(frozen=True)
class Connection:
    conn_id: str
    conn_type: str = ""
    host: str | None = None
    port: int | None = None
    login: str | None = None
    password: str | None = field(default=None, repr=False)
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False)
    schema: str | None = None

    @classmethod
    def parse(cls, conn_id: str, text: str) -> "Connection":
        """Takes both forms of an AIRFLOW_CONN_ variable: JSON, and a URI."""
        try:
            values = json.loads(text) if text.lstrip().startswith("{") else _parse_uri(text.strip())
            extra = values.get("extra") or {}
            extra = dict(json.loads(extra) if isinstance(extra, str) else extra)
        except (ValueError, TypeError):  # whose text may show a key
            raise BadInputError(f"The connection {conn_id} is neither valid JSON nor a URI. Write it again.") from None
        plain = {name: values.get(name) or None for name in ("host", "port", "login", "password", "schema")}
        return cls(conn_id, values.get("conn_type") or "", **plain, extra=extra)

    def to_json(self) -> str:
        return json.dumps({name: value for name, value in vars(self).items() if name != "conn_id"})

    def setting(self, *names: str) -> Any:
        """The first of these extras that is filled in. Older Airflows stored them as extra__TYPE__NAME."""
        keys = (key for name in names for key in (name, f"extra__{self.conn_type}__{name}"))
        return next(filter(None, map(self.extra.get, keys)), None)

    def flag(self, name: str) -> bool:
        return str(self.setting(name)).lower() in {"true", "1"}

    def refuse(self, *names: str) -> None:
        """Ignoring one of these would mean acting as somebody else than the connection says."""
        for name in filter(self.setting, names):
            raise BadInputError(f"Mayfly cannot use `{name}` of the connection {self.conn_id}. Name one without it.")


Source = Callable[[str], Connection | None]


def variable_of(conn_id: str) -> str:
    return f"AIRFLOW_CONN_{conn_id.upper()}"


def in_environment(conn_id: str, environment: Mapping[str, str] = os.environ) -> Connection | None:
    text = environment.get(variable_of(conn_id))
    return Connection.parse(conn_id, text) if text else None


_source: ContextVar[Source] = ContextVar("connections", default=in_environment)


@contextmanager
def coming_from(source: Source) -> Iterator[None]:
    """Remembers what it found, so that work under way survives an outage of Airflow's API."""
    found: dict[str, Connection | None] = {}

    def remembering(conn_id: str) -> Connection | None:
        found[conn_id] = found.get(conn_id) or source(conn_id)
        return found[conn_id]

    token = _source.set(remembering)
    try:
        yield
    finally:
        _source.reset(token)


def find(conn_id: str) -> Connection | None:
    return _source.get()(conn_id)


def get(conn_id: str) -> Connection:
    if connection := find(conn_id):
        return connection
    raise MissingConnectionError(
        f"There is no connection `{conn_id}`. Add it in Airflow (Admin, Connections), or export {variable_of(conn_id)}."
    )


def _parse_uri(uri: str) -> dict[str, Any]:
    conn_type, separator, rest = uri.partition("://")
    if not separator:
        raise ValueError
    protocol, separator, after = rest.partition("://")
    has_protocol = separator and protocol.isalnum()
    parts = urlsplit(f"//{after if has_protocol else rest}")
    address = parts.netloc.rpartition("@")[2]
    host = unquote(address.rpartition(":")[0] if parts.port else address)
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    return {
        "conn_type": conn_type.replace("-", "_"),
        "host": f"{protocol}://{host}" if has_protocol else host,
        "port": parts.port,
        "schema": unquote(parts.path.removeprefix("/")),
        "login": unquote(parts.username or ""),
        "password": unquote(parts.password or ""),
        "extra": query.get("__extra__", query),
    }
