"""Turns Pulumi's engine events into log lines. These name resources but show no properties, and so no secrets."""

import logging
import re

from pulumi.automation import EngineEvent, OpType, StepEventMetadata

from mayfly.stacks.resources import Resource

log = logging.getLogger(__name__)

_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING, "debug": logging.DEBUG}
_COLOUR_CODES = re.compile(r"<\{%.*?%\}>|\x1b\[[0-9;]*m")
_ON_PATH_BY_DESIGN = re.compile(r"using pulumi-resource-(mayfly|pulumi-python) from \$PATH|\$PATH at \S+/providers/")
_REDUNDANT_ERROR = re.compile(r"(update|preview) failed|Resource monitor has terminated.*", re.S)
# A step that fails like this has had no answer from the cloud, and Pulumi keeps no trace of it.
_NO_ANSWER = re.compile(
    r"error reading from server|transport is closing|exited prematurely|code = (Unavailable|Canceled)"
    r"|context (canceled|deadline exceeded)"
)
_TRACEBACK = re.compile(
    r"^Unexpected <class '\w+'>: |^an unhandled error occurred: |\n(Traceback \(most|  File \").*", re.S
)


class EventLog:
    """An `on_event` callback that logs one operation, and collects its errors, planned steps and change counts."""

    def __init__(self) -> None:
        self.errors: list[str] = []
        self.steps: list[str] = []
        self.changes: dict[str, int] = {}
        self._creating: dict[str, Resource] = {}
        self._failed: set[str] = set()

    def unfinished_creates(self, *, was_stopped: bool) -> list[Resource]:
        """Returns the resources whose create has neither succeeded nor been refused by the cloud."""
        trusts_failures = not was_stopped and not any(map(_NO_ANSWER.search, self.errors))
        return [each for urn, each in self._creating.items() if not (trusts_failures and urn in self._failed)]

    def __call__(self, event: EngineEvent) -> None:
        if event.resource_pre_event:
            self._step(event.resource_pre_event.metadata, "planned" if event.resource_pre_event.planning else "started")
        elif event.res_outputs_event and not event.res_outputs_event.planning:
            self._step(event.res_outputs_event.metadata, "done")
        elif event.res_op_failed_event:
            self._step(event.res_op_failed_event.metadata, "failed")
        elif event.diagnostic_event:
            self._diagnostic(event.diagnostic_event.severity, event.diagnostic_event.message)
        elif event.summary_event:
            counts = event.summary_event.resource_changes or {}
            self.changes = {OpType(operation).value: count for operation, count in counts.items()}

    def _step(self, step: StepEventMetadata, progress: str) -> None:
        if step.op != OpType.SAME and not step.type.startswith("pulumi:"):
            text = f"{OpType(step.op).value} {step.type} {step.urn.rpartition('::')[2]}"
            self.steps += [text] * (progress == "planned")
            log.info("%s: %s", text, progress)
            if progress == "started" and step.op == OpType.CREATE and step.new and step.new.custom:
                self._creating[step.urn] = Resource(step.type, step.urn, step.new.inputs or {})
            elif progress == "done":
                self._creating.pop(step.urn, None)
            elif progress == "failed":
                self._failed.add(step.urn)

    def _diagnostic(self, severity: str, message: str) -> None:
        message = _COLOUR_CODES.sub("", message).strip()
        if severity == "error" and not _REDUNDANT_ERROR.fullmatch(message):
            self.errors.append(_TRACEBACK.sub("", message).rstrip(":"))  # the log keeps the full text
        # Mayfly's own plugins, and those in its image, are meant to be on PATH, so the engine's warning is noise.
        if message and not _ON_PATH_BY_DESIGN.search(message):
            log.log(_LEVELS.get(severity, logging.INFO), "%s", message)
