"""Pictures of a browser's tab, if MAYFLY_SCREENSHOTS names a folder for them."""

import os
from pathlib import Path


def picture(tab, name):
    if folder := os.environ.get("MAYFLY_SCREENSHOTS"):
        tab.screenshot(path=Path(folder, f"{name}.png"))
