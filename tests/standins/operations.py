"""Long operations. As in a cloud, they go on when the caller dies."""

import logging
import threading
import time
import uuid
from dataclasses import dataclass, field

from tests.standins.refusal import Refusal

POLLS = 3
UNWATCHED_SECONDS = 10


@dataclass
class Operation:
    """Times are time.monotonic()."""

    verb: str  # create, delete
    kind: str  # cluster, pool, group
    name: str
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None
    subject: str = field(default="", repr=False)  # the resource's id
    id: str = field(default_factory=lambda: str(uuid.uuid4()), repr=False)
    error: Refusal | None = field(default=None, repr=False)
    polls: int = field(default=0, repr=False)


class Operations:
    """Callers hold the cloud's lock. Waiting gives it up, and an operation's work runs without it."""

    def __init__(self, cloud):
        self.all, self._cloud, self._threads, self._closing = [], cloud, [], False

    def start(self, verb, resource, work, *, polled=False):
        """A polled one outlasts a few looks at it, however fast or slow the machine is."""
        operation = Operation(verb, resource.kind.label, resource.name, subject=resource.id)
        is_long = polled or operation.kind == "cluster" or (verb, operation.kind) == ("delete", "group")
        stuck = self._cloud.faults.strikes(f"stuck-{verb}") if is_long else False
        thread = threading.Thread(target=self._run, args=(operation, work, polled, stuck), name="stand-in operation")
        self.all.append(operation)
        self._threads.append(thread)
        thread.start()
        return operation

    def find(self, operation_id):
        return next((operation for operation in self.all if operation.id == operation_id), None)

    def running_within(self, resource_id):
        inside = f"{resource_id}/".lower()
        return [each for each in self.all if each.ended is None and f"{each.subject}/".lower().startswith(inside)]

    def count_poll(self, resource_id):
        for operation in self.running_within(resource_id):
            operation.polls += 1
        self._cloud.lock.notify_all()

    def wait(self, operation):
        self._cloud.lock.wait_for(lambda: operation.ended is not None)
        if operation.error:
            raise operation.error

    def wait_until_idle(self, resource_id):
        self._cloud.lock.wait_for(lambda: not self.running_within(resource_id))

    def hurry(self):
        with self._cloud.lock:
            self._closing = True
            self._cloud.lock.notify_all()

    def join(self):
        for thread in self._threads:
            thread.join()

    def _run(self, operation, work, polled, stuck):
        cloud = self._cloud
        with cloud.lock:
            seconds = UNWATCHED_SECONDS if polled else cloud.operation_seconds
            cloud.lock.wait_for(lambda: self._closing or (polled and operation.polls >= POLLS), seconds)
            cloud.lock.wait_for(lambda: self._closing or not stuck or f"stuck-{operation.verb}" not in cloud.faults)
        try:
            work()
        except Refusal as refusal:
            operation.error = refusal
        except Exception as error:
            logging.getLogger(__name__).exception("The stand-in itself failed")
            operation.error = Refusal(500, "INTERNAL", f"The stand-in itself failed: {error!r}")
        with cloud.lock:
            operation.ended = time.monotonic()
            cloud.lock.notify_all()
