"""Copies within folder storage, which need no rclone."""

import threading
from types import SimpleNamespace

import pytest

from mayfly.errors import StorageError
from mayfly.transfer import local_files
from mayfly.transfer.rclone import Rclone

pytestmark = pytest.mark.unit


@pytest.fixture
def rclone(tmp_path):
    (tmp_path / "from/folder").mkdir(parents=True)
    for name in ("a", "folder/b"):
        (tmp_path / "from" / name).write_text(name)
    return Rclone(tmp_path / "no-such-program")


def texts_in(folder):
    return {str(each.relative_to(folder)): each.read_text() for each in folder.rglob("*") if each.is_file()}


def test_the_files_that_exist_are_copied(rclone, tmp_path):
    rclone.fetch_files(f"{tmp_path}/from", ["a", "missing", "folder", "folder/b", "a/below"], tmp_path / "to")
    rclone.transfer("copy", [(f"{tmp_path}/from/{name}", f"{tmp_path}/to/{name}.copy") for name in ("a", "missing")])

    assert texts_in(tmp_path / "to") == {"a": "a", "folder/b": "folder/b", "a.copy": "a"}


def test_a_file_that_is_deleted_during_its_copy_counts_as_missing(rclone, tmp_path, monkeypatch):
    def delete_and_read(source, *_):
        (tmp_path / "from/a").unlink()
        raise FileNotFoundError(2, "No such file or directory", source)

    monkeypatch.setattr(local_files.checksums, "read", delete_and_read)

    rclone.fetch_files(f"{tmp_path}/from", ["a"], tmp_path / "to")

    assert texts_in(tmp_path / "to") == {}


def test_a_destination_that_cannot_be_written_is_an_error(rclone, tmp_path):
    (tmp_path / "to").touch()

    with pytest.raises(StorageError, match=f"could not copy to {tmp_path}/to/a: Not a directory"):
        rclone.fetch_files(f"{tmp_path}/from", ["a"], tmp_path / "to")


@pytest.mark.parametrize(
    ("count", "seconds_each", "at_once"), [(1002, 0.0002, 1), (1002, 0.005, 4), (101, 10, 4), (4, 10, 4)]
)
def test_each_file_is_copied_once_and_only_many_quick_copies_run_in_turn(
    tmp_path, monkeypatch, seconds_each, at_once, count
):
    copied, threads, all_have_begun = [], set(), threading.Barrier(4)

    def copy_one(source, *_, **__):
        if (thread := threading.current_thread()) is not threading.main_thread() and thread not in threads:
            threads.add(thread)
            all_have_begun.wait(30)
        copied.append(source)

    monkeypatch.setattr(local_files, "copy_one", copy_one)
    monkeypatch.setattr(local_files, "time", SimpleNamespace(monotonic=lambda: len(copied) * seconds_each))
    paths = [str(number) for number in range(count)]

    local_files.copy(tmp_path, paths, "to", False, lambda: False)

    assert sorted(copied) == sorted(f"{tmp_path}/{path}" for path in paths)
    assert (len(threads) or 1) == at_once
