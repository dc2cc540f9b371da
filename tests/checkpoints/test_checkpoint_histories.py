"""Checkpoints over several rounds and attempts, with real rclone on a folder and no cluster."""

import os
import random
import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from mayfly.checkpoints.store import UPLOADS
from mayfly.errors import ConflictError, StorageError
from mayfly.transfer.rclone import Rclone
from tests.support.checkpoints import Gang, contents, rclone, store_in

pytestmark = [pytest.mark.integration, pytest.mark.slow, pytest.mark.recovery]


class UnsteadyRclone(Rclone):
    """Calls `before` with each command's arguments."""

    def __init__(self):
        super().__init__(rclone())
        self.before = lambda _: None

    def run(self, what, arguments, *more, **options):
        self.before(arguments)
        return super().run(what, arguments, *more, **options)

    def copy_files(self, folder, paths, remote, **options):
        if paths := list(paths):
            self.before(["copy", "--copy-links", remote])
        super().copy_files(folder, paths, remote, **options)

    def fetch_files(self, remote, paths, destination):
        if paths := list(paths):
            self.before(["copy", "--files-from-raw", remote])
        super().fetch_files(remote, paths, destination)

    def copy_file(self, source, destination):
        self.before(["copyto", str(destination)])
        super().copy_file(source, destination)

    def read(self, remote):
        self.before(["cat", remote])
        return super().read(remote)

    def read_all(self, remote, **options):
        self.before(["cat", remote])
        return super().read_all(remote, **options)

    def read_each(self, remote, **options):
        self.before(["cat", remote])
        return super().read_each(remote, **options)


def refuse(_):
    raise StorageError("the store is down")


def gang_in(folder, size=1, keep=3):
    return Gang(folder, size, keep, store=store_in(folder, UnsteadyRclone()))


def save(gang, files):
    gang.first.write(files)
    gang.upload()


def step(number):
    return {f"step-{number}/model": f"model {number}", f"step-{number}/DONE": ""}


def uploads(gang, pattern):
    return list(gang.folder.glob(f"storage/checkpoints/{UPLOADS}/*/*/{pattern}"))


def test_a_trainers_rotation_loses_nothing_and_only_the_newest_are_kept(tmp_path):
    gang, kept = gang_in(tmp_path, size=2, keep=2), {}
    for number in (5, 10, 15, 20):
        files = {f"checkpoint-{number}/{name}": str(number) for name in ("rng_state_1.pth", "model.safetensors")}
        files[f"checkpoint-{number}/trainer_state.json"] = "{}"
        for path, text in files.items():
            gang.ranks["rng" in path].write({path: text})
        shutil.rmtree(gang.first.folder / f"checkpoint-{number - 15}", ignore_errors=True)  # save_total_limit=3
        gang.upload()
        kept |= files if number > 10 else {}
    assert gang.stored() == ["checkpoint-15", "checkpoint-20"]
    assert uploads(gang, "checkpoint-5/*") == uploads(gang, "checkpoint-10/*") == []

    gang = gang.restart()
    assert [contents(rank.folder) for rank in gang.ranks] == [files, files]
    gang.end("well")

    assert gang.publish() == kept


def test_what_the_script_deletes_or_overwrites_during_its_upload_arrives_as_it_was_saved(tmp_path):
    gang = gang_in(tmp_path)

    def go_on(arguments):
        if "--copy-links" in arguments:
            shutil.rmtree(gang.first.folder / "step-1", ignore_errors=True)
            gang.first.write({"last.pt": "half"})
            gang.first.look()

    gang.store.rclone.before = go_on
    save(gang, step(1) | {"last.pt": "1"})

    assert contents(gang.restart().first.folder) == step(1) | {"last.pt": "1"}


def test_a_numbered_file_that_is_overwritten_during_its_upload_does_not_count_and_frees_its_pin(tmp_path):
    gang = gang_in(tmp_path)

    def overwrite(arguments):
        if "--copy-links" in arguments:
            gang.first.write({"step-1.pt": "another"})
            gang.first.look()

    gang.store.rclone.before = overwrite
    save(gang, {"step-1.pt": "1"})
    assert (gang.stored(), gang.told) == ([], [])
    gang.store.rclone.before = lambda _: None
    gang.upload(10)

    assert gang.first.pins == []
    assert contents(gang.restart().first.folder) == {"step-1.pt": "another"}


