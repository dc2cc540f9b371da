"""Just enough of HTTP/1.1 to see where a message ends. The bytes pass on unchanged, and as they come."""

from dataclasses import dataclass

_PIECE = 1 << 20


@dataclass
class Head:
    words: list[str]  # the three parts of the first line
    headers: list[tuple[str, str]]

    @classmethod
    async def read(cls, reader):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
        fields = (line.partition(":") for line in lines)
        return cls(first.split(" ", 2), [(name, value.strip()) for name, _, value in fields])

    def get(self, wanted):
        return next((value for name, value in self.headers if name.lower() == wanted), "")

    def pop(self, wanted):
        found = self.get(wanted)
        self.headers = [(name, value) for name, value in self.headers if name.lower() != wanted]
        return found

    def __bytes__(self):
        lines = [" ".join(self.words), *(f"{name}: {value}" for name, value in self.headers), "", ""]
        return "\r\n".join(lines).encode("latin-1")


async def body_of(head, reader):
    if head.get("transfer-encoding").lower() == "chunked":
        size = None
        while size != 0:
            line = await reader.readuntil(b"\r\n")
            size = int(line.partition(b";")[0], 16)
            yield line + await reader.readexactly(size + len(b"\r\n"))
    elif size := int(head.get("content-length") or 0):
        yield await reader.readexactly(size)


async def everything_from(reader):
    while piece := await reader.read(_PIECE):
        yield piece


async def copy(pieces, writer):
    async for piece in pieces:
        writer.write(piece)
        await writer.drain()
