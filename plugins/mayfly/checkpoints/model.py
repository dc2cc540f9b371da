"""The stored records of a snapshot, and the messages that the ranks exchange to agree on one."""

import codecs
import hashlib
import json
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache, lru_cache
from typing import Any, Literal, Self

from mayfly.checkpoints import names
from mayfly.transfer.checksums import File

FORMAT = 2
MAIN_STREAM = "main"
SECONDS_OF_ONE_SAVE = 10  # what two ranks write within this time, they may have written together
_ENTRIES_AT_ONCE = 1000
_ENTRY_KEYS = {"path", "attempt", "rank", "at", "save"}
_KEPT_BY_A_RENAME = ("stored_as", "sha256", "md5", "mtime_ns")
_ENTRY_START = '{"path":"'  # or a removal. Inside a JSON string its quotes would be escaped.
_PLACEHOLDER = json.dumps({"\0": 0})

Position = tuple[int, float]  # the attempt, and the time in it
Choice = dict[int, dict[str, "CutSummary"]]  # by rank and stream


def known_fields(kind: type, values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values that are fields of the dataclass, dropping any that another release has added."""
    known = _defaults_of(kind)
    return {name: value for name, value in values.items() if name in known}


@cache
def _defaults_of(kind: type) -> dict[str, object]:
    return {each.name: each.default for each in fields(kind)}


def to_json(record: object) -> bytes:
    return json.dumps(record, default=_without_defaults, separators=(",", ":"), check_circular=False).encode()


def json_pieces(record: object) -> Iterator[bytes]:
    """Yields the record's `to_json` in chunks. Otherwise the text of 100,000 entries would be in memory three times."""
    if isinstance(record, list) and record:
        step = _ENTRIES_AT_ONCE if isinstance(record[0], Entry) else 1
        for start in range(0, len(record), step):
            yield b"," if start else b"["
            yield from [to_json(record[start : start + step])[1:-1]] if step > 1 else json_pieces(record[start])
        yield b"]"
    elif is_dataclass(record) and (values := _without_defaults(record)):
        for number, (name, value) in enumerate(values.items()):
            yield (b"," if number else b"{") + to_json(name) + b":"
            yield from json_pieces(value)
        yield b"}"
    else:
        yield to_json(record)


def from_json(chunks: Iterable[bytes], known: Iterable["Entry"] = ()) -> Any:
    """
    Parses JSON from chunks, building each Entry as it is read, and reusing an equal one from `known`.

    The text of 100,000 entries, or a second copy of them, would take more memory than the entries do.
    """
    by_path, objects, around, text = {each.path: each for each in known}, deque[Any](), list[str](), ""

    def make(values: dict[str, Any]) -> Any:
        if not values.keys() >= _ENTRY_KEYS:
            return values
        if before_a_rename := by_path.get(values.get("stored_as", "")):
            values = _sharing_with(before_a_rename, values)
        entry = Entry.of(values)
        return same if (same := by_path.get(entry.path)) == entry else entry

    decoder = json.JSONDecoder(object_hook=make)
    for chunk in codecs.iterdecode(chunks, "utf-8"):
        text, done = text + chunk, 0
        last = text.rfind(_ENTRY_START)  # which alone may be cut short
        while 0 <= (start := text.find(_ENTRY_START, done)) < last:
            around += text[done:start], _PLACEHOLDER
            made, done = decoder.raw_decode(text, start)
            objects.append(made)
        text = text[done:]
    rest = "".join([*around, text])
    return json.loads(rest, object_hook=lambda each: objects.popleft() if "\0" in each and objects else make(each))


def _sharing_with(entry: "Entry", values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values, with the entry's own objects in place of equal ones."""
    own = {each: each for each in (entry.path, entry.sha256, entry.md5, entry.mtime_ns)}
    return values | {name: own.get(values[name], values[name]) for name in _KEPT_BY_A_RENAME if name in values}


@lru_cache(maxsize=256, typed=True)
def _shared(number: int) -> int:
    """Returns one object for equal numbers that follow each other closely, as those of one save do."""
    return number


def _without_defaults(record: Any) -> dict[str, Any]:
    kind: type = type(record)
    return {name: value for name, default in _defaults_of(kind).items() if (value := getattr(record, name)) != default}


@dataclass(slots=True)
class Entry:
    """One file or link of a snapshot."""

    path: str
    attempt: int  # 0: copied from an earlier run
    rank: int
    at: float  # when it was closed
    save: int  # shared by what the rank wrote in one save
    mtime_ns: int = 0
    size: int = 0
    sha256: str = ""  # this and the next three are those of a `File`
    md5: str = ""
    pieces_sha256: str = ""
    stored_mtime_ns: int = 0
    upload: str = ""  # the folder below checkpoints/ that holds its bytes
    stored_as: str = ""  # its path there, if that differs from `path`
    link: str = ""  # for a link: its target, from the checkpoint folder
    writes: int = 1  # how often the rank has written this path in this attempt. 0: it only renamed a restored file.
    names: tuple[str, ...] = ()  # of the numbered files and folders that it mentions
    is_pointer: bool = False  # it holds a name and nothing else
    is_log: bool = False
    is_minor: bool = False  # a small text, or a pickle without tensors
    is_executable: bool = False
    is_moved: bool = False  # by another rank, which renamed a folder around it

    @classmethod
    def of(cls, values: dict[str, Any] | Self) -> Self:
        if not isinstance(values, dict):
            return values
        shared = {
            "names": tuple(values.get("names", ())),
            "upload": sys.intern(values.get("upload", "")),
            "save": _shared(values["save"]),
        }
        return cls(**known_fields(cls, values | shared))

    @property
    def position(self) -> Position:
        return self.attempt, self.at

    @property
    def save_id(self) -> tuple[int, int, int]:
        return self.attempt, self.rank, self.save

    @property
    def checksum(self) -> str:
        return self.pieces_sha256 or self.sha256

    @property
    def is_stored(self) -> bool:
        return bool(self.checksum or self.link)

    @property
    def source(self) -> str:
        return self.stored_as or self.path

    @property
    def place(self) -> tuple[str, str]:
        """Where its bytes are stored: the upload's folder, and the path in it."""
        return self.upload, self.source

    @property
    def stored_at(self) -> str:
        """Its path below checkpoints/, while the run lives."""
        return f"{self.upload}/{self.source}"

    def as_file(self, path: str) -> File:
        file: File = {"path": path, "size": self.size, "sha256": self.sha256, "md5": self.md5}
        if self.pieces_sha256:
            file["pieces_sha256"], file["mtime_ns"] = self.pieces_sha256, self.stored_mtime_ns
        return file


@dataclass(slots=True)
class Removal:
    """A file or folder that the script deleted or renamed."""

    path: str
    at: float  # 0: it applies to what earlier attempts wrote, and to nothing else
    moved_to: str = ""


@dataclass
class Mark:
    """How far a rank has come in one series, or in one folder whose files it keeps rewriting."""

    numbers: list[int]  # of the series' newest member
    writes: int  # of that member
    count: int  # of the rank's saves there
    grace: float  # how long it waits for a rank that may not be in step with it
    is_a_draft: bool = False  # for the old name of a folder that has since been renamed, and has a second mark


@dataclass
class CutSummary:
    """A cut as the other ranks see it: a point in a rank's history at which a save may be complete."""

    id: int
    stream: str
    began: float
    at: float
    # closed: nothing on this rank shows that it is over. marked: its sign speaks for the other ranks too.
    state: Literal["open", "closed", "over", "marked"]
    marks: dict[str, Mark]  # by a hash of the series or folder. They include those of the stream's earlier saves.
    shape: str  # a hash of its paths, ignoring progress numbers
    is_solitary: bool = False  # no name in it suggests that other ranks have parts of it

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        marks = {group: Mark(**known_fields(Mark, each)) for group, each in values["marks"].items()}
        return cls(**known_fields(cls, values | {"marks": marks}))


@dataclass
class Inventory:
    """The saves that a rank can offer for a snapshot."""

    at: float = 0.0  # the time up to which it has watched its folder
    cuts: list[CutSummary] = field(default_factory=list)  # the oldest first. Saves in progress are among them.
    groups: dict[str, list[list[int]]] = field(default_factory=dict)  # some numbers that it has used in each series
    first_seen: dict[str, float] = field(default_factory=dict)  # by series or folder
    spared: list[str] = field(default_factory=list)
    revision: int = 0  # grows when it has more to give than its cuts show: a log, or an older save
    is_last: bool = False
    ended_well: bool = False

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        return cls(**known_fields(cls, values | {"cuts": [CutSummary.of(each) for each in values.get("cuts", ())]}))


@dataclass
class Layer:
    """The changes of one cut of one rank, without those that no longer matter."""

    stream: str  # empty for what belongs to every snapshot
    cut: int
    entries: list[Entry]
    removals: list[Removal]

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        entries, removals = map(Entry.of, values["entries"]), (Removal(**each) for each in values["removals"])
        return cls(values["stream"], values["cut"], list(entries), list(removals))


@dataclass
class Part:
    """All that a rank has changed in an attempt. Applying it twice changes nothing."""

    version: int
    inventory: Inventory  # with the cuts that are stored
    layers: list[Layer]
    spared: list[str]
    repairs: Layer  # the restore's changes to work around damaged files

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        layers, repairs = [Layer.of(each) for each in values["layers"]], Layer.of(values["repairs"])
        return cls(values["version"], Inventory.of(values["inventory"]), layers, values["spared"], repairs)


@dataclass
class Snapshot:
    """The checkpoint folder of all ranks, with no save in progress. Its record is written after all of its files."""

    version: int
    attempt: int
    number: int
    entries: list[Entry] = field(default_factory=list, repr=False)
    spared: list[str] = field(default_factory=list)  # the script kept these while it deleted a later one
    withheld: list[str] = field(default_factory=list)  # numbered folders that turned out to be incomplete
    pruned: dict[str, list[str]] = field(default_factory=dict)  # in this attempt: the uploads, by member
    agreed: Choice = field(default_factory=dict)
    id: str = ""

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        entries = [Entry.of(each) for each in values["entries"]]
        agreed = {
            int(rank): {stream: CutSummary.of(cut) for stream, cut in cuts.items()}
            for rank, cuts in values["agreed"].items()
        }
        return cls(**known_fields(cls, values | {"entries": entries, "agreed": agreed}))

    @property
    def order(self) -> tuple[int, int]:
        """The sort key, attempt first, so that nothing from an old attempt that is still running can look newer."""
        return self.attempt, self.number

    def agreed_in(self, attempt: int) -> Choice:
        """Returns the cuts that the ranks agreed on, or none if the snapshot is from another attempt."""
        return self.agreed if self.attempt == attempt else {}

    def with_its_id(self) -> Self:
        return replace(self, id=f"snapshot-{self.attempt}-{self.number}-{fingerprint(self.entries)}")


def fingerprint(entries: Iterable[Entry]) -> str:
    """Returns a hash of all but the logs, which stays the same for as long as training makes no progress."""
    checksum = hashlib.sha256()
    for each in sorted((each for each in entries if not each.is_log), key=lambda each: each.path):
        checksum.update(repr((each.path, each.checksum, each.link, each.at)).encode())
    return checksum.hexdigest()[:6]


def has_progressed(ids_before: Iterable[str], ids: Iterable[str]) -> bool:
    """Returns whether a snapshot has been added that holds more than new lines of logs."""
    before = {fingerprint(()), *(each.rpartition("-")[2] for each in ids_before)}
    return any(each.rpartition("-")[2] not in before for each in ids)


def worth_naming(entries: Iterable[Entry]) -> list[Entry]:
    """
    Returns the entries to mention in messages.

    It leaves out the logs and, if there are weights, the pointers and small texts that belong to no numbered save.
    """
    saved = [each for each in entries if not each.is_log]
    has_weights = not all(each.is_minor for each in saved)
    return [each for each in saved if not (has_weights and each.is_minor) or names.item_of(each.path)]
