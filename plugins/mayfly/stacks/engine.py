"""Runs up, preview, refresh and destroy for any Pulumi program."""

import json
import logging
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pulumi import automation

from mayfly import names, settings
from mayfly.errors import MachineError, StackError, StackLockedError, StoppedError
from mayfly.stacks import orphans
from mayfly.stacks.command import StoppableCommand
from mayfly.stacks.events import EventLog
from mayfly.stacks.project import ScratchProject
from mayfly.stacks.python_program import PythonProgram
from mayfly.stacks.resources import mark_secret
from mayfly.stacks.spec import Backend, StackSpec

log = logging.getLogger(__name__)


class _Stack(automation.Stack):
    """A stack that skips the three processes which the base class adds to an operation. Two of them print secrets."""

    def __init__(self, name: str, workspace: automation.Workspace) -> None:
        self.name, self.workspace = name, workspace

    def outputs(self) -> automation.OutputMap:
        return {}

    def info(self, show_secrets: bool = True) -> automation.UpdateSummary:
        return automation.UpdateSummary("", datetime.now(UTC), "", {}, {}, "")


@dataclass
class _Session:
    stack: _Stack
    project: ScratchProject
    events: EventLog

    @property
    def arguments(self) -> dict[str, Any]:
        return {"on_event": self.events, "config_file": str(self.project.config_file)}


