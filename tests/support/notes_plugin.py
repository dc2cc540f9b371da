"""
A Pulumi provider for testing the engine. A note is a file. While `<path>.hold` exists its creation or deletion waits,
and `<path>.busy` says so.
"""

import asyncio
import sys
from pathlib import Path

from pulumi.provider.experimental import provider, server


async def _wait_while_held(path):
    Path(f"{path}.busy").touch()
    while Path(f"{path}.hold").exists():
        await asyncio.sleep(0.02)
    Path(f"{path}.busy").unlink()


class Notes(provider.Provider):
    async def configure(self, request):
        return provider.ConfigureResponse(accept_secrets=True, supports_preview=False)

    async def create(self, request):
        path = request.properties["path"].value
        await _wait_while_held(path)
        Path(path).write_text(request.properties["text"].value)
        return provider.CreateResponse(path, request.properties)

    async def read(self, request):
        return await super().read(request) if Path(request.resource_id).exists() else provider.ReadResponse("")

    async def delete(self, request):
        await _wait_while_held(request.resource_id)
        Path(request.resource_id).unlink(missing_ok=True)

    async def cancel(self):
        Path(sys.argv[1]).touch()


if __name__ == "__main__":
    server.main(sys.argv[2:], "1.0.0", Notes())
