"""The released versions of Mayfly, taken from git."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import CHECKOUT

RELEASES = ["8037260"]  # oldest first. Add each new one here.


def environment_of(commit, folder):
    """Unpacks that commit. With the variables returned, every `mayfly` process runs its code, on today's packages."""
    archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"The upgrade tests need the released commit {commit}, and git does not find it in {CHECKOUT}. In a "
            f"shallow clone, run `git fetch --unshallow`. Git said: {archive.stderr.decode().strip()}",
            pytrace=False,
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    env = {"PYTHONPATH": str(folder / "plugins")}
    imported = subprocess.check_output([sys.executable, "-P", "-c", "import mayfly; print(mayfly.__file__)"], env=env)
    assert Path(imported.decode().strip()).is_relative_to(folder)
    return env
