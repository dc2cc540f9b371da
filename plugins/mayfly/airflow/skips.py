"""
Tells a task that the DAG's own logic has skipped from one that was skipped because somebody marked the DAG run failed.

Airflow records no difference. It also takes a marked run's state from its last tasks, which are skipped too, so that
run would succeed unless one of its teardown tasks fails.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from airflow.sdk import TriggerRule
from airflow.sdk.bases.skipmixin import XCOM_SKIPMIXIN_FOLLOWED, XCOM_SKIPMIXIN_KEY, XCOM_SKIPMIXIN_SKIPPED

# The rules that skip a task although none before it was skipped.
_WAITS_FOR_A_FAILURE = {TriggerRule.ONE_FAILED, TriggerRule.ALL_FAILED, TriggerRule.ALL_SKIPPED}


def was_skipped_by_the_dag(task: Any, ti: Any) -> bool:
    """Returns whether a skipped task, or a skipped one before it, has a reason for that. `ti` is the task that asks."""
    instances = _by_task(ti.get_task_breadcrumbs(ti.dag_id, ti.run_id), ti.map_index)
    unseen, seen = [task], {task.task_id}
    while unseen:
        skipped = unseen.pop()
        if _has_a_reason(skipped, instances[skipped.task_id], ti):
            return True
        for earlier in (each for each in skipped.upstream_list if each.task_id not in seen):
            seen.add(earlier.task_id)
            unseen += [earlier] * any(each["state"] == "skipped" for each in instances[earlier.task_id])
    return False


def _by_task(instances: Iterable[Mapping[str, Any]], map_index: int) -> dict[str, list[Mapping[str, Any]]]:
    found = defaultdict(list)
    for each in instances:
        if map_index < 0 or each["map_index"] in {-1, map_index}:
            found[each["task_id"]].append(each)
    return found


def _has_a_reason(task: Any, instances: list[Mapping[str, Any]], ti: Any) -> bool:
    has_skipped_itself = any(each["state"] == "skipped" and each["duration"] for each in instances)
    has_nothing_to_map = (
        _is_mapped(task) and [each["map_index"] for each in instances] == [-1] and _has_its_items(task, ti)
    )
    is_not_needed = task.trigger_rule in _WAITS_FOR_A_FAILURE
    return has_skipped_itself or has_nothing_to_map or is_not_needed or _is_off_the_branch(task, ti)


def _is_mapped(task: Any) -> bool:
    return bool(task.is_mapped or task.get_closest_mapped_task_group())


def _has_its_items(task: Any, ti: Any) -> bool:
    """Returns whether the tasks that a mapped task waits for have all succeeded, so that its list was empty."""
    earlier = list(task.upstream_task_ids)
    states = ti.get_task_states(dag_id=ti.dag_id, run_ids=[ti.run_id], task_ids=earlier) if earlier else {}
    return set(states.get(ti.run_id, {}).values()) <= {"success"}


def _is_off_the_branch(task: Any, ti: Any) -> bool:
    for branch in (each for each in task.upstream_list if each.inherits_from_skipmixin):
        index = ti.map_index if _is_mapped(branch) else -1
        decision = ti.xcom_pull(task_ids=branch.task_id, key=XCOM_SKIPMIXIN_KEY, map_indexes=index) or {}
        if task.task_id not in decision.get(XCOM_SKIPMIXIN_FOLLOWED, [task.task_id]):
            return True
        if task.task_id in decision.get(XCOM_SKIPMIXIN_SKIPPED, ()):
            return True
    return False
