"""After an attempt or a run: the last checkpoints get their records, and the kept ones their own names."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mayfly.errors import ConflictError, StorageError
from mayfly.storage import trees
from mayfly.storage.checkpoints import choosing
from mayfly.storage.checkpoints.choosing import Candidate
from mayfly.storage.checkpoints.offers import Checkpoint, Offer, StoredFile
from mayfly.storage.checkpoints.pins import Pin
from mayfly.storage.checkpoints.shelf import UPLOADS, OverwrittenError, Shelf, part_of

LAST_OFFER = "checkpoints.json"  # in a rank's results

Complaint = Callable[[str], object]


def store_last_versions(shelf: Shelf, results: Path, attempt: int, rank: int, *, fetched: bool = False) -> None:
    """Newest first, since a spot node's notice is short. `fetched` results were copied out of their pod."""
    if not (results / LAST_OFFER).exists():
        return
    offer = Offer.of(json.loads((results / LAST_OFFER).read_text()))
    due = [each for each in offer.versions if not each.stored and Pin(results, each.id).exists]
    for version in sorted(due, key=lambda each: each.at, reverse=True):
        pin = Pin(results, version.id)
        if fetched:
            pin.restamp()
        with suppress(OverwrittenError):
            shelf.store_part(attempt, pin)
            version.stored = True
            (results / LAST_OFFER).write_bytes(offer.to_json())
            _store_offer(shelf, offer, attempt, rank)
    if not any(each.stored for each in due):
        _store_offer(shelf, offer, attempt, rank)


def _store_offer(shelf: Shelf, offer: Offer, attempt: int, rank: int) -> None:
    shelf.rclone.write(f"{shelf.layout.last_offers(attempt)}/rank-{rank}.json", offer.to_json())


def settle(shelf: Shelf, attempt: int, size: int, keep: int, complain: Complaint) -> list[Checkpoint]:
    """Can be repeated. Returns all that count. A conflict is raised once the rest is done."""
    shelf.finish_adding(attempt)
    offers, stored = _last_offers(shelf, attempt, size), shelf.checkpoints(complain)
    unwanted, conflicts = choosing.disproved(offers, stored, attempt), []
    for candidate in choosing.choose(offers, [each for each in stored if each not in unwanted], attempt, keep):
        try:
            checkpoint = shelf.assemble(attempt, candidate, f"{attempt}-last-{candidate.at // 2:.0f}")
        except ConflictError as error:
            conflicts.append(error)
            continue
        shelf.add(checkpoint)
        unwanted += [each for each in stored if candidate.is_a_save_of(each, attempt) and each not in unwanted]
        stored.append(checkpoint)
    # Nothing older goes here: until an attempt has restored them, the newest may yet prove damaged.
    for each in unwanted:
        shelf.withdraw(each)
    if conflicts:
        raise conflicts[0]
    return [each for each in stored if each not in unwanted]


def verify(shelf: Shelf, checkpoints: Sequence[Checkpoint]) -> None:
    for checkpoint in checkpoints:
        for part in checkpoint.paths_by_part():
            files = [file for file in checkpoint.files if file["part"] == part]
            if fault := trees.first_fault(shelf.rclone, f"{shelf.root}/{part}", files):
                raise StorageError(f"{fault}. Check what else writes to this storage.")


