"""The rack's API, which lends out slices of one cluster. A slice is a namespace."""

import base64
import ssl

import httpx


def call(rack, method, path="", **arguments):
    """Returns the answer, or None if the slice does not exist. `rack` has the url, the authority and the token."""
    tls = ssl.create_default_context(cadata=base64.b64decode(rack["authority"]).decode())
    with httpx.Client(verify=tls, headers={"Authorization": f"Bearer {rack['token']}"}, trust_env=False) as client:
        reply = client.request(method, f"{rack['url']}/api/v1/namespaces{path}", **arguments)
    return None if reply.status_code == 404 else reply.raise_for_status().json()
