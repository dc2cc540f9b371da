"""Warns of things in a valid job that its author probably did not mean."""

import re

from mayfly import catalog
from mayfly.job.diagnostics.cron import cron_warnings
from mayfly.job.diagnostics.launchers import launcher_warnings
from mayfly.job.diagnostics.suggestions import nearest
from mayfly.job.matrix import names_in
from mayfly.job.model import Job
from mayfly.job.steps import JobStep

_OTHER_ACCELERATORS = (
    *("GPU", "A100-40GB", "H100-80GB", "A2", "A10G", "A16", "A30", "A40", "A800", "A4000", "A5000", "A6000", "B100"),
    *(
        "B200",
        "B300",
        "GB10",
        "GB200",
        "GB300",
        "GH200",
        "H20",
        "H800",
        "K80",
        "L20",
        "L40",
        "L40S",
        "P4",
        "P40",
        "P100",
        "V100",
    ),
)
# Skips leading commands that only install packages or set variables, since they cannot provide the script.
_RUNS_A_SCRIPT_FROM_THE_WORKDIR = re.compile(
    r"(?:[ \t]*(?:(?:pip3?|uv pip|apt|apt-get|export|set) [^\n;&|]*|#.*+)?(?:\n|&&|;))*+"
    r"[ \t]*(?:torchrun|python[\d.]*)(?: +-\S+(?: +\d+)?)* +((?:\./)?\w[\w./-]*\.py)(?!\S)"
)


def job_warnings(job: Job) -> list[str]:
    by_step = {step.name: _of_one_script(job.of_step(step)) + _of_a_sweep(job, step) for step in job.steps}
    found = [f"{name}: {warning}" for name, warnings in by_step.items() for warning in warnings]
    if not job.steps:
        found = _of_one_script(job) + [warning for step in job.all_steps for warning in _of_a_sweep(job, step)]
    return found + (cron_warnings(job.cron) if job.cron else [])


def _of_a_sweep(job: Job, step: JobStep) -> list[str]:
    envs = job.of_step(step).envs if step.trial_count > 1 else {}
    found = [
        f"matrix: `{name}` is only a variable here, and every trial gets the step's own `{name}`."
        if name in Job.model_fields
        else f"matrix: `{name}` is only a variable here. To choose the trials, list them, as in [{{LR: 1}}, {{LR: 2}}]."
        for name in names_in(step.matrix)
        if name in {*Job.model_fields, "exclude", "include"}
    ]
    if step.matrix and (written := re.search(r"\$\{\{\s*matrix\.(\w+)\s*}}", job.of_step(step).run or "")):
        found.append(f"run: {written[0]} stays as it is. A trial's values are variables, so write ${written[1]}.")
    trials = [frozenset(step.variables(each).items()) for each in range(step.trial_count)] if step.matrix else []
    if repeats := len(trials) - len(set(trials)):
        found.append(f"matrix: {repeats} of the {len(trials)} trials would repeat another's values.")
    return found + [
        f"{name} is the same in every trial. If it names a run in a tracker, add ${{MAYFLY_TRIAL}} to it."
        for name, value in envs.items()
        if "${MAYFLY_RUN_ID}" in value and "${MAYFLY_TRIAL}" not in value
    ]


def _of_one_script(job: Job) -> list[str]:
    found = [
        f"`{name}` is a variable here. If the key was meant, unindent it."
        for name in job.envs
        if name in Job.model_fields
    ]
    found += [
        f"{name} is the literal text {value}, as variables are not expanded in `envs`. Use `export` in `run`."
        for name, value in job.envs.items()
        if re.search(rf"\$\{{?{name}\b", value)
    ]
    foreign = set(re.findall(r"\$\{?((?:SKYPILOT|DSTACK)_\w+)", f"{job.setup} {job.run}")) - {*job.envs, *job.secrets}
    if foreign:
        ours = "NNODES, NODE_RANK, MASTER_ADDR, GPUS_PER_NODE and MAYFLY_NODE_IPS"
        found.append(f"Mayfly does not set {', '.join(sorted(foreign))}. It sets {ours}; a bare torchrun needs none.")
    found += _missing_script_warnings(job)
    if template := re.search(r"\$\{\{ *(?:secrets|dstack|run|env)\.\w+ *\}\}", " ".join([job.run, *job.envs.values()])):
        found.append(f"Mayfly does not fill in {template[0]}. Use a variable of `envs` or `secrets`, as in $NAME.")
    return found + launcher_warnings(job) + _accelerator_warnings(job)


def _accelerator_warnings(job: Job) -> list[str]:
    """A cloud refuses a name that it does not sell. The other targets take any, and so would hide a typo."""
    kinds = (job.at(each).accelerators for each in job.placements)
    names = dict.fromkeys(each.name for kind in kinds if kind for each in kind.choices)
    known = [*catalog.GPU_MEMORY_GB, *_OTHER_ACCELERATORS]
    return [
        f"accelerators: Mayfly knows no {name}. Did you mean `{meant}`? "
        "Only the count matters here, but a cloud refuses it."
        for name in names
        if name not in known and not name.startswith(("TPU", "RTX")) and (meant := nearest(name, known, cutoff=0.65))
    ]


def _missing_script_warnings(job: Job) -> list[str]:
    if not (script := _RUNS_A_SCRIPT_FROM_THE_WORKDIR.match(f"{job.setup or ''}\n{job.run}")):
        return []
    if not job.workdir:
        return [f"`run` starts in an empty folder, without {script[1]}. Name the folder that has it as `workdir`."]
    if not (job.workdir / script[1]).exists():
        return [f"There is no {script[1]} in the workdir, {job.workdir}. Check the script's name and `workdir`."]
    return []
