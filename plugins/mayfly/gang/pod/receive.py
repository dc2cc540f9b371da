"""Takes an archive from standard input. It is told the size, since an exec's input has no end."""

import sys
import tempfile
from pathlib import Path

from mayfly.gang.pod.protocol import CONTROL

if __name__ == "__main__":
    left, name = int(sys.argv[1]), sys.argv[2]
    with tempfile.NamedTemporaryFile(dir=CONTROL, delete=False) as draft:
        while left and (chunk := sys.stdin.buffer.read(min(left, 1 << 20))):
            left -= draft.write(chunk)
    if left:
        Path(draft.name).unlink()
        sys.exit("the archive was cut short")
    Path(draft.name).replace(CONTROL / name)