def test_a_restored_folder_that_each_rank_rewrites_in_place_keeps_what_nobody_touched(tmp_path):
    gang = gang_in(tmp_path, size=2, keep=1)
    gang.first.write({"last/config": "once"})
    for text in "12":
        gang.ranks[1].write({"last/shard-1": f"shard {text}"})
        gang.first.write({"last/shard-0": f"shard {text}", "last/DONE": ""})
        gang.upload()
        gang = gang.restart()

    expected = {"last/config": "once", "last/shard-0": "shard 2", "last/shard-1": "shard 2", "last/DONE": ""}
    assert contents(gang.ranks[1].folder) == expected
    assert gang.publish() == expected


@pytest.mark.parametrize("damage", [lambda file: file.write_text("model 3"), lambda file: file.unlink()])
def test_damage_falls_back_to_the_save_before_with_its_latest(tmp_path, damage):
    gang = gang_in(tmp_path)
    for number in (1, 2):
        save(gang, step(number) | {"latest": f"step-{number}"})
    damage(*uploads(gang, "step-2/model"))

    gang = gang.restart()

    assert contents(gang.first.folder) == step(1) | {"latest": "step-1"}
    assert ["step-2 is damaged" in each for each in gang.told] == [True]
    save(gang, step(2))
    assert contents(gang.restart().first.folder).items() >= step(2).items()


def test_the_files_of_one_save_fall_back_together_and_at_last_to_nothing(tmp_path):
    gang = gang_in(tmp_path)
    for text in "12":
        gang.first.write({"model.pt": text, "optimizer.pt": text})
        gang.upload(12)
    shutil.rmtree(max(uploads(gang, "optimizer.pt")).parent)
    gang = gang.restart()
    assert contents(gang.first.folder) == {"model.pt": "1", "optimizer.pt": "1"}

    shutil.rmtree(tmp_path / "storage/checkpoints")
    gang = gang.restart()
    assert contents(gang.first.folder) == {}
    assert "training starts from the beginning" in gang.told[-1]


def test_a_save_whose_node_dies_before_its_record_is_recorded_by_the_next_attempt(tmp_path):
    gang = gang_in(tmp_path)
    save(gang, {"model.pt": "1", "optimizer.pt": "1"})
    gang.upload(12)
    gang.store.rclone.before = lambda given: any("index/snapshot" in each for each in given) and refuse(given)
    save(gang, {"model.pt": "2", "optimizer.pt": "2"})
    gang.store.rclone.before = lambda _: None

    assert "could not be recorded" in gang.told[-1]
    assert contents(gang.restart().first.folder) == {"model.pt": "2", "optimizer.pt": "2"}


def test_a_first_part_that_comes_late_withdraws_the_checkpoint_until_it_is_there(tmp_path):
    gang = gang_in(tmp_path, size=2)
    save(gang, step(1))
    assert gang.stored() == ["step-1"]

    with gang.ranks[1].writing("step-1/shard") as close:
        gang.upload()
        assert gang.stored() == []
        close("1")
        gang.upload(4)

    assert contents(gang.restart().first.folder) == step(1) | {"step-1/shard": "1"}


def test_a_conflict_in_the_last_save_is_raised_and_leaves_the_one_before(tmp_path):
    gang = gang_in(tmp_path, size=2)
    for rank in gang.ranks:
        rank.write({"step-1.pt": "same", "step-2.pt": str(rank.number)})
    gang.end("well")

    with pytest.raises(ConflictError, match=r"checkpoints/step-2\.pt"):
        gang.checkpoints.commit_pending()

    assert gang.stored() == ["step-1.pt"]


