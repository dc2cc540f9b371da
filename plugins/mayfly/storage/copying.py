"""Copies a step's results to another folder of the same storage, without their passing through this machine."""

import hashlib

from mayfly.errors import StorageError
from mayfly.storage.manifest import Manifest
from mayfly.transfer import checksums
from mayfly.transfer.layout import RunLayout
from mayfly.transfer.rclone import Rclone


class LostResultsError(StorageError):
    """The stored results are not those that their step wrote, so no retry can copy them."""


def copy_artifacts(rclone: Rclone, source: RunLayout, target: RunLayout, manifest_sha256: str) -> None:
    """Copies and checks the artifacts, and then their manifest. It is safe to repeat."""
    text = rclone.read(source.manifest)
    if text is None or hashlib.sha256(text).hexdigest() != manifest_sha256:
        raise LostResultsError(f"{source.manifest} is missing, or is not the one that its step wrote.")
    manifest, origin, copy = Manifest.parse(text, source.manifest), source.tree("artifacts"), target.tree("artifacts")
    rclone.transfer("copy", ((f"{origin}/{each.path}", f"{copy}/{each.path}") for each in manifest.files))
    if faulty := _faulty_copies(rclone, origin, copy, manifest):
        raise LostResultsError(
            f"{origin}/{faulty[0]} is missing, or is not what its step wrote. Check what else writes to this storage."
        )
    rclone.write(target.manifest, text)


def write_an_empty_manifest(rclone: Rclone, layout: RunLayout) -> str:
    """Records that a run has no artifacts of its own, and returns the manifest's checksum."""
    rclone.write(layout.manifest, text := Manifest(files=[]).to_json().encode())
    return hashlib.sha256(text).hexdigest()


def copy_logs_and_checkpoints(rclone: Rclone, source: RunLayout, target: RunLayout) -> None:
    pairs = [(source.tree(kind), target.tree(kind)) for kind in ("logs", "checkpoints")]
    for origin, copy in (*pairs, (source.checkpoint_index, target.checkpoint_index)):
        paths = rclone.files(origin, at_any_depth=True)
        rclone.transfer("copy", ((f"{origin}/{path}", f"{copy}/{path}") for path in paths))


def _faulty_copies(rclone: Rclone, origin: str, copy: str, manifest: Manifest) -> list[str]:
    """Returns the paths whose copy is wrong. A store can tell only a file's size, and often its MD5."""
    if rclone.is_a_folder:
        expected = [checksums.Expected(path=each.path, size=each.size, sha256=each.sha256) for each in manifest.files]
        return [
            path for path, _ in rclone.on_a_folder(f"read {copy}", lambda: checksums.faulty_in(copy, expected), copy)
        ]
    sizes = {each.path: each.size for each in manifest.files}
    md5s = {path: md5 for path, _, md5 in rclone.inspect(origin, sizes)}
    intact = {
        path
        for path, size, md5 in rclone.inspect(copy, sizes)
        if size == sizes[path] and (not (md5 and md5s.get(path)) or md5 == md5s[path])
    }
    return [path for path in sizes if path not in intact]
