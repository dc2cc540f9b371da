"""
Creates and destroys the stack of a user's own Pulumi program.

No target knows all that such a program creates. So Pulumi's destroy must succeed, and an interrupted create must be
confirmed, by the placement's `check` or by a person.
"""

import base64
import json
import logging
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from mayfly import settings
from mayfly.cluster import RUN_LABEL, Cluster
from mayfly.errors import (
    BadInputError,
    LeakError,
    MachineError,
    ProvisionError,
    RecordError,
    StackError,
    UnconfirmedError,
    UnreachableError,
)
from mayfly.stacks import Engine, StackSpec
from mayfly.stacks.events import EventLog
from mayfly.stacks.python_program import PythonProgram
from mayfly.stacks.resources import Resource
from mayfly.state.leases import retry_state
from mayfly.state.programs import PROGRAM_KEY, FrozenProgram, OwnStack, folder_of
from mayfly.state.stacks import StackFile
from mayfly.targets.base import ClusterSpec
from mayfly.targets.common.kubeconfigs import credentials_in
from mayfly.targets.common.own_program import ReplaceableProgram
from mayfly.targets.registry import target_of
from mayfly.util import background

log = logging.getLogger(__name__)

_SECONDS_FOR_A_DESTROY, _SECONDS_FOR_A_CHECK = 2 * 3600, 600
_MOST_NAMED = 20


def is_used(cluster: Cluster) -> bool:
    return PROGRAM_KEY in cluster.provider_data


def can_ask_the_cloud(cluster: Cluster) -> bool:
    """Returns whether the cluster's target can confirm that it is gone."""
    program = target_of(cluster.placement).program(cluster)
    return not isinstance(program, ReplaceableProgram) or program.can_ask_the_cloud


def spec_for_a_create(cluster: Cluster, spec: ClusterSpec) -> StackSpec:
    program, main = _program_of(cluster), FrozenProgram.unpacked_for(cluster).main
    inline = PythonProgram(folder_of(cluster) / main, program.inputs(spec)) if main else None
    return replace(_spec_of(cluster), program=inline, config=program.config(spec))


def spec_for_a_destroy(cluster: Cluster) -> StackSpec:
    """Returns the stack in its program's folder, since dynamic providers and commands need its files to delete."""
    FrozenProgram.unpacked_for(cluster)
    return _spec_of(cluster)


def _spec_of(cluster: Cluster) -> StackSpec:
    return StackSpec(cluster.name, work_dir=folder_of(cluster), env=_environment(cluster))


def _environment(cluster: Cluster) -> dict[str, str]:
    modules = os.pathsep.join(filter(None, [str(folder_of(cluster)), os.environ.get("PYTHONPATH")]))
    # Without the second, a Helm chart on a cluster that does not answer would keep that cluster from being deleted.
    return {"PYTHONPATH": modules, "PULUMI_K8S_DELETE_UNREACHABLE": "true"} | _program_of(cluster).environment()


def _program_of(cluster: Cluster) -> ReplaceableProgram:
    return cast(ReplaceableProgram, target_of(cluster.placement).program(cluster))


def create(cluster: Cluster, labels: Mapping[str, str], spec: StackSpec, engine: Engine) -> None:
    """Runs `pulumi up`, and records whatever it leaves in doubt."""
    engine.install(spec)
    record, stack = OwnStack.find(cluster.name) or OwnStack(cluster=cluster, labels=labels), StackFile.of(cluster)
    record.begin_create(settings.home_id())
    record.save()
    events = EventLog()
    try:
        engine.create(spec, events)
        record.has_had_resources |= not stack.exists  # and Mayfly cannot tell which
    finally:
        _note_pending(record, [*events.unfinished_creates(was_stopped=engine.is_stopped), *stack.pending_creates()])
        record.is_creating, record.has_had_resources = False, record.has_had_resources or bool(stack.resources())
        retry_state(stack.upload)()  # first, or another machine could take an earlier state for the whole
        retry_state(record.save)()
    if output := _program_of(cluster).kubeconfig_output:
        _keep_the_kubeconfig(record, output, spec, engine)
    elif not target_of(cluster.placement).exists(cluster):
        raise ProvisionError(
            f"{cluster.placement.options['program']} has not created {cluster.name}. It must use its argument `name` "
            "as Mayfly's program does, and not let Pulumi add a suffix."
        )