def publish(shelf: Shelf, attempt: int, size: int, keep: int, complain: Complaint) -> None:
    """Moves the newest of each name to checkpoints/NAME. Only once no pod is left, so that none can write over it."""
    if not _folders(shelf, 1):
        return
    with suppress(ConflictError):  # `collect` has said so
        settle(shelf, attempt, size, keep, complain)
    kept = shelf.prune(shelf.checkpoints(), keep)
    by_name = {each.name: each for each in reversed(kept)}
    for checkpoint in by_name.values():
        for part, paths in checkpoint.paths_by_part().items():
            shelf.rclone.move(f"{shelf.root}/{part}", shelf.root, paths)
    for link in (each for each in by_name.values() if each.is_link and each.points_to in by_name):
        target = by_name[str(link.points_to)]  # a store has no links
        if target.is_folder:
            inside = [file["path"].partition("/")[2] for file in target.files]
            shelf.rclone.fetch_files(f"{shelf.root}/{target.name}", inside, f"{shelf.root}/{link.name}")
        elif target.files:
            shelf.rclone.copy_file(f"{shelf.root}/{target.name}", f"{shelf.root}/{link.name}")
    needed = {part for each in kept if by_name[each.name] != each for part in each.paths_by_part()}
    for candidate in _unproven(_last_offers(shelf, attempt, size), kept, attempt):
        name, parts = candidate.first.name, [part_of(attempt, each) for each in candidate.ids]
        if name in by_name:
            needed.update(parts)
            continue
        if candidate.first.is_link:
            complain(f"checkpoints/{name} is not stored: it links to {candidate.first.points_to}, which is not kept.")
            continue
        complain(f"checkpoints/{name} is stored, but was not known to be whole, so no run resumes from it.")
        for part in parts:
            shelf.rclone.move(f"{shelf.root}/{part}", shelf.root)
    _purge_uploads(shelf, needed)


def take_over(source: Shelf, shelf: Shelf, complain: Complaint) -> list[Checkpoint]:
    """Copies another run's newest checkpoints, and those before them to fall back on. Both are in one store."""
    taken: list[Checkpoint] = []
    for number, checkpoint in enumerate(choosing.newest(source.checkpoints(complain), 2)):
        part = part_of(0, str(number))
        for earlier_part, paths in checkpoint.paths_by_part().items():
            upload = f"{source.root}/{earlier_part}"
            unmoved = shelf.rclone.inspect(upload, paths, md5=False)
            for place, some in (
                (upload, list(unmoved)),
                (source.root, [each for each in paths if each not in unmoved]),
            ):
                if some:
                    shelf.rclone.fetch_files(place, some, f"{shelf.root}/{part}")
        files: list[StoredFile] = [file | {"part": part} for file in checkpoint.files]
        # Attempts no longer tell them apart, and two nodes' clocks may differ.
        at = min(checkpoint.at, taken[-1].at - 0.001) if taken else checkpoint.at
        taken.append(replace(checkpoint, attempt=0, at=at, parts=[str(number)], files=files))
        shelf.add(taken[-1])
    return taken


def _last_offers(shelf: Shelf, attempt: int, size: int) -> dict[int, Offer]:
    """A rank that was lost has an empty one. What was not stored is as good as torn."""
    texts, offers = shelf.rclone.read_all(shelf.layout.last_offers(attempt)), {}
    for rank in range(size):
        try:
            offers[rank] = Offer.of(json.loads(texts[f"rank-{rank}.json"]))
        except (KeyError, ValueError, TypeError):
            offers[rank] = Offer()
        for version in offers[rank].versions:
            version.state = version.state if version.stored or version.is_empty else "open"
    return offers


def _unproven(offers: dict[int, Offer], kept: Sequence[Checkpoint], attempt: int) -> list[Candidate]:
    """What the script left, closed and newer than all that counts, without a sign that it is complete."""
    if not all(offer.is_last for offer in offers.values()):
        return []
    return [
        candidate
        for candidate in choosing.candidates_in(offers)
        if all(part.present and part.state != "open" for part in candidate.parts.values())
        and not any(each.series == candidate.first.series and each.order >= (attempt, candidate.at) for each in kept)
    ]


def _folders(shelf: Shelf, depth: int) -> list[str]:
    place = f"{shelf.root}/{UPLOADS}"
    listing = shelf.rclone.run(
        f"list {place}", ["lsf", "-R", "--dirs-only", f"--max-depth={depth}", place], missing_ok=True
    )
    return [f"{UPLOADS}/{line.rstrip('/')}" for line in listing.decode().splitlines()]


def _purge_uploads(shelf: Shelf, needed: set[str]) -> None:
    for folder in _folders(shelf, 2) if needed else [UPLOADS]:
        if not any(f"{part}/".startswith(f"{folder}/") for part in needed):
            shelf.rclone.purge(f"{shelf.root}/{folder}")
