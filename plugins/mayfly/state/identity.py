"""What is made once for a state, and is the same on every machine that shares it."""

import secrets

from mayfly import files, settings
from mayfly.state import claims, store


def installation() -> str:
    """Tells this state's clusters from those of another in the same account."""
    return lasting_secret("installation")[:12]


def lasting_secret(path: str) -> str:
    state = store.current()
    if str(state) == str(settings.home()):
        return files.lasting_secret(settings.private_home() / path)
    if not (secret := state.read(path)):
        with claims.held("first-use"):
            if not (secret := state.read(path)):
                state.write(path, (secret := secrets.token_hex(16).encode()).decode())
    return secret.decode().strip()