def _keep_the_kubeconfig(record: OwnStack, output: str, spec: StackSpec, engine: Engine) -> None:
    outputs = engine.secret_outputs(spec)
    if not (value := outputs.get(output)):
        exported = ", ".join(name for name in outputs if outputs[name]) or "nothing"
        raise ProvisionError(
            f"the program exports no `{output}`. It exports {exported}. Export the cluster's kubeconfig, or name its "
            "output as `kubeconfig_output`."
        )
    text = value if isinstance(value, str) else json.dumps(value)
    if engine.encrypt(spec, output, {text, base64.b64encode(text.encode()).decode(), *credentials_in(text)}):
        StackFile.of(record.cluster).discard_history()
        log.warning(
            "The kubeconfig was in Pulumi's state in clear until the create ended, and is encrypted now. To prevent "
            "that, mark it and its credentials with `pulumi.Output.secret` or `additional_secret_outputs`."
        )
    record.keep_kubeconfig(text)
    retry_state(record.save)()


def _note_pending(record: OwnStack, resources: Iterable[Resource]) -> None:
    program = _program_of(record.cluster)
    record.add_pending(str(each) for each in resources if not program.is_found_by_name(each.type, each.inputs))


def destroy(cluster: Cluster, engine: Engine) -> None:
    """Destroys what the cluster's own program has created, if it has one. Raises LeakError without proof of that."""
    may_have_one = is_used(cluster) or cluster.since is None  # a listing does not show which program made a cluster
    if not may_have_one or not (record := OwnStack.find(cluster.name)):
        return
    stack = StackFile.of(record.cluster)
    stack.fetch()
    try:
        _note_pending(record, stack.pending_creates())
        _empty_the_stack(record, stack, engine)
        if not record.confirmed_by:
            _program_of(record.cluster).after_the_destroy()
            _confirm(record, stack)
    except (LeakError, RecordError) as error:
        if not record.confirmed_by:
            record.awaits_confirmation = True
            record.save()
            how = f"`mayfly down {record.labels[RUN_LABEL]} --confirm-gone`"
            error.args = (f"{error}\nLook in the cloud's console, delete what is left, and then run {how}.",)
            raise
        log.warning("%s\n%s has confirmed that nothing is left, so Mayfly stops here.", error, record.confirmed_by)
    record.forget()


def _empty_the_stack(record: OwnStack, stack: StackFile, engine: Engine) -> None:
    cluster, failure = record.cluster, None
    _program_of(cluster).before_the_destroy()
    # A refresh drops the resources that are gone already, which some providers fail to delete again.
    for refresh in (True, False) if can_ask_the_cloud(cluster) else (False, True):
        if stack.resources():
            try:
                _run_destroy(cluster, engine, refresh=refresh)
            except (StackError, MachineError, UnreachableError, OSError) as error:
                failure = failure or error
            stack.upload()
    if left := stack.resources():
        raise LeakError(f"Pulumi has not deleted these resources of {cluster.name}: {_listed(left)}.\n{failure}")


def _run_destroy(cluster: Cluster, engine: Engine, *, refresh: bool) -> None:
    work = partial(engine.destroy_despite_a_lock, spec_for_a_destroy(cluster), refresh=refresh, continue_on_error=True)
    pulumi = background.BackgroundCall(work)
    try:
        if not pulumi.ends_within(_SECONDS_FOR_A_DESTROY):
            raise StackError(f"pulumi destroy has not ended in {_SECONDS_FOR_A_DESTROY // 3600} hours.")
        pulumi.result()
    finally:
        engine.end_leftovers(cluster.name, patiently=False)