class Engine:
    """
    Runs Pulumi operations on the stacks of one backend.

    Operations return plain data, in which a secret is shown as `[secret]`.

    :param backend: Where the stacks' state is stored.
    """

    def __init__(self, backend: Backend) -> None:
        settings.keep_loopback_off_the_proxy()
        self._backend = backend
        self._command = StoppableCommand()

    def stop(self) -> None:
        """Lets the current steps end, then makes this and every later operation raise StoppedError."""
        self._command.stop()

    @property
    def is_stopped(self) -> bool:
        return self._command.stopped

    def raise_if_stopped(self) -> None:
        if self.is_stopped:
            raise StoppedError("it was told to stop.")

    def end_leftovers(self, stack: str, *, patiently: bool = True) -> None:
        """
        Kills the Pulumi processes on this machine that still work on a stack.

        Call it only with proof that the process which started them is dead, or wants them stopped.

        :param patiently: Whether to let the CLI finish its current step first.
        """
        orphans.end(self._process_marker(stack), self.raise_if_stopped, orphans.SECONDS_FOR_A_STEP if patiently else 0)

    def up(self, spec: StackSpec, *, refresh: bool = False) -> dict[str, Any]:
        """Runs `pulumi up`, creating the stack if necessary, and returns the stack's outputs."""
        with self._session(spec, "up", create=True) as session:
            session.stack.up(refresh=refresh or None, **session.arguments)
            outputs = self._run(session.project, "stack", "output", "--json", "--stack", spec.name)
        return dict(json.loads(outputs))

    def create(self, spec: StackSpec, events: EventLog | None = None) -> None:
        """Runs `up` without reading the outputs, which saves a process. `events` gets the engine's events."""
        with self._session(spec, "up", create=True, events=events) as session:
            session.stack.up(**session.arguments)

    def install(self, spec: StackSpec) -> None:
        """Installs a project's dependencies into its folder, unless the project is to run in this process."""
        with self._session(spec, "install") as session:
            if session.stack.workspace.program:
                return
            if not session.project.has_a_language_host(self._command.search_path(spec.env)):
                raise MachineError(
                    f"the project's runtime is {session.project.runtime}, and {self._command.command} has no language "
                    "host for it. Put Pulumi's official release on PATH."
                )
            self._command.run(["install"], str(spec.work_dir), self._backend.environment() | dict(spec.env))

    def secret_outputs(self, spec: StackSpec) -> dict[str, Any]:
        """Returns a stack's outputs with their secrets in clear. Never log them."""
        with self._session(spec, "stack output") as session:
            arguments = ("stack", "output", "--json", "--show-secrets", "--stack", spec.name)
            return dict(json.loads(self._run(session.project, *arguments)))

    def encrypt(self, spec: StackSpec, output: str, texts: Collection[str]) -> bool:
        """Encrypts an output in the state, and any value that holds one of the texts. Returns whether any was plain."""
        with self._session(spec, "state") as session:
            state = json.loads(self._run(session.project, "stack", "export", "--stack", spec.name))
            if was_plain := mark_secret(state["deployment"]["resources"], output, texts):
                self._run(session.project, "stack", "import", "--stack", spec.name, stdin=json.dumps(state))
        return was_plain

    def preview(self, spec: StackSpec, *, refresh: bool = False) -> dict[str, int]:
        """Previews an `up`, and returns the number of resources by operation, as `refresh` and `destroy` do."""
        return self._preview(spec, refresh).changes

    def planned(self, spec: StackSpec, *, refresh: bool = False, without: Collection[str] = ()) -> list[str]:
        """Previews an `up`, and returns one line per step. It leaves out the resource types in `without`."""
        return self._preview(spec, refresh, [f"**::{each}::**" for each in without]).steps

    def refresh(self, spec: StackSpec) -> dict[str, int]:
        with self._session(spec, "refresh") as session:
            session.stack.refresh(**session.arguments)
        return session.events.changes

    def destroy(
        self,
        spec: StackSpec,
        *,
        refresh: bool = False,
        remove: bool = False,
        must_exist: bool = False,
        continue_on_error: bool = False,
    ) -> dict[str, int]:
        """
        Destroys a stack's resources, and returns their number by operation.

        :param remove: Whether to remove the empty stack afterwards.
        :param must_exist: Whether a missing stack is an error.
        :param continue_on_error: Whether to go on with the other resources after one has failed.
        """
        with self._session(spec, "destroy") as session:
            try:
                session.stack.destroy(
                    refresh=refresh or None, continue_on_error=continue_on_error or None, **session.arguments
                )
                if remove:
                    self._run(session.project, "stack", "rm", "--yes", "--remove-backups", spec.name)
            except automation.StackNotFoundError:
                if must_exist:
                    raise StackError(
                        f"There is no stack {spec.name} in the backend, so its resources may live on. "
                        "Check that every worker has the same backend."
                    ) from None
                log.info("There is no stack %s, so Pulumi has nothing to destroy.", spec.name)
        return session.events.changes

    def destroy_despite_a_lock(self, spec: StackSpec, **options: bool) -> dict[str, int]:
        """
        Destroys a stack, and breaks its lock if it has one.

        Call it only if no other machine can be working on this stack.
        """
        try:
            return self.destroy(spec, **options)
        except StackLockedError:
            self.end_leftovers(spec.name)
            log.warning("The stack's lock was left by a Pulumi that has died. Breaking it.")
            self.unlock(spec)
            return self.destroy(spec, **options)

    def unlock(self, spec: StackSpec) -> None:
        """Removes a stack's lock. It stops no process, so call it only with proof that the lock's holder is dead."""
        with self._session(spec, "cancel") as session:
            session.stack.cancel()

    def disown(self, spec: StackSpec, types: Collection[str]) -> None:
        """Removes the resources of these types from the state, without deleting them from the cloud."""
        with self._session(spec, "state", create=True) as session:
            state = json.loads(self._run(session.project, "stack", "export", "--stack", spec.name))
            resources = state["deployment"].get("resources") or []
            if not (gone := {each["urn"] for each in resources if each["type"] in types}):
                return
            resources[:] = [each for each in resources if each["urn"] not in gone]
            for each in resources:
                for urns in filter(None, (each.get("dependencies"), *each.get("propertyDependencies", {}).values())):
                    urns[:] = [urn for urn in urns if urn not in gone]
            self._run(session.project, "stack", "import", "--stack", spec.name, stdin=json.dumps(state))

    def whoami(self) -> str:
        with self._session(StackSpec("none", "none"), "whoami") as session:
            return self._run(session.project, "whoami").strip()

    def _process_marker(self, stack: str) -> str:
        """Returns the value of `orphans.MARK` that identifies this stack's processes."""
        return f"{names.digest(self._backend.url, length=8)}/{stack}"

    def _preview(self, spec: StackSpec, refresh: bool, exclude: list[str] | None = None) -> EventLog:
        with self._session(spec, "preview", create=True) as session:
            session.stack.preview(refresh=refresh or None, exclude=exclude or None, **session.arguments)
        return session.events

    @contextmanager
    def _session(
        self, spec: StackSpec, verb: str, *, create: bool = False, events: EventLog | None = None
    ) -> Iterator[_Session]:
        events = events or EventLog()
        with tempfile.TemporaryDirectory(prefix="mayfly-pulumi-") as scratch:
            project = ScratchProject(spec, Path(scratch))
            env = self._backend.environment() | dict(spec.env) | {orphans.MARK: self._process_marker(spec.name)}
            env["PATH"] = f"{self._command.search_path(env)}:{project.fallback_plugins()}"
            workspace = automation.LocalWorkspace(
                work_dir=str(spec.work_dir or scratch),
                program=spec.program or project.program_without_a_language_host(env["PATH"]),
                env_vars=env,
                pulumi_command=self._command,
            )
            try:
                if create:
                    self._create_if_missing(spec, project)
                    for key, secret in spec.secret_config.items():
                        # By standard input: the Automation API's set_config would put the value in argv.
                        self._run(
                            project, "config", "set", "--secret", "--raw", "--stack", spec.name, key, stdin=secret
                        )
                yield _Session(_Stack(spec.name, workspace), project, events)
            except automation.ConcurrentUpdateError as error:
                raise StackLockedError(
                    f"The stack {spec.name} is locked by another Pulumi operation. "
                    "Wait for it, or run `pulumi cancel` if you are sure that it is dead."
                ) from error
            except automation.CommandError as error:
                reasons = events.errors or [str(error).partition(" stderr: ")[2].strip() or "the CLI was killed"]
                raise StackError(f"pulumi {verb} failed: " + "\n".join(dict.fromkeys(reasons))) from None
            finally:
                if isinstance(workspace.program, PythonProgram):
                    workspace.program.close()

    def _create_if_missing(self, spec: StackSpec, project: ScratchProject) -> None:
        provider = self._backend.secrets_provider
        self._run(
            project, "stack", "select", "--create", *([f"--secrets-provider={provider}"] if provider else []), spec.name
        )

    def _run(self, project: ScratchProject, *arguments: str, stdin: str = "") -> str:
        return self._command.run(list(arguments), str(project.folder), self._backend.environment(), stdin=stdin).stdout
