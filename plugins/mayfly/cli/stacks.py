"""`mayfly stacks`: shows where each Python process of a live run is, and lets it go on."""

import time
import uuid

from mayfly.cli.live import connections_of, lease_named
from mayfly.cli.steps import Selection
from mayfly.cli.terminal import say
from mayfly.errors import MayflyError
from mayfly.gang import stacks
from mayfly.lifecycle.step.lookup import current_gang
from mayfly.storage.run_storage import layout_of

_SECONDS_FOR_THE_ANSWERS = 30


def show_stacks(run: str, selection: Selection) -> int:
    """Returns the exit code, which is 1 if no rank has shown any stack."""
    lease, request = selection.of(lease_named(run)), uuid.uuid4().hex[:8]
    title = lease.step_key.title
    if lease.has_ended("train"):
        raise MayflyError(f"{title} has ended. If it had stalled, its stacks are in {layout_of(lease).root}/logs/.")
    with connections_of(lease):
        gang = current_gang(lease) if lease.ready_cluster and lease.step.has_an_open_attempt else None
        if not gang or not any(rank.is_training and rank.report.started_at for rank in gang.status().ranks):
            raise MayflyError(f"{title} runs no script just now. Try again in a moment.")
        gang.ask_for_stacks(request)
        deadline = time.monotonic() + _SECONDS_FOR_THE_ANSWERS + lease.job.num_nodes / 2
        while True:
            time.sleep(0.5)
            ranks = gang.status().ranks
            answers = {x.number: x.stacks for x in ranks if x.stacks and x.stacks.request == request}
            silent = [str(rank.number) for rank in ranks if rank.is_training and rank.number not in answers]
            if not silent or time.monotonic() > deadline:
                break
    groups = stacks.groups_of(answers)
    for group in groups:
        say(f"{group.who}: {group.where}", "bold")
        for frame in group.frames:
            say(f"    {stacks.line_of(frame)}", "" if frame.is_the_users else "dim")
        say()
    if note := stacks.without_an_answer(answers):
        say(note, "yellow")
    if silent:
        say(f"Rank {', '.join(silent)} did not answer. Its node may be lost, or an older Mayfly started it.", "yellow")
    if ended := [str(rank.number) for rank in ranks if rank.report and rank.report.ended]:
        say(f"The script of rank {', '.join(ended)} has ended.", "yellow")
    return 0 if groups else 1
