"""Writes all that a rank left to standard output as a tar, for `collect` to rescue."""

import sys
import tarfile

from mayfly.gang.pod.protocol import RESULTS
from mayfly.storage.upload import walk

if __name__ == "__main__":
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", dereference=True) as tar:
        for path in walk(RESULTS):
            if path.is_file():
                tar.add(path, path.relative_to(RESULTS))
