"""What a snapshot holds and what comes back, rule by rule of docs/guides/checkpoints.md."""

import json
import os
import shutil
from pathlib import Path

import pytest

from mayfly.checkpoints.restore import RestoreError
from mayfly.checkpoints.store import UPLOADS
from mayfly.errors import ConflictError
from tests.support.checkpoints import QUIET, Gang, contents, restored, save

pytestmark = pytest.mark.integration


def trainers(step, best=None):
    state = {"best_model_checkpoint": best and f"/anywhere/checkpoint-{best}"}
    return {f"checkpoint-{step}/model": str(step), f"checkpoint-{step}/trainer_state.json": json.dumps(state)}


def uploads(gang, pattern):
    return list(gang.folder.glob(f"storage/checkpoints/{UPLOADS}/*/*/{pattern}"))


@pytest.mark.parametrize("pause", [0, 2, QUIET])
@pytest.mark.parametrize(
    "name",
    [
        "model-0000{}-of-00005.safetensors",
        "checkpoint-0000{}-of-00005.bin",
        "fold-{}.pt",
        "seed{}/model.pt",
        "layer_0{}-model_states.pt",
        "a/b/c/expert_{}.bin",
        "version_{}/checkpoints/last.ckpt",
    ],
)
def test_files_whose_numbers_count_no_progress_all_come_back(gang, name, pause):
    files = {name.format(number): str(number) for number in range(1, 6)}
    for path, text in files.items():
        gang.first.write({path: text})
        gang.upload(pause)
    gang.upload(QUIET)

    assert restored(gang) == files
    assert gang.publish() == files


@pytest.mark.parametrize("name", ["{}.pt", "{}/model", "ckpt-{}.pt"])
def test_numbered_files_of_one_save_are_no_series(gang, name):
    files = {name.format(number): str(number) for number in range(5)}
    save(gang, files)

    assert restored(gang) == files


@pytest.mark.parametrize(
    "name",
    ["{}.pt", "{}/model", "step_{}.pt", "a/b/epoch={0}-step={0}0.ckpt", "iter_000000{}/x", "run/global_step{}/x"],
)
def test_of_a_numbered_series_the_newest_few_stay_and_the_newest_comes_back(gang, name):
    for number in range(1, 6):
        save(gang, {name.format(number): str(number)})

    assert restored(gang) == {name.format(5): "5"}
    assert gang.publish() == {name.format(number): str(number) for number in (3, 4, 5)}
    assert sum(each.startswith("Deleted from storage, since keep_checkpoints is 3") for each in gang.told) == 2


def test_keep_checkpoints_all_turns_the_exception_off(tmp_path):
    gang, files = Gang(tmp_path, keep=None), {f"step-{number}.pt": str(number) for number in range(1, 6)}
    for path, text in files.items():
        save(gang, {path: text})

    assert restored(gang) == files


def test_a_save_that_the_script_kept_while_it_deleted_a_later_one_always_comes_back(tmp_path):
    gang = Gang(tmp_path, keep=1)
    for step in range(1, 6):
        gang.first.write(trainers(step))
        if step > 2:
            shutil.rmtree(gang.first.folder / f"checkpoint-{step - 1}")
        gang.upload(4)
    gang = gang.restart()
    assert contents(gang.first.folder) == trainers(1) | trainers(5)

    for step in (6, 7):
        save(gang, trainers(step))

    assert restored(gang) == trainers(1) | trainers(7)


def test_a_save_that_the_newest_names_comes_back_for_as_long_as_it_does(tmp_path):
    gang = Gang(tmp_path, keep=1)
    for step in range(1, 5):
        save(gang, trainers(step, best=1))
    gang = gang.restart()
    assert contents(gang.first.folder) == trainers(1, best=1) | trainers(4, best=1)

    save(gang, trainers(5, best=5))

    assert restored(gang) == trainers(5, best=5)


@pytest.mark.parametrize("kind", ["link", "pointer"])
def test_a_save_that_a_link_or_a_pointer_names_comes_back(tmp_path, kind):
    gang = Gang(tmp_path, keep=1)
    save(gang, {"step-1.pt": "1"})
    gang.first.link("best", "step-1.pt") if kind == "link" else gang.first.write({"best": "step-1.pt\n"})
    for step in "234":
        save(gang, {f"step-{step}.pt": step})

    assert set(restored(gang)) == {"best", "step-1.pt", "step-4.pt"}


def test_files_come_back_with_their_times_and_may_still_be_run(gang):
    gang.first.write({"tools/eval.sh": "true", "old": "1"})
    (gang.first.folder / "tools/eval.sh").chmod(0o755)
    os.utime(gang.first.folder / "old", (1e9, 1e9))
    gang.upload(QUIET)

    folder = gang.restart().first.folder

    assert (folder / "old").stat().st_mtime == 1e9
    assert [os.access(folder / path, os.X_OK) for path in ("tools/eval.sh", "old")] == [True, False]


