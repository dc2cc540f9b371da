"""Programs from conda-forge. Rattler checks each package against the channel's SHA-256."""

import asyncio
import subprocess
from pathlib import Path

from mayfly import settings
from mayfly.errors import MachineError


class CondaForge:
    def __init__(self, *specs: str) -> None:
        self.specs = specs

    def __call__(self, prefix: Path) -> None:
        try:
            asyncio.run(self._install(prefix))
        except Exception as error:  # rattler's errors share no base class
            raise MachineError(f"conda-forge ({', '.join(self.specs)}): {error}") from error
        _compile_bytecode(prefix)

    async def _install(self, prefix: Path) -> None:
        import rattler

        downloads = settings.cache() / "downloads" / "conda"
        records = await rattler.solve(
            ["conda-forge"],
            self.specs,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


def _compile_bytecode(prefix: Path) -> None:
    # Some packages ship files that are not valid Python on purpose, so the exit code says nothing.
    for library in {folder.resolve() for folder in prefix.glob("lib/python3.*")}:
        subprocess.run([prefix / "bin/python", "-I", "-m", "compileall", "-qq", "-j0", library], capture_output=True)
