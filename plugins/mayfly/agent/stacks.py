"""Takes the Python stacks of a rank's processes whenever the status store asks for them."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from mayfly.agent.probes import Probe
from mayfly.agent.protocol import (
    CONTROL,
    LAST_STACKS,
    PIPES,
    PROBES,
    RESULTS,
    STACKS,
    Frame,
    ProcessStack,
    RankStacks,
    stacks_in,
    statuses_in,
)
from mayfly.agent.status_store import StatusStore
from mayfly.agent.upload import DIAGNOSTICS

_SECONDS_FOR_AN_ANSWER = 20
_SECONDS_FOR_THE_FLIGHT_RECORDER = 30  # its first dump imports torch._inductor, which can take many seconds
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?\?\?) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
# Processes that only wait for others: launchers, multiprocessing's servers, and a DataLoader's workers without work.
_ONLY_WAITS = re.compile(
    r"torch/distributed/(elastic|launcher)/|accelerate/commands/|deepspeed/launcher/|wandb/"
    r"|^\S*torch/multiprocessing/spawn.py:join|connection.py:wait \S*torch/multiprocessing/spawn.py:join"
    r"|^\S*multiprocessing/resource_tracker.py:main|^\S*selectors.py:select \S*multiprocessing/forkserver.py:main"
    r"|queues.py:get \S*worker.py:_worker_loop|_inductor/compile_worker/"
)


def parse(dump: str) -> list[ProcessStack]:
    """Returns the main thread's stack of each process that does the script's work, from the answer of probes.sh."""
    stacks = list(_stacks_in(dump))
    return list(_with_children_named([each for each in stacks if not _ONLY_WAITS.search(_outline(each))] or stacks))


def _with_children_named(stacks: list[ProcessStack]) -> Iterator[ProcessStack]:
    """Tells a worker from its children, which come after it and inherit its RANK."""
    seen: set[str] = set()
    for stack in stacks:
        yield ProcessStack([f"a child of {name}" if name in seen else name for name in stack.names], stack.frames)
        seen.update(stack.names)


def _stacks_in(dump: str) -> Iterator[ProcessStack]:
    parts = re.split(r"^Process (\d+) ?(\d*)\n", dump, flags=re.MULTILINE)[1:]
    for pid, worker, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        frames = [
            Frame(_unescaped(function), _unescaped(file), int(line) if line.isdecimal() else 0)
            for file, line, function in _FRAME.findall(text)
        ]
        yield ProcessStack([f"worker {worker}" if worker else f"process {pid}"], frames)


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1][1:], 16)), text).encode(errors="replace").decode()


def _outline(stack: ProcessStack) -> str:
    return " ".join(f"{each.file}:{each.function}" for each in stack.frames)


class StackService:
    """
    Answers each new request for stacks, in a thread of its own.

    :param mask: Removes the secrets from a text.
    """

    def __init__(self, status_store: StatusStore, rank: int, size: int, mask: Callable[[str], str]) -> None:
        self._status_store, self._rank, self._size, self._mask = status_store, rank, size, mask
        self._probe, self._last_asked_at = Probe("stacks"), 0.0

    def start(self) -> None:
        threading.Thread(target=self._serve, daemon=True).start()

    def have_the_last(self) -> bool:
        """
        Asks all ranks for their stacks before a stop, and returns whether they have answered or had their time.

        Stopping one rank first would break the collective in which the others wait.
        """
        if not self._last_asked_at:
            self._last_asked_at = time.monotonic()
            self._status_store.post({LAST_STACKS: "1"})
        view = self._status_store.view
        answered = {rank for rank, each in stacks_in(view).items() if each.is_last}
        running = {rank for rank, report in statuses_in(view).items() if not report.ended}
        seconds = _SECONDS_FOR_AN_ANSWER + _SECONDS_FOR_THE_FLIGHT_RECORDER + self._size / 4
        return running <= answered or time.monotonic() > self._last_asked_at + seconds

    def _serve(self) -> None:
        answered: tuple[str | None, bool] = None, False
        while not (CONTROL / "exit").exists() and not answered[1]:
            view = self._status_store.view
            if (request := (view.get(STACKS), LAST_STACKS in view)) != answered:
                self._answer(request[0] or "", is_last=request[1])
                answered = request
            time.sleep(0.2)

    def _answer(self, request: str, *, is_last: bool) -> None:
        answer = self._probe.ask("last" * is_last, _SECONDS_FOR_AN_ANSWER, (CONTROL / "exit").exists)
        if answer is None and not (CONTROL / "exit").exists():
            with suppress(OSError):  # of hundreds of processes, the oldest have answered by now
                answer = (PROBES / "stacks").read_text(errors="replace")
        dump = self._mask(answer or "")
        if is_last:
            with suppress(OSError):
                if dump:
                    (RESULTS / DIAGNOSTICS / "stacks.txt").write_text(dump)
                _await_the_flight_recorder()
        self._status_store.post(RankStacks(request, is_last, parse(dump)).to_entries(self._rank, self._size))


def _await_the_flight_recorder() -> None:
    deadline, pipes = time.monotonic() + _SECONDS_FOR_THE_FLIGHT_RECORDER, len(list(PIPES.glob("flight-recorder-*")))
    while len(list((RESULTS / DIAGNOSTICS).glob("flight-recorder-*"))) < pipes and time.monotonic() < deadline:
        time.sleep(0.1)