def test_an_unchanged_file_is_uploaded_once_over_saves_and_attempts(gang):
    save(gang, {"base/weights": "large"})
    for step in "12":
        save(gang, {f"step-{step}.pt": step})
        gang = gang.restart()

    assert len(uploads(gang, "base/weights")) == 1
    assert contents(gang.first.folder) == {"base/weights": "large", "step-2.pt": "2"}


def test_what_the_script_deleted_never_comes_back_even_if_it_saves_nothing_more(gang):
    save(gang, {"scratch/a": "1", "model.pt": "1"})
    gang = gang.restart()
    shutil.rmtree(gang.first.folder / "scratch")
    gang.upload(QUIET)

    assert restored(gang) == {"model.pt": "1"}


def test_removing_a_folder_removes_every_ranks_part_of_it(pair):
    for name in ("warmup", "main"):
        pair.ranks[1].write({f"{name}/shard-1": name})
        save(pair, {f"{name}/shard-0": name, f"{name}/DONE": ""})
    shutil.rmtree(pair.first.folder / "warmup")
    pair.upload(QUIET)

    assert restored(pair) == {"main/shard-0": "main", "main/shard-1": "main", "main/DONE": ""}


@pytest.mark.parametrize("before", ["nothing", "a restart", "a clearing"])
@pytest.mark.parametrize("ending", [None, "well", "failed"])
def test_a_save_that_one_rank_soon_deletes_leaves_no_part_of_another_rank(pair, before, ending):
    def save_together(step):
        pair.ranks[1].write({f"checkpoint-{step}/rng_state_1.pth": str(step)})
        pair.first.write({f"checkpoint-{step}/rng_state_0.pth": str(step)} | trainers(step))

    save_together(20)
    pair.upload(QUIET)
    pair = pair.restart() if before == "a restart" else pair
    if before == "a clearing":
        (pair.first.folder / "checkpoint-25").mkdir()
        shutil.rmtree(pair.first.folder / "checkpoint-25")
        pair.wait(0.1)
    save_together(25)
    pair.upload()
    assert pair.stored() == ["checkpoint-20", "checkpoint-25"]
    save_together(30)
    pair.wait(0.1)
    shutil.rmtree(pair.first.folder / "checkpoint-25")
    pair.wait()
    pair.end(ending) if ending else pair.upload(QUIET)

    assert {path.partition("/")[0] for path in pair.publish()} == {"checkpoint-20", "checkpoint-30"}


def test_an_overwrite_on_one_rank_applies_to_all(pair):
    save(pair, {"best.pt": "of rank 0"})
    pair.upload(QUIET)
    save(pair, {"best.pt": "of rank 1"}, rank=1)

    assert restored(pair) == {"best.pt": "of rank 1"}


def test_one_ranks_rename_of_a_folder_moves_every_ranks_part(pair):
    for rank in pair.ranks:
        rank.write({f"tmp/shard-{rank.number}": "1"})
    pair.wait(0.5)
    pair.first.rename("tmp", "step-1")
    pair.upload(QUIET)

    assert restored(pair) == {"step-1/shard-0": "1", "step-1/shard-1": "1"}


@pytest.mark.parametrize("ending", [None, "failed", "stopped"])
def test_a_new_model_never_meets_an_old_optimizer(gang, ending):
    for step in "123":
        gang.first.write({"model.pt": step})
        gang.upload(4)
        if step != "3":
            gang.first.write({"optimizer.pt": step})
            gang.upload(15)
    if ending:
        gang.end(ending)

    assert restored(gang) == {"model.pt": "2", "optimizer.pt": "2"}


@pytest.mark.parametrize(("log", "mode"), [("run/events.out.tfevents.1", "w"), ("run/anything", "a")])
def test_a_log_holds_up_no_save_beside_it_and_comes_back(gang, log, mode):
    with gang.first.writing(log, mode):
        for epoch in "123":
            gang.first.write({"run/checkpoints/draft": epoch})
            gang.first.rename("run/checkpoints/draft", f"run/checkpoints/epoch={epoch}.ckpt")
            gang.upload(4)

        assert restored(gang) == {log: "half", "run/checkpoints/epoch=3.ckpt": "3"}


def test_a_status_file_that_changes_all_the_time_holds_up_no_save(gang):
    for second in range(40):
        gang.first.write({"status.json": str(second)} | ({"weights": "1"} if second == 10 else {}))
        gang.upload(1)

    assert restored(gang)["weights"] == "1"


def test_a_script_that_saves_more_often_than_it_is_quiet_has_its_saves_stored(gang):
    for step in range(6):
        gang.first.write({"net": str(step), "opt": str(step)})
        gang.upload(3)

    assert restored(gang) == {"net": "5", "opt": "5"}


def test_a_file_whose_writer_mayfly_killed_does_not_count_after_a_good_end(gang):
    save(gang, {"step-1.bin": "1"})
    with gang.first.writing("step-2.bin"):
        gang.wait()
        gang.first.processes.moments["killed"] = gang.first.processes.listing()
    gang.end("well")

    assert gang.publish() == {"step-1.bin": "1"}
    assert "had to kill its writer" in gang.first.tracker.unsaved()["step-2.bin"]


