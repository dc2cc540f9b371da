"""From a rank's folder to storage and back, with real rclone. tests/recovery has the longer histories."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from mayfly.errors import ConflictError
from mayfly.storage.checkpoints.choosing import Candidate
from mayfly.storage.checkpoints.offers import Checkpoint, Offer
from tests.support import CHECKOUT
from tests.support.checkpoints import Gang, contents, shelf_in

SAMPLES = CHECKOUT / "tests/unit/formats"


def test_odd_names_empty_files_and_links_come_back(tmp_path):
    names = ["a b/é 模型", "#hash", " lead", "trail ", "*[x]{y}?", "back\\slash", "new\nline", "-r", "x.partial", "a:b"]
    files = {f"step: 1/{name}": name for name in names} | {"step: 1/empty": "", "empty": ""}
    gang = Gang(tmp_path)
    gang.first.write(files)
    gang.first.link("step: 1/alias", "#hash")
    gang.first.link("latest", "step: 1")
    gang.upload()

    folder = gang.restart().first.folder

    assert (folder / "latest").readlink() == Path("step: 1")
    (folder / "latest").unlink()
    assert contents(folder) == files | {"step: 1/alias": "#hash"}


def test_a_file_stays_stored_while_another_ranks_copy_is_unfinished(tmp_path):
    gang = Gang(tmp_path, size=2)
    gang.first.write({"model.pt": "1"})
    with gang.ranks[1].writing("model.pt"):
        gang.upload()
        gang.upload()

    assert gang.stored() == ["model.pt"]


def test_ranks_that_write_different_bytes_to_one_path_are_in_conflict(tmp_path):
    gang = Gang(tmp_path, size=2)
    for rank in gang.ranks:
        rank.write({"step-1/model": str(rank.number), "step-1/DONE": ""})

    with pytest.raises(ConflictError, match="Ranks 0 and 1 wrote different bytes to checkpoints/step-1/model"):
        gang.upload()

    assert gang.stored() == []


def test_the_samples_of_the_stored_formats_open_whole(tmp_path):
    shelf = shelf_in(tmp_path)
    record, offered, part = ((SAMPLES / f"{name}-v1.json").read_text() for name in ("checkpoint", "offer", "part"))
    offer = Offer.of(json.loads(offered))
    for path, text in (
        (Path(shelf.layout.checkpoint_index, "attempt-2-1767312002.500-77e729.json"), record),
        (Path(shelf.layout.part_records(2), f"{offer.versions[0].id}.json"), part),
    ):
        path.parent.mkdir(parents=True)
        path.write_text(text)

    [checkpoint] = shelf.checkpoints(pytest.fail)

    assert json.loads(offer.to_json()) == json.loads(offered)
    assert json.loads(checkpoint.to_json()) == json.loads(record)
    assert shelf.assemble(2, Candidate({0: offer.versions[0]}), checkpoint.round) == checkpoint


def test_a_record_that_is_damaged_or_newer_is_reported_and_left_alone(tmp_path):
    shelf, told = shelf_in(tmp_path), []
    index = Path(shelf.layout.checkpoint_index)
    index.mkdir(parents=True)
    sample = Checkpoint(**json.loads((SAMPLES / "checkpoint-v1.json").read_text()))
    file = sample.files[0]
    faults = [{"name": "other"}, {"name": 1}, {"ranks": []}, {"files": [file | {"path": "last/../../x"}]}]
    faults += [{"files": [file | {"part": "../artifacts"}]}, {"files": [file | {"path": None}]}]
    for number, fault in enumerate(faults):
        damaged = replace(sample, at=number, **fault)
        (index / f"{damaged.id}.json").write_bytes(damaged.to_json())
    for name, text in {"cut": "{", "list": "[]", "newer": '{"version": 2}'}.items():
        (index / f"{name}.json").write_text(text)

    assert shelf.checkpoints(told.append) == []

    assert sum("is damaged" in each for each in told) == len(faults) + 2
    assert sum("newer.json is from a newer Mayfly" in each for each in told) == 1
    assert len(list(index.iterdir())) == len(told)
