"""`mayfly cancel` and `mayfly down`: end a run from outside its DAG. Neither needs Airflow."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from mayfly import settings
from mayfly.causes import Cause
from mayfly.cli.live import connections_of, lease_named
from mayfly.cli.running_airflow import queued_runs, running_airflow
from mayfly.cli.terminal import on_interrupt, say
from mayfly.errors import MayflyError, Reason, StoppedError, UnrecordedError
from mayfly.job.values import is_valid_name
from mayfly.lease import Lease
from mayfly.lifecycle import pending_writes
from mayfly.lifecycle.cluster import destroy, own_stack
from mayfly.lifecycle.run import terminate
from mayfly.state import locks
from mayfly.state.leases import LeaseStore
from mayfly.state.stacks import new_engine
from mayfly.storage.run_storage import layout_of
from mayfly.util.text import outcome_word


def stop_run(name: str, *, saving: bool, is_confirmed_gone: bool = False) -> None:
    """
    Ends a run and destroys its cluster.

    :param saving: Whether its work is stored first, as for `cancel`.
    :param is_confirmed_gone: Whether the user has seen that nothing is left of what their own program created.
    """
    if is_confirmed_gone and is_valid_name(name) and not LeaseStore().find(name) and name in own_stack.runs():
        own_stack.confirm_gone(name, settings.user())
        say(f"{name} has no lease. The reaper's next sweep forgets its stack.")
        return
    if is_valid_name(name) and not LeaseStore().find(name) and name in [each.run for each in queued_runs()]:
        say(f"{name}: {(api := running_airflow()) and api.cancel(name)}")
        return
    lease, command = lease_named(name), "cancel" if saving else "down"
    run, why = lease.run, f"stopped with `mayfly {command}` by {settings.user()}."
    destroy.require_this_machine(lease)
    if is_confirmed_gone:
        own_stack.confirm_gone(run, settings.user())
    if saving and terminate.must_be_saved_elsewhere(lease):
        raise MayflyError(
            f"The storage of {run} is a folder on {lease.owner.host}. Cancel it there, or give up its work with "
            f"`mayfly down {run}`."
        )
    try:
        with interruptible(), connections_of(lease), pending_writes.allowed(lease, stop=why):
            if not terminate.begin_termination(run, Cause(reason=Reason.CANCELLED, text=why), saving=saving):
                ended = LeaseStore().get(run)
                say(f"{run} has ended already ({outcome_word(str(ended.outcome), ended.reason)}).")
                return
            pending_writes.announce(lease, why)
            lease = _finish(lease, saving)
    except UnrecordedError as error:
        say(f"{run} has ended. {error}", "yellow")
        return
    terminate.forget_secrets(lease)
    outcome = " Its training had finished, so it succeeded." if lease.outcome == "success" else ""
    say(f"{run} has ended, and its cluster is gone.{outcome}")
    if "train" in lease.phases:
        say(f"Files: {layout_of(lease).root}")


def _finish(lease: Lease, saving: bool) -> Lease:
    run, has_work = lease.run, saving and "train" in lease.phases
    say(f"Saving the work of {run}, and then destroying its cluster." if has_work else f"Destroying {run}.")
    # `down` does not wait for another process that is still saving the work.
    with locks.lock(f"{run}.reaping") if saving else nullcontext():
        try:
            return terminate.finish_termination(run, new_engine(), saving=saving)
        except UnrecordedError:
            raise
        except MayflyError as error:
            alternative = f", and `mayfly down {run}` gives up saving" if saving else ""
            raise MayflyError(f"{error}\nThe run is still open. `mayfly reap` tries again{alternative}.") from None


@contextmanager
def interruptible() -> Iterator[None]:
    """Turns Ctrl-C or SIGTERM in the block into a StoppedError that says how to continue."""
    on_interrupt()
    try:
        yield
    except KeyboardInterrupt:
        raise StoppedError("Interrupted. `mayfly ls` shows what is left, and `mayfly reap` goes on with it.") from None
