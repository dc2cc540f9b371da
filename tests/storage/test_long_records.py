"""Records that are read and written a little at a time are the same as those that are not."""

from dataclasses import replace

import pytest

from mayfly.checkpoints.model import FORMAT, Entry, Inventory, Layer, Part, Removal, from_json, to_json
from mayfly.storage.manifest import Manifest, ManifestEntry

pytestmark = pytest.mark.unit

PATHS = ["model.pt", 'a"b\\', '{"path":"x"}', "café/\n😀", '{"\\u0000": 0}', "[]"]


def part_with(entries):
    layers = [Layer("path", 1, entries, [Removal(path, 2.5, path) for path in PATHS]), Layer("", 0, entries[:1], [])]
    return Part(FORMAT, Inventory(groups={"path": [[1]]}), layers, PATHS, Layer("", 0, [], []))


def entries(size=1):
    return [Entry(path, 1, 0, 1.5, 3, size=size, names=(path,)) for path in PATHS]


@pytest.mark.parametrize("length", [1, 2, 7, 100, 10**6])
def test_a_part_is_read_alike_wherever_its_text_is_cut(length):
    text = to_json(part := part_with(entries()))

    assert Part.of(from_json(text[start : start + length] for start in range(0, len(text), length))) == part


def test_a_part_that_is_cut_short_is_never_read():
    text = to_json(part_with(entries()))

    for end in range(len(text)):
        with pytest.raises(ValueError, match="line 1"):
            from_json([text[:end]])


def test_a_known_entry_stands_in_only_for_its_equal():
    known = [*entries()[:2], *entries(size=2)[2:]]

    read = Part.of(from_json([to_json(part_with(entries()))], known)).layers[0].entries

    assert read == entries()
    assert [one is other for one, other in zip(read, known, strict=True)] == [True] * 2 + [False] * 4


@pytest.mark.parametrize("count", [0, 1, 1000, 2001])
def test_a_manifests_pieces_are_its_text(count):
    manifest = Manifest(files=[ManifestEntry(PATHS[each % len(PATHS)], each, "0" * 64) for each in range(count)])

    assert b"".join(manifest.json_pieces()).decode() == manifest.to_json()


def test_a_renamed_entry_shares_only_what_is_equal_with_its_old_self():
    old = Entry("tmp/a", 1, 0, 1.5, 3, mtime_ns=10**18, sha256="a" * 64, md5="b" * 32)
    renamed = replace(old, path="step-1/a", stored_as="tmp/a", md5="c" * 32)

    [read] = Part.of(from_json([to_json(part_with([renamed]))], [old])).layers[0].entries

    assert (read, read.sha256 is old.sha256, read.stored_as is old.path) == (renamed, True, True)
