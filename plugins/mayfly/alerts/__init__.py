"""Alerts about failures, by email and Slack. An alert that cannot be sent never changes how a run ends."""

from mayfly.alerts.channels import config_problems, connection_ids
from mayfly.alerts.rules import (
    notify_budgets,
    notify_destroy_failed,
    notify_idle_gpus,
    notify_login_refused,
    notify_no_room,
    notify_run_ended,
    notify_run_without_lease,
)

__all__ = [
    "config_problems",
    "connection_ids",
    "notify_budgets",
    "notify_destroy_failed",
    "notify_idle_gpus",
    "notify_login_refused",
    "notify_no_room",
    "notify_run_ended",
    "notify_run_without_lease",
]
