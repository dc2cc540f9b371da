"""On PYTHONPATH, lets a test hold a process in the middle of one write to storage, to a folder or a bucket."""

import os
import sys
import time
from pathlib import Path


def hold_if_asked(event, arguments):
    is_a_write = event == "os.rename" or (event == "http.client.send" and "dstRemote" in str(arguments[1])[:1000])
    if not is_a_write or "hold-" in str(arguments[0]):
        return
    for wish in ROOT.glob("hold-*.wish"):
        if f"/{wish.stem.removeprefix('hold-')}" in str(arguments[1]):
            hold = wish.rename(wish.with_suffix(".held"))
            while hold.exists():
                time.sleep(0.1)


if "MAYFLY_HOME" in os.environ:
    ROOT = Path(os.environ["MAYFLY_HOME"]).parent
    sys.addaudithook(hold_if_asked)
