"""The installation's id and secrets, which are generated once per state and shared by every machine that uses it."""

import base64
import hashlib
import re
import secrets
from typing import TYPE_CHECKING

from mayfly import settings
from mayfly.errors import RecordError
from mayfly.state import locks, store
from mayfly.util import files

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

PASSPHRASE = "pulumi/passphrase"


def installation() -> str:
    """Returns the id that tells this state's clusters from those of another state in the same account."""
    return _checked(persistent_secret("installation"))


def installation_if_any() -> str | None:
    """Returns the installation's id without generating it, or None if no run has used this state."""
    content = store.current().read("installation")
    return None if content is None else _checked(content.decode(errors="replace").strip())


def _checked(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{12,}", text):
        raise RecordError(
            f"{store.current()}/installation is damaged. Write into it the `owner.installation` of any lease."
        )
    return text[:12]


def cipher() -> "Fernet":
    """Returns the cipher for secrets in the state. Its key comes from the random passphrase of Pulumi's stacks."""
    from cryptography.fernet import Fernet

    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(persistent_secret(PASSPHRASE).encode()).digest()))


def persistent_secret(path: str) -> str:
    """Returns the secret at this path of the state, and generates it on first use."""
    state = store.current()
    if str(state) == str(settings.home()):
        return files.persistent_secret(settings.private_home() / path)
    if not (secret := state.read(path)):
        with locks.lock("first-use"):
            if not (secret := state.read(path)):
                state.write(path, (secret := secrets.token_hex(16).encode()).decode())
    return secret.decode(errors="replace").strip()
