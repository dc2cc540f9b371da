"""The key in a Google Cloud connection."""

import json
from pathlib import Path
from typing import Any

from mayfly.connections import Connection
from mayfly.errors import BadInputError


def google_key(connection: Connection) -> dict[str, Any] | None:
    """None if the connection leaves the identity to the machine."""
    connection.refuse("impersonation_chain", "key_secret_name", "idp_issuer_url")
    key = connection.setting("keyfile_dict", "key_path", "credential_config_file")
    if key is None:
        return None
    try:
        if isinstance(key, str):
            is_path = not connection.setting("keyfile_dict") and not key.lstrip().startswith("{")
            key = json.loads(Path(key).expanduser().read_bytes() if is_path else key)
        if isinstance(key, dict) and "type" in key:
            return key
    except OSError as error:
        raise BadInputError(
            f"The key file of the connection {connection.conn_id} cannot be read ({error.strerror}). Check `key_path`."
        ) from None
    except ValueError:
        pass
    raise BadInputError(f"The connection {connection.conn_id} holds no Google key. Give it the key's whole JSON file.")