def _confirm(record: OwnStack, stack: StackFile) -> None:
    """Raises LeakError if the check finds something, or if there is no check and Pulumi's state proves nothing."""
    cluster, doubt = record.cluster, _doubt(record, stack)
    if cluster.placement.options.get("check"):
        if objection := run_the_check(cluster, record.labels, record.pending):
            raise LeakError(" ".join(filter(None, [doubt, objection])))
        log.info("The check has confirmed that nothing of %s is left.", cluster.name)
    elif doubt:
        raise UnconfirmedError(f"{doubt} Mayfly cannot ask this cloud, and the placement has no `check`.")


def _doubt(record: OwnStack, stack: StackFile) -> str | None:
    """Returns why something may exist although Pulumi's state lists nothing, or None."""
    name = record.cluster.name
    if record.pending:
        return f"The create of {name} was interrupted, and these resources may exist: {_listed(record.pending)}."
    if record.has_had_resources and not stack.exists:
        return f"Pulumi's state of {name} is lost, so all that its program created may still exist."
    may_be_behind = stack.is_a_copy and record.created_on != settings.home_id()  # its worker died before an upload
    if (record.is_creating or record.was_interrupted) and (may_be_behind or not can_ask_the_cloud(record.cluster)):
        return (
            f"The create of {name} was interrupted. Pulumi has deleted all that it recorded and lists no resource as "
            "pending, but it may have missed one."
        )
    return None


def run_the_check(cluster: Cluster, labels: Mapping[str, str], pending: Sequence[str] = ()) -> str | None:
    """Runs the placement's `check`. Returns None if it confirms that nothing is left, and else what it said."""
    script = folder_of(cluster) / str(FrozenProgram.unpacked_for(cluster).check)
    facts: dict[str, Any] = {"MAYFLY_CONFIG": cluster.placement.options.get("config", {})}
    facts |= {"MAYFLY_LABELS": labels, "MAYFLY_PENDING": pending}
    variables = {name: json.dumps(value) for name, value in facts.items()} | {"MAYFLY_CLUSTER": cluster.name}
    try:
        answer = subprocess.run(
            [sys.executable, script] if script.suffix == ".py" else [script],
            cwd=folder_of(cluster),
            env=os.environ | _environment(cluster) | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_SECONDS_FOR_A_CHECK,
        )
    except (subprocess.TimeoutExpired, OSError) as error:
        return f"The check {script.name} gave no answer: {error}"
    said = answer.stdout[-1000:].decode(errors="replace").strip()
    return (
        f"The check {script.name} exited with code {answer.returncode}.\n{said}".strip() if answer.returncode else None
    )


def confirm_gone(run: str, user: str) -> None:
    """Records a person's word that nothing is left of a run's own programs. The next destroy then accepts it."""
    records = OwnStack.all(lambda _: None)
    if not (waiting := [each for each in records if each.labels[RUN_LABEL] == run and each.awaits_confirmation]):
        raise BadInputError(f"--confirm-gone: no destroy of {run} awaits that. Run `mayfly down {run}` without it.")
    for record in waiting:
        record.confirmed_by = user
        record.save()


def runs() -> set[str]:
    """Returns the names of the runs that still have a stack of a user's own program."""
    return {each.labels[RUN_LABEL] for each in OwnStack.all(lambda _: None)}


def is_confirmed_by_a_person(cluster: Cluster) -> bool:
    return is_used(cluster) and bool((record := OwnStack.find(cluster.name)) and record.confirmed_by)


def _listed(resources: list[Resource] | list[str]) -> str:
    more = f", and {len(resources) - _MOST_NAMED} more" * (len(resources) > _MOST_NAMED)
    return ", ".join(map(str, resources[:_MOST_NAMED])) + more
