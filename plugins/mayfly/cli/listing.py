"""`mayfly ls` and `mayfly history`: list the live clusters and the runs. Both read the leases, and need no Airflow."""

from collections.abc import Sequence
from datetime import datetime

from mayfly.causes import headline
from mayfly.cli.running_airflow import queued_runs
from mayfly.cli.terminal import print_json, print_table, say
from mayfly.cluster import Cluster
from mayfly.errors import RecordError
from mayfly.job.units import dollars
from mayfly.lease import Lease
from mayfly.records import now
from mayfly.state import heartbeats
from mayfly.state.leases import LeaseStore
from mayfly.util.text import duration, outcome_word, publication_words


def show_live_clusters(as_json: bool) -> None:
    unreadable: list[RecordError] = []
    leases = LeaseStore().open(unreadable.append)
    alive = [(lease, cluster) for lease in leases for cluster in lease.clusters if cluster.may_exist]
    unattended = {run for run, beat in heartbeats.of_all_runs().items() if beat and beat.until < now()}
    if as_json:
        print_json(
            [
                {
                    "run": lease.run,
                    "job": lease.job.name,
                    "cluster": cluster.name,
                    "target": cluster.placement.target,
                    "state": cluster.state,
                    "num_nodes": max((each.width for each in cluster.steps.values()), default=lease.job.num_nodes),
                    "started": lease.created.isoformat(),
                    "deadline": (cluster.limits or lease).deadline.isoformat(),
                    "age_seconds": int((now() - lease.created).total_seconds()),
                    "usd_per_hour": cluster.price_now,
                    "estimated_cost_usd": None if (cost := lease.cost) is None else round(cost, 2),
                    "max_cost": lease.job.max_cost,
                    "unattended": lease.run in unattended,
                    "kept_until": until.isoformat() if (until := lease.kept_until) else None,
                }
                for lease, cluster in alive
            ]
        )
    elif alive:
        rows = [
            (
                lease.run,
                cluster.placement.target,
                lease.job.at(cluster.placement).size,
                _condition(lease, cluster) + ", unattended" * (lease.run in unattended),
                _since(lease.created),
                _cost(lease),
                _local((cluster.limits or lease).deadline),
            )
            for lease, cluster in alive
        ]
        print_table(("RUN", "TARGET", "SIZE", "CLUSTER", "AGE", "ESTIMATED COST", "DEADLINE"), rows)
    elif not unreadable:
        say("Nothing is alive.")
    if not as_json and (queued := queued_runs()):
        say()
        print_table(("QUEUED RUN", "JOB", "WAITING FOR"), [(x.run, x.job, _since(x.due)) for x in queued])
    if unreadable:
        raise RecordError(
            "\n".join([*map(str, unreadable), "A cluster of such a lease may be alive, and is not listed."])
        )


def show_history(job: str | None, limit: int, as_json: bool) -> None:
    from mayfly.lifecycle.record import RunRecord

    leases = [lease for lease in reversed(LeaseStore().all()) if job in (None, lease.job.name)]
    newest = leases[:limit]
    records = [RunRecord.of(lease, with_steps=as_json) for lease in newest]
    if as_json:
        print_json([record.model_dump(mode="json") for record in records])
    elif records:
        words = _publication_words(newest, leases)
        rows = [
            (
                each.run,
                _local(each.started),
                _since(each.started, each.ended),
                ", ".join([outcome_word(each.outcome, each.reason), *words.get(each.run, ())]),
                headline(each.cause),
            )
            for each in records
        ]
        print_table(("RUN", "STARTED", "TOOK", "OUTCOME", "CAUSE"), rows)
    else:
        say(f"No job named {job} has run." if job else "Nothing has run yet.")


def _publication_words(shown: Sequence[Lease], leases: Sequence[Lease]) -> dict[str, list[str]]:
    """Returns whether each successful run among `shown` is its job's latest, was promoted, and so on."""
    from mayfly.lifecycle.publishing import Promotion, Publication, publications

    words, promotions = {}, Promotion.all()
    for place in {(each.job.storage, each.job.name) for each in shown}:
        own = {x.run: x for x in leases if (x.job.storage, x.job.name) == place and x.outcome == "success"}
        published = (Publication(x.ended.timestamp(), x.run) for x in own.values() if x.job.publish and x.ended)
        history = publications(published, own, promotions)
        promoted = {each.run for each in history if each.is_a_promotion}
        for run, lease in own.items():
            is_latest = bool(history) and history[-1].run == run
            words[run] = publication_words(is_latest, run in promoted, lease.job.publish, lease.origin.gate_waived)
    return words


def _condition(lease: Lease, cluster: Cluster) -> str:
    if until := lease.kept_until:
        return f"kept until {_local(until)}"
    return cluster.state + (f", {lease.progress}" if lease.progress else "")


def _cost(lease: Lease) -> str:
    if (cost := lease.cost) is None:
        return "no price"
    return dollars(cost) + (f" of {dollars(lease.cost_cap)}" if lease.cost_cap else "")


def _since(start: datetime, end: datetime | None = None) -> str:
    return duration(((end or now()) - start).total_seconds())


def _local(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}"
