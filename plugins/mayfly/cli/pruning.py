"""`mayfly prune`: deletes the files of old runs."""

from collections import defaultdict

from mayfly.cli.live import connections_of, runs_of
from mayfly.cli.terminal import on_interrupt, print_error, say
from mayfly.errors import BadInputError, MayflyError, StoppedError
from mayfly.job.units import size_text
from mayfly.lease import Lease
from mayfly.lifecycle import pruning
from mayfly.state.leases import LeaseStore
from mayfly.storage.run_storage import layout_of
from mayfly.util.durations import parse_age


def prune(job: str | None, older_than: str, *, only_checkpoints: bool, dry_run: bool) -> int:
    """Returns the exit code, which is 1 if some run could not be pruned."""
    try:
        age = parse_age(older_than)
    except ValueError as error:
        raise BadInputError(f"--older-than: {error}") from None
    by_folder: dict[str, list[Lease]] = defaultdict(list)
    for lease in runs_of(job) if job else LeaseStore().all():
        by_folder[layout_of(lease).latest].append(lease)
    on_interrupt()
    size, count, problems = 0, 0, 0
    for leases in by_folder.values():
        done: list[str] = []
        try:
            for lease in (each for each in leases if pruning.is_older(each, age)):
                with connections_of(lease):
                    outcome = pruning.prune(lease, only_checkpoints=only_checkpoints, dry_run=dry_run)
                if outcome and outcome.kept_because:
                    say(f"{lease.run} is kept: {outcome.kept_because}.")
                elif outcome:
                    say(f"{lease.run}: {size_text(outcome.size)}")
                    size, count = size + outcome.size, count + 1
                    done.append(lease.run)
            if not only_checkpoints and pruning.is_older(leases[0], age):
                with connections_of(leases[-1]):
                    size += pruning.prune_workdirs(leases, done, dry_run=dry_run)
        except KeyboardInterrupt:
            raise StoppedError("Interrupted. The same command finishes the work.") from None
        except MayflyError as error:
            print_error(f"{leases[0].job.name}: {error}")
            problems += 1
    what = f"{size_text(size)} of {'checkpoints' if only_checkpoints else 'files'} of {count} run{'s' * (count != 1)}"
    say(f"{'Would delete' if dry_run else 'Deleted'} {what}. The history and the costs stay.")
    return 1 if problems else 0
