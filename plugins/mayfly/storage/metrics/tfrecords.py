"""The frame of an event file. A record is its length, a checksum of that, its data, and a checksum of those."""

import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO, NamedTuple

from mayfly.storage.metrics.rows import Cursor, UnreadableError

_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_LARGEST_RECORD = 1 << 20  # a larger one is an image, a graph or a video, and is stepped over
_LARGEST_CHECKED = 1 << 16  # Python takes a second for 10 MB
# A length below 4 GiB, its checksum, and the key of an event's time.
_POSSIBLE_START = re.compile(rb"(?=(?!\0{4}).{4}\0{4}.{4}\x09)", re.DOTALL)
_CHUNK = 1 << 20


class Record(NamedTuple):
    start: int
    data: bytes
    checksum: int

    @property
    def is_intact(self) -> bool:
        return len(self.data) > _LARGEST_CHECKED or masked_crc32c(self.data) == self.checksum


def records(file: BinaryIO, cursor: Cursor, size: int, is_final: bool) -> Iterator[Record]:
    """A short last record is not yet written, until `is_final`. After damage it goes on with the next whole one."""
    while (start := cursor.offset) + _HEADER.size <= size:
        file.seek(start)
        if (length := _length_in(file.read(_HEADER.size))) is None:
            if start == 0:
                raise UnreadableError("is no TensorBoard event file")
            if (following := _next_start(file, start + 1, size)) is None:
                break
            cursor.skip(start)
            cursor.offset = following
        elif (end := start + _HEADER.size + length + _CHECKSUM.size) > size:
            break
        elif length > _LARGEST_RECORD:
            cursor.offset = end
        elif len(rest := file.read(length + _CHECKSUM.size)) == length + _CHECKSUM.size:
            cursor.offset = end
            yield Record(start, rest[:length], *_CHECKSUM.unpack_from(rest, length))
        else:
            break
    if is_final and cursor.offset < size:
        cursor.skip(cursor.offset)
        cursor.offset = size


def masked_crc32c(data: bytes) -> int:
    crc, table = 0xFFFFFFFF, _CRC_TABLE
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _crc_of_a_byte(crc: int) -> int:
    for _ in range(8):
        crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    return crc


_CRC_TABLE = tuple(map(_crc_of_a_byte, range(256)))


@lru_cache(1024)
def _length_in(header: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return int(length) if masked_crc32c(header[:8]) == checksum else None


def _next_start(file: BinaryIO, offset: int, size: int) -> int | None:
    for start in range(offset, size, _CHUNK):
        file.seek(start)
        chunk = file.read(min(_CHUNK + _HEADER.size, size - start))
        for found in _POSSIBLE_START.finditer(chunk):
            if _length_in(chunk[found.start() : found.start() + _HEADER.size]) is not None:
                return start + found.start()
    return None
