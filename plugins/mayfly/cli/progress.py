"""Shows a run's progress from its task logs, as Airflow writes them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.text import Text

from mayfly.cli.terminal import out, plain


class Progress:
    def __init__(self, task_logs: Path) -> None:
        self.refusal: str | None = None
        self._folder = task_logs
        self._offsets: dict[Path, int] = {}
        self._first_lines: dict[Path, bytes] = {}

    def show_news(self) -> None:
        news = [(entry, file) for file in self._folder.glob("task_id=*/*.log") for entry in self._read(file)]
        for entry, file in sorted(news, key=lambda each: str(each[0].get("timestamp"))):
            self._show(file.parent.name.removeprefix("task_id="), entry)

    def _read(self, file: Path) -> list[dict[str, Any]]:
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

    def _show(self, task: str, entry: dict[str, Any]) -> None:
        logger, message = str(entry.get("logger")), str(entry.get("event"))
        if logger == "mayfly.refusal":
            self.refusal = message
        elif logger == "mayfly.output":
            out.print(Text.assemble((f"{'rank 0':<10}| ", "dim"), plain(message)))
        # An error is left to the summary, which gives it once and whole.
        elif logger.startswith("mayfly.") and entry.get("level") in {"info", "warning"}:
            style = "yellow" if entry["level"] == "warning" else ""
            out.print(Text.assemble((f"{task:<10}", "cyan"), plain(message, style)))
