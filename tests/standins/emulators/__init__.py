"""GCS, Azure Blob and S3 on loopback: `with emulator("gs", folder) as store`."""

from tests.standins.emulators.servers import SCHEMES, emulator

__all__ = ["SCHEMES", "emulator"]
