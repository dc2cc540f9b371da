"""Warns of keys that may expire in a run's pods. A pod gets its keys once, when it starts."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit

from mayfly.errors import BadInputError
from mayfly.job import Job
from mayfly.job.bucket import Bucket
from mayfly.planning import access
from mayfly.records import now
from mayfly.storage.remotes import remote_of
from mayfly.targets.registry import plan_of


def warnings_about(job: Job) -> list[str]:
    """
    Returns a warning for each key that may expire during a run.

    A connection that is missing or wrong is left to the checks that refuse a run.
    """
    found = []
    with suppress(BadInputError):
        for bucket, conn_id, loss in (sent for each in job.step_jobs for sent in _sent_to_pods(each)):
            if conn_id and (trouble := _trouble(job, bucket, conn_id)):
                found.append(f"The pods reach {bucket} by the connection {conn_id}, {trouble[0]} {loss} {trouble[1]}")
    return list(dict.fromkeys(found))


def _sent_to_pods(job: Job) -> Iterator[tuple[Bucket, str | None, str]]:
    if job.bucket and (job.storage_conn_id or not all(plan_of(job, each).has_identity() for each in job.placements)):
        yield job.bucket, access.storage_connection(job), "After that no checkpoint is stored."
    for mount in job.file_mounts.values():
        has_identity = all(
            mount.bucket and mount.bucket.scheme in plan_of(job, each).identity_stores() for each in job.placements
        )
        if mount.bucket and (job.conn_id_of(mount) or not has_identity):
            yield mount.bucket, access.source_connection(job, mount), "After that no data is fetched."


def _trouble(job: Job, bucket: Bucket, conn_id: str) -> tuple[str, str] | None:
    """Returns the parts of a warning, if the connection expires: what expires, and what to use instead."""
    options = remote_of(bucket, conn_id).options
    if {"session_token", "access_token"} & options.keys():
        lasting = "long-lived keys with `role_arn`" if bucket.scheme == "s3" else "a service account's key"
        return "whose token lasts some hours at most.", f"Use {lasting}, or workload identity."
    with suppress(KeyError, ValueError):
        end = datetime.fromisoformat(parse_qs(urlsplit(options["sas_url"]).query)["se"][0])
        if (end := end.replace(tzinfo=end.tzinfo or UTC)) < now() + job.max_duration:
            return f"whose signature expires on {end:%Y-%m-%d at %H:%M %Z}, within max_duration.", "Make a longer one."
    return None