def test_a_zombie_neither_adds_nor_removes_a_checkpoint(tmp_path):
    zombie = gang_in(tmp_path, keep=1)
    save(zombie, {"last.pt": "1"})
    gang = zombie.restart()
    save(zombie, {"last.pt": "zombie"})
    assert gang.store.snapshots() == gang.resumes
    assert "1" in [file.read_text() for file in uploads(gang, "last.pt")]

    save(gang, {"last.pt": "2"})
    zombie.clock.now += 3600
    save(zombie, {"last.pt": "zombie again"})
    zombie.end("well")

    assert gang.publish() == {"last.pt": "2"}


def test_uploads_go_on_after_an_outage_which_never_passes_for_damage(tmp_path):
    gang = gang_in(tmp_path)
    save(gang, step(1))
    gang.store.rclone.before = refuse
    for number in range(2, 9):
        gang.first.write(step(number))
        gang.upload(60)
    assert "Training continues" in gang.told[-1]
    gang.store.rclone.before = lambda _: None
    gang.upload(60)
    assert gang.stored() == ["step-6", "step-7", "step-8"]

    gang.store.rclone.before = lambda arguments: "--files-from-raw" in arguments and refuse(arguments)
    with pytest.raises(StorageError, match="the store is down"):
        gang.restart()


def test_a_good_end_stores_what_links_lead_to_or_says_that_it_does_not(tmp_path, caplog):
    gang = gang_in(tmp_path, keep=1)
    for number in (1, 2, 3):
        gang.first.write({f"epoch-{number}.pt": str(number)})
    for link, target in {"best.pt": "epoch-1.pt", "first": "epoch-0.pt"}.items():
        gang.first.link(link, target)
    gang.end("well")

    assert gang.publish() == {"epoch-1.pt": "1", "epoch-3.pt": "3", "best.pt": "1"}
    assert "checkpoints/first links to epoch-0.pt, which is not kept." in caplog.text


def test_what_may_be_torn_is_stored_with_a_warning_and_not_taken_over(tmp_path, caplog):
    gang = gang_in(tmp_path)
    save(gang, {"step-1.pt": "1"})
    gang.first.write({"step-2/model": "half"})
    gang.wait()
    gang.end("failed")

    assert gang.publish(ended_well=False) == {"step-1.pt": "1", "step-2/model": "half"}
    assert "step-2 is stored, but was not known to be whole" in caplog.text
    resuming = replace(gang.checkpoints, store=store_in(tmp_path / "next"))
    resuming.copy_from_run(gang.checkpoints)
    assert contents(Gang(tmp_path / "next", resumes=resuming.snapshots()).first.folder) == {"step-1.pt": "1"}


@pytest.mark.parametrize("has_raised", [False, True])
@pytest.mark.parametrize(
    ("before", "last"),
    [
        ({}, {"last-0": "new"}),
        ({}, {"model.pt": "new", "optimizer.pt": "new"}),
        ({}, {"logs/version_0/checkpoints/epoch=0-step=9.ckpt": "new"}),
        ({"step-1.pt": "old"}, {"step-2.pt": "new"}),
        ({"last.pt": "old"}, {"final/weights.bin": "new"}),
    ],
)
def test_a_save_just_before_a_crash_is_stored_with_a_warning_and_never_resumed(
    tmp_path, caplog, before, last, has_raised
):
    gang = gang_in(tmp_path)
    save(gang, before)
    gang.first.write(last)
    gang.wait(0.1)
    if has_raised:
        gang.first.tracebacks.append(gang.clock())
        gang.wait(5)
    gang.end("failed")

    assert gang.whole() == before
    assert gang.publish(ended_well=False) == before | last
    assert "is stored, but was not known to be whole" in caplog.text
    resuming = replace(gang.checkpoints, store=store_in(tmp_path / "next"))
    resuming.copy_from_run(gang.checkpoints)
    assert contents(Gang(tmp_path / "next", resumes=resuming.snapshots()).first.folder) == before


@pytest.mark.parametrize("path", ["last.pt", "last.pt.tmp"])
def test_a_save_just_before_a_crash_replaces_none_that_counts(tmp_path, path):
    gang = gang_in(tmp_path)
    save(gang, {"last.pt": "whole"})
    gang.first.write({path: "half"})
    gang.wait(0.1)
    gang.end("failed")

    assert gang.publish(ended_well=False) == {"last.pt": "whole"}


