"""Writes all that a rank left to standard output as a tar, and its checksum to standard error, for `collect`."""

import hashlib
import json
import sys
import tarfile
from typing import IO, cast

from mayfly.gang.pod.protocol import RESULTS
from mayfly.storage.upload import printable, walk


class _Output:
    def __init__(self) -> None:
        self.checksum = hashlib.sha256()

    def write(self, chunk: bytes) -> None:
        self.checksum.update(chunk)
        sys.stdout.buffer.write(chunk)


if __name__ == "__main__":
    output, skipped = _Output(), []
    with tarfile.open(fileobj=cast(IO[bytes], output), mode="w|", bufsize=1 << 16, dereference=True) as tar:
        for path in walk(RESULTS):
            if path.is_file():
                tar.add(path, path.relative_to(RESULTS))
            else:
                skipped.append(printable(str(path.relative_to(RESULTS))))
    print(json.dumps({"sha256": output.checksum.hexdigest(), "skipped": skipped}), file=sys.stderr)
