"""`mayfly logs`: prints a rank's log. Standard output gets the log and nothing else."""

import codecs
import itertools
import os
import re
import select
import sys
import time
from collections.abc import Iterator

from mayfly.causes import headline
from mayfly.cli.live import check_rank, connections_of, run_named
from mayfly.cli.steps import Selection
from mayfly.cli.terminal import err, on_interrupt, plain
from mayfly.errors import BadInputError, MayflyError
from mayfly.lease import Lease
from mayfly.lifecycle.pruned import require_files
from mayfly.lifecycle.step.logs import RankLog
from mayfly.names import StepKey
from mayfly.state.leases import LeaseStore
from mayfly.storage.run_storage import layout_of
from mayfly.util.text import outcome_word

_UNFINISHED_SEQUENCE = re.compile(r"\x1b(\[[ -?]{0,64})?\Z")


def show_logs(run: str, rank: int, attempt: int | None, follow: bool, selection: Selection) -> int:
    on_interrupt()
    try:
        lease = selection.of(whole := run_named(run))
        check_rank(lease, rank)
        goes_on, follow = follow and not whole.outcome, follow and not lease.outcome
        if attempt and attempt > lease.step.attempt and not follow:
            had = f"the attempts 1 to {lease.step.attempt}" if lease.step.attempt > 1 else "only attempt 1"
            raise BadInputError(f"--attempt {attempt}: {lease.step_key.title} has had {had}.")
        with connections_of(lease):
            require_files(lease)
            if whole.steps and goes_on and not (selection or attempt):
                _follow_the_steps(lease, rank)
            else:
                _show(lease, rank, attempt, follow)
    except BrokenPipeError:
        return 0  # the reader has all that it wants
    except KeyboardInterrupt:
        return 130
    return 0


def _follow_the_steps(first: Lease, rank: int) -> None:
    """Follows a step and then each later one, or their trials one after another, until the run has ended."""
    leases, names = LeaseStore(), list((whole := LeaseStore().get(first.run)).steps)
    for name in names[names.index(first.step_key.step) :]:
        trials: list[int | None] = [*range(whole.job.step_named(name).trial_count)] or [None]
        for trial in trials[(first.step_key.trial or 0) * (name == first.step_key.step) :]:
            lease = leases.get_step(StepKey(first.run, name, trial))
            if rank < lease.job.num_nodes and (lease.started or not lease.outcome):
                try:
                    _show(lease, rank, None, follow=not lease.outcome)
                except _NoLogError as error:
                    _note(str(error))
                if lease.outcome:  # it ended while an earlier one was followed
                    _note_the_end(lease)
    while not (whole := leases.get(first.run)).outcome:
        time.sleep(1)
    _note(f"{whole.run} has ended ({outcome_word(whole.outcome, whole.reason)}).")


class _NoLogError(MayflyError):
    """The rank has left no log."""


def _show(lease: Lease, rank: int, only: int | None, follow: bool) -> None:
    if "train" not in lease.phases:
        if not follow:
            raise _NoLogError(_why_no_log(lease, rank, only))
        _note(f"Waiting for {lease.step_key.title} to start training.")
    output, found = _Output(), False
    for attempt in itertools.count(only or 1):
        log = RankLog(lease, attempt, rank)
        pieces = log.to_its_end() if follow else log.so_far()
        output.write(pieces, header=f"==> {lease.step_key.title}, rank {rank}, attempt {attempt} <==")
        lease, found = log.lease, found or log.found
        if attempt < lease.step.attempt:
            if not only:
                output.end_the_line()
            _note(_how_it_ended(lease, attempt) + ("" if log.found else f" Rank {rank} left no log in it."))
        if only or attempt >= lease.step.attempt:
            break
    if not found:
        raise _NoLogError(_why_no_log(lease, rank, only))
    if not log.found:
        _note(f"Rank {rank} has no log of attempt {attempt}{'' if lease.outcome else ' yet'}.")
    if follow and lease.outcome:
        _note_the_end(lease)


def _note_the_end(lease: Lease) -> None:
    assert lease.outcome is not None
    _note(f"{lease.step_key.title} has ended ({outcome_word(lease.outcome, lease.reason)}).")


def _how_it_ended(lease: Lease, attempt: int) -> str:
    cause = headline(lease.step.attempts[attempt].cause).rstrip(".") if attempt in lease.step.attempts else ""
    return f"Attempt {attempt} ended: {cause}." if cause else f"Attempt {attempt} ended."


def _why_no_log(lease: Lease, rank: int, attempt: int | None) -> str:
    if attempt and attempt > lease.step.attempt:
        return f"{lease.step_key.title} has ended without an attempt {attempt}."
    if not lease.outcome and (attempt or lease.step.attempt) == lease.step.attempt:
        return f"Rank {rank} of {lease.step_key.title} has no log yet. With -f, this command waits for it."
    if "train" not in lease.phases:
        return f"{lease.step_key.title} ended before it trained, so it has no log. {lease.cause or ''}".strip()
    return f"Rank {rank} has no log in {layout_of(lease).root}/logs. It was never stored, or has been deleted."


def _note(text: str) -> None:
    err.print(plain(text, "dim"))


class _Output:
    """
    Writes a log to standard output.

    A pipe or a file gets the exact bytes. A terminal gets text without control characters, except for tabs and line
    ends.
    """

    def __init__(self) -> None:
        self._is_a_terminal = sys.stdout.isatty()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._within_a_line = False
        self._reader = select.poll()
        self._reader.register(sys.stdout, 0)

    def write(self, pieces: Iterator[bytes], header: str) -> None:
        for piece in pieces:
            if piece:
                if header:
                    _note(header)
                    header = ""
                self._send(piece)
            elif any(event & (select.POLLERR | select.POLLHUP) for _, event in self._reader.poll(0)):
                raise BrokenPipeError  # the reader has left, as `| grep -m1` does, while the script is quiet
        if self._is_a_terminal:
            self.end_the_line()

    def end_the_line(self) -> None:
        """Ends an unfinished line. A lost node's log can stop anywhere, and must not run into the next attempt's."""
        if self._within_a_line:
            self._send(b"\n")

    def _send(self, piece: bytes) -> None:
        self._within_a_line = not piece.endswith(b"\n")
        if self._is_a_terminal:
            piece = self._as_text(piece).encode(sys.stdout.encoding, errors="replace")
        rest = memoryview(piece)
        while rest:
            rest = rest[os.write(sys.stdout.fileno(), rest) :]

    def _as_text(self, piece: bytes) -> str:
        text = self._held + self._decoder.decode(piece)
        cut = unfinished.start() if (unfinished := _UNFINISHED_SEQUENCE.search(text)) else len(text)
        text, self._held = text[:cut], text[cut:]
        return "\r".join(plain(part).plain for part in text.split("\r"))  # so that a progress bar stays one line