def test_a_folder_that_a_crash_cut_off_is_reported(tmp_path):
    gang = gang_in(tmp_path)
    gang.first.write({"step-1/model": "half"})
    gang.end("failed")

    assert list(gang.first.tracker.unsaved()) == ["step-1/model"]
    assert gang.publish() == {}


def test_ten_thousand_files_that_outrun_the_kernels_queue_come_back(tmp_path):
    gang = gang_in(tmp_path)
    files = {f"step-1/{number}": str(number) for number in range(10_000)} | {"step-1/DONE": ""}
    (gang.first.folder / "step-1").mkdir()
    gang.wait()
    save(gang, files)

    assert contents(gang.restart().first.folder) == files


class History:
    """A script of some habit, whose ranks save step after step, each at its own pace, while things go wrong."""

    def __init__(self, folder, seed):
        self.random = random.Random(seed)
        self.habit = ("marker", "rename", "sibling", "in place", "file", "last.pt")[seed % 6]
        size = 1 if self.habit in {"file", "last.pt"} else 2
        self.gang = gang_in(folder, size, keep=self.random.choice([1, 2]))
        self.step = self.counted = 0

    def name(self, step):
        return {"in place": "last", "last.pt": "last.pt"}.get(self.habit, f"step-{step}")

    def part(self, step, rank):
        if self.gang.size == 1:
            return {self.name(step): f"{step}"}
        return {f"{self.name(step)}/{kind}-{rank}": f"{step} {kind}" for kind in ("rng", "weights")}

    def files(self, step):
        files = {path: text for rank in range(self.gang.size) for path, text in self.part(step, rank).items()}
        return files | ({f"{self.name(step)}/DONE": str(step)} if self.habit in {"marker", "in place"} else {})

    def actions_of(self, rank, step, writers):
        name = self.name(step)
        for path, text in self.part(step, rank.number).items():
            path = path.replace(name, "tmp") if self.habit == "rename" else path
            yield from rank.write_with_a_pause(path, text, writers)
            yield
        if self.habit == "rename":
            rank.rename("tmp", name)

    def save(self, writers):
        step = self.step + 1
        busy = [self.actions_of(rank, step, writers) for rank in self.gang.ranks]
        while busy:
            if next(actions := self.random.choice(busy), "done"):
                busy.remove(actions)
            yield
        self.gang.first.write({path: text for path, text in self.files(step).items() if path.endswith("DONE")})
        self.step = step
        yield

    def train(self):
        gang, moments = self.gang, self.random.randint(8, 22) * self.gang.size
        with ExitStack() as writers:
            actions = (None for _ in range(99) for _ in self.save(writers))
            for _ in zip(range(moments), actions, strict=False):
                gang.wait(self.random.choice([0, 0.5, 2]))
                if self.random.random() < 0.25:
                    self.upload()
        if self.random.random() < 0.6:
            lost = [rank for rank in range(gang.size) if self.random.random() < 0.3]
            gang.end(self.random.choice(["failed", "stopped"]), lost)

    def upload(self):
        gang = self.gang
        gang.store.rclone.before = lambda arguments: self.random.random() < 0.05 and refuse(arguments)
        gang.upload(self.random.choice([0, 2, 5]))
        gang.store.rclone.before = lambda _: None
        for entry in (entry for snapshot in gang.store.snapshots()[:1] for entry in snapshot.entries):
            text = Path(gang.store.root, *entry.place).read_text()
            self.counted = max(self.counted, int(text.split()[0]))


@pytest.mark.parametrize("seed", range(int(os.environ.get("MAYFLY_CHECKPOINT_HISTORIES", "12"))))
def test_what_is_restored_was_whole_and_is_as_new_as_all_that_counted(tmp_path, seed):
    history = History(tmp_path, seed)
    for _ in range(2):
        history.train()
        history.gang = history.gang.restart()

        restored = [contents(rank.folder) for rank in history.gang.ranks]
        history.step = max((int(text.split()[0]) for text in restored[0].values()), default=0)
        assert restored == [history.files(history.step) if history.step else {}] * history.gang.size
        assert history.step >= history.counted
        history.counted = history.step
