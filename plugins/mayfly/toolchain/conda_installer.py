"""
A script that installs conda-forge packages. Its arguments are PREFIX CACHE this|any SPEC...

It runs in a process of its own, since rattler's threads abort an interpreter that shuts down right after their last
answer.
"""

import asyncio
import os
import sys
from pathlib import Path
from typing import Any

import rattler

_OLDEST_LINUX = {"__glibc": "2.17", "__linux": "3.10", "__unix": "0"}


async def _install(prefix: str, cache: str, machine: str, *specs: str) -> None:
    downloads = Path(cache, "downloads", "conda")
    platform = rattler.Platform.current()
    system = list[Any](rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env()))
    if machine == "any":
        platform, build = rattler.Platform("linux-64"), rattler.BuildString("0")
        system = [
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), build)
            for name, version in _OLDEST_LINUX.items()
        ]
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        platforms=[platform, "noarch"],
        virtual_packages=system,
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", platform=platform, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(_install(*sys.argv[1:]))
    except Exception as error:  # rattler's errors share no base class
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)
