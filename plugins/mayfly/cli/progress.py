"""Shows a run's progress from its task logs, as Airflow writes them."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.text import Text

from mayfly.cli.terminal import out, plain
from mayfly.standalone.client import AirflowApi

Entry = dict[str, Any]
News = Iterator[tuple[str, Entry]]  # new log entries, each with its task id


class Progress:
    """Prints the new entries of a run's task logs. If the run was refused, `refusal` holds the reason."""

    def __init__(self, news: Callable[[], News]) -> None:
        self.refusal: str | None = None
        self._read_entries = news

    def show_news(self) -> None:
        for task, entry in sorted(self._read_entries(), key=lambda each: str(each[1].get("timestamp"))):
            self._show(task, entry)

    def _show(self, task: str, entry: dict[str, Any]) -> None:
        logger, message = str(entry.get("logger")), str(entry.get("event"))
        if logger == "mayfly.refusal":
            self.refusal = message
        elif logger == "mayfly.output":
            out.print(Text.assemble((f"{'rank 0' if task == 'train' else task:<9} | ", "dim"), plain(message)))
        # An error is left to the summary, which gives it once and whole.
        elif logger.startswith("mayfly.") and entry.get("level") in {"info", "warning"}:
            style = "yellow" if entry["level"] == "warning" else ""
            out.print(Text.assemble((f"{task:<9} ", "cyan"), plain(message, style)))


class LogFiles:
    """Reads the new entries of a run's task logs from their files, at each call."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[Path, int] = {}
        self._seen: dict[Path, tuple[int, int]] = {}  # a sweep leaves thousands of logs that no longer change
        self._first_lines: dict[Path, bytes] = {}

    def __call__(self) -> News:
        for file in self._folder.glob("task_id=*/**/*.log"):
            task, *index = (part.partition("=")[2] for part in file.parent.relative_to(self._folder).parts)
            yield from ((_label(task, int(index[0]) if index else -1), entry) for entry in self._read(file))

    def _read(self, file: Path) -> list[Entry]:
        if self._seen.get(file) == (mark := ((status := file.stat()).st_size, status.st_mtime_ns)):
            return []
        self._seen[file] = mark
        with file.open("rb") as log:
            # Airflow starts a trigger's log afresh each time that its task defers, as it does for every attempt.
            if self._first_lines.get(file) != (first := log.readline()):
                self._first_lines[file], self._offsets[file] = first, 0
            log.seek(self._offsets[file])
            whole_lines = b"".join(log.read().rpartition(b"\n")[:2])
        self._offsets[file] += len(whole_lines)
        entries = []
        for line in whole_lines.splitlines():
            with suppress(ValueError):
                entries.append(json.loads(line))
        return [entry for entry in entries if isinstance(entry, dict)]


class LogsByApi:
    """Reads the new entries of a run's task logs from a remote Airflow's REST API, at each call."""

    def __init__(self, api: AirflowApi, dag_id: str, run_id: str) -> None:
        self._api, self._tasks = api, ("dags", dag_id, "dagRuns", run_id, "taskInstances")
        # A token counts lines, and is void once the task has moved on: its trigger's log is started afresh.
        self._tokens: dict[tuple[object, ...], str] = {}
        self._ended: set[tuple[object, ...]] = set()
        self._seen: set[int] = set()

    def __call__(self) -> News:
        for task in self._all_tasks():
            name, state, number = _label(task["task_id"], task["map_index"]), task["state"], task["try_number"]
            stage = (name, number, state, (task["trigger"] or {}).get("id"))
            if stage in self._ended or state not in {"running", "deferred", "success", "failed", "up_for_retry"}:
                continue
            query = {"token": self._tokens[stage]} if stage in self._tokens else {}
            page = (
                self._api.get(*self._tasks, task["task_id"], "logs", str(number), map_index=task["map_index"], **query)
                or {}
            )
            if token := page.get("continuation_token"):
                self._tokens[stage] = token
            elif page:
                self._ended.add(stage)
            for entry in (each for each in page.get("content", []) if isinstance(each, dict)):
                if (mark := hash((name, entry.get("timestamp"), str(entry.get("event"))))) not in self._seen:
                    self._seen.add(mark)
                    yield name, entry

    def _all_tasks(self) -> list[Entry]:
        tasks: list[Entry] = []
        while True:
            page = self._api.get(*self._tasks, limit=100, offset=len(tasks)) or {}
            tasks += page.get("task_instances", [])
            if not page.get("task_instances") or len(tasks) >= page["total_entries"]:
                return tasks


def _label(task_id: str, map_index: int) -> str:
    """Returns a task's name in the output. A sweep's other two tasks go by its step's name."""
    return task_id.partition("__")[0] + f"[{map_index}]" * (map_index >= 0)