def test_a_folder_that_changes_with_no_snapshot_to_follow_is_explained(gang):
    with gang.first.writing("state.db", "w+"):
        for _ in range(20):
            gang.upload(60)

    assert [each for each in gang.told if "state.db does not count yet: it is still open for writing" in each]
    assert len(gang.told) == 1


def test_small_texts_that_differ_between_ranks_take_the_lowest_ranks_copy(pair):
    for rank in pair.ranks:
        rank.write({"checkpoint-1/model.safetensors": "same", "checkpoint-1/trainer_state.json": str(rank.number)})
    pair.upload()

    assert restored(pair) == {"checkpoint-1/model.safetensors": "same", "checkpoint-1/trainer_state.json": "0"}
    assert [each for each in pair.told if "different bytes to checkpoints/checkpoint-1/trainer_state.json" in each]


@pytest.mark.parametrize("path", ["model.safetensors", "deep/down/last.ckpt"])
def test_weights_that_differ_between_ranks_are_in_conflict(pair, path):
    for rank in pair.ranks:
        rank.write({path: str(rank.number)})

    with pytest.raises(ConflictError, match=path):
        pair.upload(QUIET)


def test_damage_in_an_older_save_leaves_it_out_with_a_warning(tmp_path):
    gang = Gang(tmp_path, keep=None)
    for step in (1, 2):
        save(gang, trainers(step))
    uploads(gang, "checkpoint-1/model")[0].write_text("x")

    gang = gang.restart()

    assert contents(gang.first.folder) == trainers(2)
    assert "checkpoint-1 is damaged" in gang.told[0]


def test_damage_in_a_save_that_the_newest_names_is_an_error(gang):
    for step in (1, 2):
        save(gang, trainers(step, best=1))
    uploads(gang, "checkpoint-1/model")[0].unlink()

    with pytest.raises(RestoreError, match=r"checkpoint-1 is damaged .* checkpoint-2/trainer_state\.json names it"):
        gang.restart()


def test_a_node_that_cannot_hold_all_gets_its_own_files_and_rank_0s(tmp_path, monkeypatch):
    gang, shards = Gang(tmp_path, size=3), {f"last/shard-{number}": str(number) * 100 for number in range(3)}
    for rank, (path, text) in zip(gang.ranks, shards.items(), strict=True):
        rank.write({path: text})
    save(gang, {"last/DONE": ""})
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(tmp_path)._replace(free=300)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        gang = gang.restart()
    assert [{Path(path).name for path in contents(rank.folder)} - {"DONE", "shard-0"} for rank in gang.ranks] == [
        set(),
        {"shard-1"},
        {"shard-2"},
    ]
    assert "only its own files and rank 0's" in gang.told[0]

    save(gang, {"notes.txt": "more"})

    assert restored(gang) == shards | {"last/DONE": "", "notes.txt": "more"}


def test_what_is_an_artifact_too_is_never_deleted_for_its_age(tmp_path):
    gang = Gang(tmp_path, keep=1, globs=["adapter-*"])
    for step in "123":
        save(gang, {f"adapter-step-{step}.pt": step, f"state-step-{step}.pt": step})
    gang.end("well")

    assert set(gang.publish()) == {"adapter-step-1.pt", "adapter-step-2.pt", "adapter-step-3.pt", "state-step-3.pt"}


@pytest.mark.parametrize("name", ["rank{}/state.pt", "state-{}.pt", "node_{}/a/b.bin"])
@pytest.mark.parametrize("ending", [None, "failed", "stopped"])
def test_files_that_each_rank_overwrites_under_its_own_name_come_back_from_one_save(pair, name, ending):
    for step in "12":
        for rank in pair.ranks:
            rank.write({name.format(rank.number): step})
        pair.upload(QUIET)
        pair.upload(QUIET)
    pair.first.write({name.format(0): "3"})
    with pair.ranks[1].writing(name.format(1)):
        pair.upload(QUIET)
        if ending:
            pair.end(ending, lost=[1])

        assert restored(pair) == {name.format(0): "2", name.format(1): "2"}


@pytest.mark.parametrize("is_finished", [True, False])
def test_trainers_save_after_sigterm_counts_once_every_rank_has_deleted_its_sentinel(pair, is_finished):
    sentinel = "checkpoint-7/checkpoint-is-incomplete.txt"
    pair.first.write(trainers(5))
    save(pair, {"checkpoint-5/rng_state_1.pth": "5"}, rank=1)
    for rank in pair.ranks:
        rank.stopped_at = pair.clock()
        rank.write({sentinel: "in progress"})
    pair.first.write(trainers(7))
    pair.ranks[1].write({"checkpoint-7/rng_state_1.pth": "7"})
    pair.wait(0.1)
    for rank in pair.ranks if is_finished else [pair.first]:
        (rank.folder / sentinel).unlink()
    pair.end("stopped")

    step = 7 if is_finished else 5
    assert restored(pair) == trainers(step) | {f"checkpoint-{step}/rng_state_1.pth": str(step)}
