"""When a save is whole: real inotify and real writers, up to the choice of what to upload."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.support.checkpoints import Gang

STEP_1 = {"step-1/model": "1", "step-1/DONE": ""}


@pytest.fixture
def gang(tmp_path):
    return Gang(tmp_path)


@pytest.fixture
def rank(gang):
    return gang.first


@pytest.fixture
def pair(tmp_path):
    return Gang(tmp_path, size=2)


def save(rank, files):
    rank.write(files)
    rank.gang.wait()


def overflow_the_queue(rank):
    places = [rank.folder / name for name in ("a.tmp", "b.tmp")]
    places[0].touch()
    for turn in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 2):
        places[turn % 2].rename(places[1 - turn % 2])
    for place in places:
        place.unlink(missing_ok=True)


def test_a_file_is_whole_once_its_writer_has_closed_it_and_lives_on(gang, rank):
    with rank.writing("step-1.pt") as close:
        gang.wait(60)
        assert gang.whole() == {}
        close("1")
        gang.wait(1)
        assert gang.whole() == {}
        gang.wait(1)
        assert gang.whole() == {"step-1.pt": "1"}


@pytest.mark.parametrize("ending", [None, "failed", "stopped"])
@pytest.mark.parametrize(("one", "two"), [("step-1.pt", "step-2.pt"), ("last.pt", "last.pt"), ("é 1", "é 2")])
def test_a_killed_writers_file_never_counts(gang, rank, one, two, ending):
    save(rank, {one: "1"})
    with rank.writing(two):
        gang.wait()
    gang.wait()

    assert gang.whole(ending) == {one: "1"}


def test_a_killed_writers_folder_does_not_count_by_its_newer_sibling(gang, rank):
    save(rank, STEP_1)
    with rank.writing("step-2/model"):
        gang.wait()
    save(rank, {"step-3/model": "3"})

    assert gang.whole("failed") == STEP_1
    assert rank.tracker.not_stored == {"checkpoints/step-2": "it was not finished"}


def test_a_file_that_an_exception_closed_does_not_count_while_torchrun_lingers(gang, rank):
    save(rank, {"step-1.pt": "1"})
    rank.tracebacks.append(gang.clock())
    rank.write({"step-2.pt": "half"})
    gang.wait(30)

    assert gang.whole("failed") == {"step-1.pt": "1"}


@pytest.mark.parametrize("ending", [None, "well"])
@pytest.mark.parametrize("path", ["step-2.pt", "step-2/model.pt"])
def test_a_cut_zip_never_counts_and_is_not_examined_over_and_over(gang, rank, path, ending):
    rank.write({path: ""})
    with zipfile.ZipFile(rank.folder / path, "w") as archive:
        archive.writestr("data", "weights")
    os.truncate(rank.folder / path, 45)
    save(rank, {"step-2/DONE": ""} if "/" in path else {})
    looks = rank.processes.looks
    gang.wait()

    assert rank.processes.looks == looks
    assert gang.whole(ending) == {}
    assert "cut short" in rank.tracker.not_stored[f"checkpoints/{path.partition('/')[0]}"]


def test_a_save_in_place_that_begins_while_the_last_is_being_pinned_is_not_taken_for_it(gang, rank):
    rank.write({"last.pt": "1"})
    second = rank.writing("last.pt")
    rank.processes.after_the_next_look = second.__enter__
    gang.wait()
    second.__exit__(None, None, None)
    gang.wait()

    assert gang.whole() == {}


def test_a_file_that_is_read_all_the_time_counts(gang, rank):
    def read():
        (rank.folder / "last.pt").read_text()
        rank.processes.after_the_next_look = read

    rank.write({"last.pt": "1"})
    read()
    gang.wait()

    assert gang.whole() == {"last.pt": "1"}


def test_a_folder_that_is_rewritten_in_place_is_never_a_mix_of_two_saves(gang, rank):
    first = {"last/optimizer": "1", "last/model": "large 1", "last/DONE": ""}
    second = {path: text.replace("1", "2") for path, text in first.items()}
    save(rank, first)
    for path, text in second.items():
        assert gang.whole() == first
        save(rank, {path: text})

    assert gang.whole() == second


@pytest.mark.parametrize("draft", ["optimizer.pt", "optimizer.pt.tmp"])
def test_the_files_of_one_save_count_together(gang, rank, draft):
    rank.write({"model.pt": "1"})
    with rank.writing(draft) as close:
        gang.wait(20)
        assert gang.whole() == {}
        close("1")
        gang.wait(0)
    if draft != "optimizer.pt":
        rank.rename(draft, "optimizer.pt")
    gang.wait()

    assert gang.whole() == {"model.pt": "1", "optimizer.pt": "1"}


def test_a_log_that_stays_open_does_not_hold_up_later_saves(gang, rank):
    with rank.writing("train.log"):
        gang.wait()
        save(rank, {"model.pt": "1"})

        assert gang.whole() == {"model.pt": "1"}


@pytest.mark.parametrize(
    "sign",
    [
        {"step-1/DONE": ""},
        {"step-1/trainer_state.json": "{}"},
        {"step-1.done": ""},
        {"step-2/model": "2"},
        {"latest": "step-1\n"},
        {"latest_checkpointed_iteration.txt": "1"},
    ],
    ids=lambda sign: next(iter(sign)),
)
@pytest.mark.parametrize("pause", [0, 2])
def test_a_folder_needs_a_sign_that_it_is_complete(gang, rank, sign, pause):
    save(rank, {"step-1/model": "1"})
    rank.write({"step-1/optimizer": "1"})
    gang.wait(pause)
    assert gang.whole() == {}

    save(rank, sign)

    assert gang.whole().items() >= {"step-1/model": "1", "step-1/optimizer": "1"}.items()


@pytest.mark.parametrize("other", ["tmpab12cd34", ".lock", "metrics.json", "tmp/optimizer"])
def test_what_is_no_next_save_does_not_vouch_for_a_folder(gang, rank, other):
    save(rank, {"step-1/model": "1"})
    save(rank, {other: "{}"})

    assert "step-1/model" not in gang.whole()


def test_latest_vouches_for_a_folder_that_was_written_just_before_it(gang, rank):
    for step in ("1", "2"):
        save(rank, {f"step-{step}/model": step, "latest": f"step-{step}"})

        assert gang.whole() == {f"step-{step}/model": step, "latest": f"step-{step}"}


@pytest.mark.parametrize("target", ["step-1", "step-2"])
def test_a_link_that_is_made_anew_after_a_crash_vouches_for_nothing(gang, rank, target):
    """entrypoint.sh does that to every link."""
    save(rank, STEP_1)
    (rank.folder / "step-2").mkdir()
    rank.link("latest", target)
    gang.wait()
    save(rank, {"step-2/model": "2"})
    rank.link("latest", target)

    assert "step-2/model" not in gang.whole("failed")


@pytest.mark.parametrize("ending", ["well", "stopped"])
def test_links_in_folders_that_are_made_anew_at_the_end_change_neither_order_nor_wholeness(gang, rank, ending):
    for step in "12":
        rank.write({"tmp/model": step})
        rank.link("tmp/alias", "model")
        rank.rename("tmp", f"step-{step}")
        gang.wait()
    for step in "21":
        rank.link(f"step-{step}/alias", "model")

    assert gang.whole(ending) == {"step-2/model": "2", "step-2/alias": "2"}


def test_adding_to_an_old_checkpoint_does_not_make_it_the_newest(gang, rank):
    for step in "12":
        save(rank, {f"step-{step}/model": step, f"step-{step}/DONE": ""})
    save(rank, {"step-1/evaluation.json": "{}"})

    assert gang.whole() == {"step-2/model": "2", "step-2/DONE": ""}


def test_two_folders_may_take_turns(gang, rank):
    for step in range(4):
        files = {f"slot-{step % 2}/model": str(step), f"slot-{step % 2}/DONE": ""}
        save(rank, files)

        assert gang.whole() == files


def test_a_folder_that_is_half_removed_counts_as_it_was_saved(gang, rank):
    save(rank, STEP_1)
    (rank.folder / "step-1/model").unlink()
    gang.wait()

    assert gang.whole("failed") == STEP_1


@pytest.mark.parametrize(("ending", "is_stored"), [("well", True), ("failed", False)])
def test_a_folder_that_loses_a_file_right_after_its_marker_is_stored_or_reported(gang, rank, ending, is_stored):
    save(rank, {"step-1/scratch": ""})
    rank.write(STEP_1)
    (rank.folder / "step-1/scratch").unlink()
    gang.wait()

    assert gang.whole(ending) == (STEP_1 if is_stored else {})
    assert bool(rank.tracker.not_stored) != is_stored


def test_what_the_script_has_rotated_away_does_not_fill_the_disk(gang, rank):
    for step in range(8):
        rank.write({f"checkpoint-{step}/model": "", f"checkpoint-{step}/trainer_state.json": ""})
        shutil.rmtree(rank.folder / f"checkpoint-{step - 1}", ignore_errors=True)
        gang.wait(60)

    assert len(rank.pins) == 3


def test_a_restarted_sidecar_finds_the_saves_again_and_frees_its_old_pins(gang, rank):
    save(rank, STEP_1)
    rank.start_sidecar()
    gang.wait()

    assert gang.whole() == STEP_1
    assert len(rank.pins) == 1


def test_saves_that_the_kernel_had_no_room_to_report_are_found(gang, rank):
    save(rank, {"last.pt": "1", "gone/model": "1", "step-1/model": "1"})
    overflow_the_queue(rank)
    shutil.rmtree(rank.folder / "gone")
    save(rank, {"last.pt": "2", "step-1/DONE": ""})

    assert gang.whole().items() >= {"last.pt": "2", **STEP_1}.items()
    now = {each.name: each.generation for each in rank.tracker.offer().versions if each.present}
    assert now == {"last.pt": 2, "step-1": 1}


def test_a_torn_file_stays_torn_when_the_kernels_queue_overflows(gang, rank):
    save(rank, {"step-1.pt": "1"})
    with rank.writing("step-2.pt"):
        gang.wait()
    gang.wait()
    overflow_the_queue(rank)
    gang.wait()

    assert gang.whole() == {"step-1.pt": "1"}


@pytest.mark.parametrize("ending", [None, "well"])
@pytest.mark.parametrize("path", ["caf\udce9/model", "step-1/caf\udce9"])
def test_a_name_that_storage_cannot_take_is_reported_and_holds_up_nothing_else(gang, rank, path, ending):
    save(rank, {path: "1"})
    save(rank, {"other/DONE": ""})

    assert gang.whole(ending) == {"other/DONE": ""}
    assert ["UTF-8" in why for why in rank.tracker.not_stored.values()] == [True]


def test_what_is_no_file_is_reported(gang, rank):
    rank.write(STEP_1)
    rank.link("step-1/broken", "nowhere")
    rank.link("loop", "loop")
    os.mkfifo(rank.folder / "pipe")
    gang.wait()

    assert gang.whole("well") == STEP_1
    assert set(rank.tracker.not_stored) == {f"checkpoints/{path}" for path in ("step-1/broken", "loop", "pipe")}


def test_a_rank_that_added_to_the_last_save_is_waited_for(pair):
    def add(rank, step):
        rank.write({f"tmp/{rank.number}": step})
        rank.rename("tmp", f"step-{step}")

    for rank in pair.ranks:
        add(rank, "1")
    add(pair.first, "2")
    pair.wait(3600)
    assert pair.whole() == {"step-1/0": "1", "step-1/1": "1"}

    add(pair.ranks[1], "2")
    pair.wait()
    assert pair.whole() == {"step-2/0": "2", "step-2/1": "2"}


@pytest.mark.parametrize("makes_the_folder", [False, True])
def test_a_rank_may_have_no_part(pair, makes_the_folder):
    pair.first.write(STEP_1)
    if makes_the_folder:
        (pair.ranks[1].folder / "step-1").mkdir()
    pair.wait()

    assert pair.whole() == STEP_1


def test_a_marker_does_not_speak_for_a_rank_that_still_writes(pair):
    pair.first.write(STEP_1)
    with pair.ranks[1].writing("step-1/shard"):
        pair.wait(60)
        assert pair.whole() == {}
    pair.wait()

    assert pair.whole("failed") == {}
