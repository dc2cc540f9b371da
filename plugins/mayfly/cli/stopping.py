"""`cancel`, `down` and `reap`. None needs Airflow."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from mayfly import settings
from mayfly.airflow.connections import for_a_command
from mayfly.cli.live import connections_of, lease_named
from mayfly.cli.terminal import on_interrupt, say
from mayfly.errors import MayflyError, StoppedError
from mayfly.lifecycle import removal, takeover
from mayfly.reaper.findings import Finding
from mayfly.reaper.sweep import sweep
from mayfly.state import claims, identity
from mayfly.state.leases import LeaseStore
from mayfly.state.stacks import new_engine
from mayfly.storage.run_files import layout_of

_STYLES = {"spared": "", "due": "yellow", "ended": "yellow", "problem": "red"}


def stop_run(name: str, *, saving: bool) -> None:
    lease, command = lease_named(name), "cancel" if saving else "down"
    run, why = lease.run, f"stopped with `mayfly {command}` by {settings.user()}."
    removal.require_this_machine(lease)
    if saving and takeover.must_be_saved_elsewhere(lease):
        raise MayflyError(
            f"The storage of {run} is a folder on {lease.owner.host}. Cancel it there, or give up its work with "
            f"`mayfly down {run}`."
        )
    with _interruptible(), connections_of(lease):
        if not takeover.begin(run, why, saving=saving):
            say(f"{run} has ended already ({LeaseStore().get(run).outcome}).")
            return
        has_work = saving and "train" in lease.phases
        say(f"Saving the work of {run}, and then destroying its cluster." if has_work else f"Destroying {run}.")
        # `down` waits for nobody who is still saving.
        with claims.held(f"{run}.reaping") if saving else nullcontext():
            try:
                lease = takeover.finish(run, new_engine(), saving=saving)
            except MayflyError as error:
                alternative = f", and `mayfly down {run}` gives up saving" if saving else ""
                raise MayflyError(f"{error}\nThe run is still open. `mayfly reap` tries again{alternative}.") from None
    takeover.forget_secrets(lease)
    outcome = " Its training had finished, so it is green." if lease.outcome == "success" else ""
    say(f"{run} has ended, and its cluster is gone.{outcome}")
    if "train" in lease.phases:
        say(f"Files: {layout_of(lease).root}")


def reap(dry_run: bool) -> int:
    def tell(finding: Finding) -> None:
        say(str(finding).replace("\n", "\n        "), _STYLES[finding.action])

    with _interruptible():
        counts = Counter(each.action for each in sweep(for_a_command(), dry_run=dry_run, tell=tell))
    ended = f"Would end: {counts['due']}" if dry_run else f"Ended: {counts['ended']}"
    say(f"{ended}. Spared: {counts['spared']}. Problems: {counts['problem']}. The state is in {settings.state()}.")
    if not counts and not identity.installation_if_any():
        say("No run has ever used this state. If one should have, check MAYFLY_HOME and MAYFLY_STATE.", "yellow")
    return 1 if counts["problem"] else 0


@contextmanager
def _interruptible() -> Iterator[None]:
    on_interrupt()
    try:
        yield
    except KeyboardInterrupt:
        raise StoppedError("Interrupted. `mayfly ls` shows what is left, and `mayfly reap` goes on with it.") from None
