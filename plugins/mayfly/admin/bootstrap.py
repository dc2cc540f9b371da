"""The work of `mayfly bootstrap`: creates the long-lived stacks that all runs in one cloud account share."""

import logging
import re
from collections.abc import Mapping

from pydantic import ValidationError

from mayfly import names, settings
from mayfly.admin.preflight import explained
from mayfly.causes import Cause
from mayfly.errors import BadInputError, MayflyError, NoPermissionError, Reason, StackError
from mayfly.job import Job, Placement
from mayfly.lifecycle.cluster.destroy import destroy
from mayfly.lifecycle.cluster.provision import provision
from mayfly.lifecycle.run.start import new_lease
from mayfly.lifecycle.runtime import Runtime
from mayfly.records import now
from mayfly.stacks import Backend, Engine, StackSpec
from mayfly.state import heartbeats
from mayfly.state.leases import LeaseStore
from mayfly.state.stacks import new_engine
from mayfly.targets.base import BootstrapStack, Target, bundled_program, check_extra, load_program

log = logging.getLogger(__name__)

_PROJECT = "mayfly-bootstrap"
_PROTECTED = re.compile(r"marked for protection|it is protected")  # Pulumi's words
_TAKEN = re.compile(r"\b409\b|already exist|AlreadyTaken|not available", re.IGNORECASE)


def describe(target: Target, flags: Mapping[str, object]) -> list[BootstrapStack]:
    """Returns the stacks that the target needs for these flags. Raises BadInputError for a wrong flag."""
    assert target.admin.bootstrap_options is not None
    try:
        options = target.admin.bootstrap_options.model_validate(flags)
    except ValidationError as error:
        problem = error.errors()[0]
        reasons = {"missing": "it is required. Add it.", "extra_forbidden": f"{target.name} does not take it."}
        reason = reasons.get(problem["type"]) or problem["ctx"]["error"]
        raise BadInputError(f"--{str(problem['loc'][0]).replace('_', '-')}: {reason}") from None
    check_extra(target.name, target.traits)
    return target.admin.bootstrap(options)


def preview(target: Target, stack: BootstrapStack) -> list[str]:
    """Returns what Pulumi would change in the stack."""
    try:
        engine, spec = _opened(stack)
        return engine.planned(spec, refresh=stack.is_removed_by_hand, without=stack.disowned_types)
    except StackError as error:
        raise _explained(error, target) from None


def create(target: Target, stack: BootstrapStack) -> str:
    """Creates or updates the stack, and returns what the user should do next. It is safe to repeat."""
    try:
        engine, spec = _opened(stack)
        if stack.disowned_types:
            engine.disown(spec, stack.disowned_types)
        try:
            outputs = engine.up(spec, refresh=stack.is_removed_by_hand)
        except StackError as error:
            if not stack.first_cluster or not re.search(stack.first_cluster[0], str(error)):
                raise
            _make_a_first_cluster(stack.first_cluster[1])
            outputs = engine.up(spec)
    except StackError as error:
        raise _explained(error, target) from None
    if stack.afterwards:
        stack.afterwards(outputs)
    return stack.next_steps(outputs)


def _opened(stack: BootstrapStack) -> tuple[Engine, StackSpec]:
    engine = Engine(Backend.of_mayfly())
    spec = StackSpec(stack.name, _PROJECT, load_program(bundled_program(stack.program), stack.inputs), env=stack.env)
    return engine, spec


def _make_a_first_cluster(placement: Placement) -> None:
    """
    Creates and destroys a small cluster, for a grant that needs the account to have had one.

    It gets a lease like any other, so that `mayfly ls` knows of it.
    """
    log.warning("The pods' grant needs an account that has had a cluster. Making a small one, and destroying it.")
    store = LeaseStore()
    for earlier in store.open():
        if earlier.owner.dag_id == _PROJECT:  # its bootstrap was killed
            _end(earlier.run, "bootstrap was killed.")
    job = Job(name=_PROJECT, run="true", placements=[placement])
    lease = new_lease(job, names.run_name(job.name, "first", now()), names.RunKey(job.name, "first"))
    store.add(lease)
    cause: str | None = "bootstrap could not make its first cluster."
    try:
        with heartbeats.beating(lease.run):
            provision(lease.run, Runtime(), with_nodes=False)
        cause = None
    finally:
        _end(lease.run, cause)


def _end(run: str, cause: str | None) -> None:
    destroy(run, new_engine())  # a new engine, since Ctrl-C has stopped the last
    with LeaseStore().edit(run) as lease:
        lease.conclude([Cause(reason=Reason.OTHER, text=cause)] if cause else [], now())


def _explained(error: StackError, target: Target) -> MayflyError:
    if _PROTECTED.search(str(error)):
        return StackError(
            f"This would replace storage, so it was refused. Use the same --region and --storage as before.\n{error}"
        )
    if "LocationNotAvailable" in str(error):
        return StackError(f"The cloud has no such region, or not for this. Check --region.\n{error}")
    if _TAKEN.search(str(error)):
        return StackError(
            f"A name is taken. If it is the storage's, give --storage a new one. If this account was prepared from "
            f"another MAYFLY_HOME than {settings.home()}, it is ready as it is.\n{error}"
        )
    if isinstance(found := explained(error, Placement(target=target.name)), NoPermissionError):
        return NoPermissionError(
            f"missing permission: bootstrap grants roles, so run it as the account's owner.\n{error}"
        )
    return found
