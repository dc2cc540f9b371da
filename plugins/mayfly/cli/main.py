"""Defines the `mayfly` commands and their arguments. Each command's work is in another module of this package."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from mayfly import __version__
from mayfly.errors import BadInputError, MayflyError


def _hide_the_types_of_flags(parameters: list[Any]) -> None:
    """Stops Typer's help from showing `<bool>` after the options that take no value, including its own --help."""
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""


class _Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_the_types_of_flags(self.get_params(ctx))
        super().format_help(ctx, formatter)


class _Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_the_types_of_flags(self.get_params(ctx))
        super().format_help(ctx, formatter)


app = typer.Typer(cls=_Group, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_READERS_OF_THE_STATE = {
    *("ls", "history", "logs", "metrics", "top", "stacks", "download", "cost-report"),
    *("cancel", "down", "reap", "exec", "kubeconfig", "diff", "prune", "budget"),
}

JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="A name in include/jobs/, or the path of a job file.")]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="A run's name, or that of a job with one live run.")]
StepOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="One of the run's steps. Default: the one that it has reached.")
]
TrialOption = Annotated[str | None, typer.Option(metavar="N", help="A sweep's trial, by its number or as `best`.")]
PastRunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's name. A job's name selects its live run, or else its newest run.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Replace a top-level key (num_nodes=4) or a variable (envs.LR=1e-4)."
    ),
]
TargetOption = Annotated[str | None, typer.Option(help="Use only this target, and ignore the other placements.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def mayfly(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """GPUs that exist only while they train. Exit codes: 0 succeeded, 1 failed, 2 bad input."""
    if context.invoked_subcommand in _READERS_OF_THE_STATE:
        _warn_of_another_state()


def _warn_of_another_state() -> None:
    """
    Warns if the user has a remote Airflow, but the command reads this machine's state.

    On a laptop, "Nothing is alive." could be mistaken for the answer about the team's runs.
    """
    is_a_part_of_that_airflow = any(name.startswith("AIRFLOW__DATABASE__") for name in os.environ)
    if os.environ.get("MAYFLY_AIRFLOW_URL") and not (os.environ.get("MAYFLY_STATE") or is_a_part_of_that_airflow):
        from mayfly.cli.terminal import print_error

        print_error(
            "This command reads this machine's state, not that of the Airflow in MAYFLY_AIRFLOW_URL. For the team's "
            "runs use Mayfly's page there, set MAYFLY_STATE to the team's bucket, or run it on the server, as in "
            "`docker compose exec reaper mayfly ls`."
        )


@app.command(cls=_Command)
def run(
    job: Annotated[
        str | None, typer.Argument(metavar="JOB", help="A name in include/jobs/, or the path of a job file.")
    ] = None,
    assignments: SetOption = None,
    target: TargetOption = None,
    keep: Annotated[
        str | None, typer.Option(metavar="DURATION", help="After a failure, keep the cluster this long, as in 30m.")
    ] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="RUN", help="Start from this run's newest checkpoint. JOB may be left out.")
    ] = None,
    like: Annotated[
        str | None, typer.Option(metavar="RUN", help="Repeat this run, with its settings, code, image and inputs.")
    ] = None,
    no_publish: Annotated[
        bool, typer.Option("--no-publish", help="Do not make it the job's latest, and emit no Asset event.")
    ] = False,
    preempt_after: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DURATION",
            help="On `local`, kill a node this long after training starts, as in 20s. Repeat it for later attempts.",
        ),
    ] = None,
    airflow: Annotated[
        str | None,
        typer.Option(
            metavar="URL", envvar="MAYFLY_AIRFLOW_URL", help="Run it on this Airflow, which must have the job."
        ),
    ] = None,
) -> None:
    """Run a job in Airflow and show its progress. Ctrl-C cancels the run and cleans up."""
    assignments = [*(assignments or []), *["publish=false"] * no_publish]
    if airflow:
        from mayfly.cli.project import request_from
        from mayfly.cli.remote import run_remotely

        if job is None:
            raise BadInputError("On another Airflow, name the JOB too, as in: mayfly run JOB --resume RUN")
        if preempt_after:
            raise BadInputError("--preempt-after works only on this machine. Drop it, or unset --airflow.")
        flags = {"placement": target, "keep": keep, "resume": resume, "like": like}
        form_values = request_from(assignments, None).overrides | {key: text for key, text in flags.items() if text}
        raise typer.Exit(run_remotely(airflow, job, form_values))
    from mayfly.cli.run import run_job

    raise typer.Exit(run_job(job, assignments, target, keep, resume, preempt_after or [], like))


@app.command(cls=_Command)
def plan(
    job: JobArgument,
    assignments: SetOption = None,
    target: TargetOption = None,
    as_json: JsonOption = False,
    preview: Annotated[bool, typer.Option("--preview", help="Also ask Pulumi. This needs credentials.")] = False,
) -> None:
    """Check a job file, and show its resources, price and next runs. Creates nothing."""
    from mayfly.cli.plan import show_plan

    show_plan(job, assignments or [], target, as_json, preview)


@app.command(cls=_Command)
def ls(as_json: JsonOption = False) -> None:
    """List the clusters that are alive, with their age, estimated cost so far and deadline."""
    from mayfly.cli.listing import show_live_clusters

    show_live_clusters(as_json)


@app.command(cls=_Command)
def history(
    job: Annotated[str | None, typer.Argument(metavar="JOB", help="Only this job's runs.")] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many runs to show.")] = 20,
    as_json: JsonOption = False,
) -> None:
    """List runs, newest first."""
    from mayfly.cli.listing import show_history

    show_history(job, limit, as_json)


@app.command(cls=_Command)
def logs(
    run: PastRunArgument,
    rank: Annotated[int, typer.Option(min=0, metavar="N", help="The node whose log to print, from 0.")] = 0,
    attempt: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only this attempt. Default: all.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run has ended.")] = False,
    step: StepOption = None,
    trial: TrialOption = None,
) -> None:
    """Print a node's whole log, live or past, with secrets masked."""
    from mayfly.cli.logs import show_logs
    from mayfly.cli.steps import Selection

    raise typer.Exit(show_logs(run, rank, attempt, follow, Selection(step, trial)))


@app.command(cls=_Command)
def metrics(
    run: PastRunArgument, step: StepOption = None, trial: TrialOption = None, as_json: JsonOption = False
) -> None:
    """Show a run's metrics and their curves over all its attempts, live or past."""
    from mayfly.cli.metrics import show_metrics
    from mayfly.cli.steps import Selection

    show_metrics(run, as_json, Selection(step, trial))


@app.command(cls=_Command)
def top(
    run: PastRunArgument,
    once: Annotated[bool, typer.Option("--once", help="Print once, and do not follow a live run.")] = False,
    step: StepOption = None,
    trial: TrialOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what a run's GPUs and nodes are doing, and where its money has gone, live or past."""
    from mayfly.cli.steps import Selection
    from mayfly.cli.top import show_top

    show_top(run, Selection(step, trial), once=once, as_json=as_json)


@app.command(cls=_Command)
def stacks(run: RunArgument, step: StepOption = None, trial: TrialOption = None) -> None:
    """Show where each Python process of a live run is. The run goes on."""
    from mayfly.cli.stacks import show_stacks
    from mayfly.cli.steps import Selection

    raise typer.Exit(show_stacks(run, Selection(step, trial)))


@app.command(cls=_Command)
def download(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run's name. A job's name selects its last successful run.")
    ],
    folder: Annotated[
        Path | None, typer.Argument(metavar="FOLDER", help="By default, a new folder that is named after the run.")
    ] = None,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Fetch the checkpoints that the run has kept instead.")
    ] = False,
    step: Annotated[
        str | None, typer.Option(metavar="NAME", help="Fetch this step's files, not the last one's.")
    ] = None,
    trial: TrialOption = None,
) -> None:
    """Fetch a run's artifacts and verify each against its manifest. Overwrites nothing, and can be repeated."""
    from mayfly.cli.download import download_run
    from mayfly.cli.steps import Selection

    raise typer.Exit(download_run(run, folder, checkpoints=checkpoints, selection=Selection(step, trial)))


@app.command(cls=_Command)
def diff(one: PastRunArgument, other: PastRunArgument, as_json: JsonOption = False) -> None:
    """Show what differs between two runs: settings, code, metrics, time and cost."""
    from mayfly.cli.diff import show_diff

    show_diff(one, other, as_json)


@app.command(cls=_Command)
def promote(run: Annotated[str, typer.Argument(metavar="RUN", help="The name of a run that has succeeded.")]) -> None:
    """Make a run its job's latest, and emit its Asset's event. This is also how to roll back."""
    from mayfly.cli.promoting import promote

    promote(run)


@app.command(cls=_Command)
def prune(
    older_than: Annotated[str, typer.Option(metavar="DURATION", help="Only runs that ended this long ago, as in 30d.")],
    job: Annotated[str | None, typer.Argument(metavar="JOB", help="Only this job's runs.")] = None,
    checkpoints_only: Annotated[bool, typer.Option("--checkpoints-only", help="Keep the artifacts and logs.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
) -> None:
    """Delete the files of old runs, but never of a job's latest. The history and the costs stay."""
    from mayfly.cli.pruning import prune

    raise typer.Exit(prune(job, older_than, only_checkpoints=checkpoints_only, dry_run=dry_run))


budgets = typer.Typer(cls=_Group)
app.add_typer(budgets, name="budget")
LabelOption = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only for the jobs with this label.")]


@budgets.callback(invoke_without_command=True)
def budget(context: typer.Context, as_json: JsonOption = False) -> None:
    """Show the monthly budgets, or set or remove one."""
    from mayfly.cli.budget import show_budgets

    if context.invoked_subcommand is None:
        show_budgets(as_json)


@budgets.command("set", cls=_Command)
def set_(usd: Annotated[str, typer.Argument(metavar="USD", help="As in 5000.")], label: LabelOption = None) -> None:
    """Set how much all runs together may cost in a calendar month."""
    from mayfly.cli.budget import only_label, set_budget

    set_budget(usd, only_label(label))


@budgets.command(cls=_Command)
def unset(label: LabelOption = None) -> None:
    """Remove a budget."""
    from mayfly.cli.budget import only_label, unset_budget

    unset_budget(only_label(label))


@app.command(cls=_Command)
def cancel(run: RunArgument) -> None:
    """Stop a run, save its work, and destroy its cluster."""
    from mayfly.cli.stopping import stop_run

    stop_run(run, saving=True)


@app.command(cls=_Command)
def down(
    run: RunArgument,
    confirm_gone: Annotated[
        bool,
        typer.Option("--confirm-gone", help="Say that nothing is left of your own Pulumi program, if Mayfly asks."),
    ] = False,
) -> None:
    """Destroy a run's cluster at once. What its pods have not stored is lost."""
    from mayfly.cli.stopping import stop_run

    stop_run(run, saving=False, is_confirmed_gone=confirm_gone)


@app.command(cls=_Command)
def reap(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be ended.")] = False,
    every: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Keep sweeping with this pause, as in 5m, until stopped.")
    ] = None,
) -> None:
    """Destroy what is abandoned or overdue. Needs neither Airflow nor the job files."""
    from mayfly.cli.reaping import reap

    raise typer.Exit(reap(dry_run, every))


@app.command("exec", cls=_Command)
def exec_(
    run: RunArgument,
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND", help="Without one, a shell.")] = None,
    rank: Annotated[int, typer.Option(min=0, metavar="N", help="The node to run it on, from 0.")] = 0,
    step: StepOption = None,
    trial: TrialOption = None,
) -> None:
    """Run a command, or a shell, beside a live run's script. Exits with the command's code."""
    from mayfly.cli.kubeconfig import exec_in
    from mayfly.cli.steps import Selection

    raise typer.Exit(exec_in(run, rank, command or [], Selection(step, trial)))


@app.command(cls=_Command)
def cost_report(
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="GROUP", help="job (the default), month, target or label:NAME. Can be repeated."),
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Sum up the estimated cost of all runs, live ones included."""
    from mayfly.cli.costs import show_costs

    show_costs(by or ["job"], as_csv, as_json)


@app.command(cls=_Command)
def ui(
    port: Annotated[
        int, typer.Option(min=1, max=65535, metavar="N", help="If it is taken, a free port is used.")
    ] = 8080,
) -> None:
    """Start Airflow for this machine only, and run the unpaused schedules until Ctrl-C."""
    from mayfly.cli.ui import serve

    serve(port)


@app.command(cls=_Command)
def init(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to start the project.")] = Path(),
    program: Annotated[
        str | None,
        typer.Option(metavar="TARGET", help="Only copy the Pulumi program of gke, aks or azureml, for you to change."),
    ] = None,
) -> None:
    """Start a project with the demo job. Overwrites nothing."""
    from mayfly.cli.project import copy_program, create_project

    if program is None:
        create_project(folder)
    else:
        copy_program(folder, program)


@app.command(cls=_Command)
def schema() -> None:
    """Print the JSON Schema of a job file, for editors."""
    from mayfly.cli.terminal import print_json
    from mayfly.planning.schema import job_schema

    print_json(job_schema())


@app.command(cls=_Command)
def setup() -> None:
    """Fetch the programs that Mayfly runs into MAYFLY_CACHE."""
    from mayfly.cli.machine import set_up_everything

    set_up_everything()


@app.command(cls=_Command)
def doctor(
    job: Annotated[str | None, typer.Argument(metavar="JOB", help="Only this job.")] = None,
    send_alert: Annotated[bool, typer.Option("--send-alert", help="Also send a test alert to each channel.")] = False,
) -> None:
    """Check this machine, the project's job files, and their credentials and quota."""
    from mayfly.cli.doctor import run_doctor

    raise typer.Exit(0 if run_doctor(job, send_alert) else 1)


@app.command(cls=_Command)
def bootstrap(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="gke, aks or azureml.")],
    region: Annotated[str | None, typer.Option(help="Where the storage, and a new workspace, will be.")] = None,
    project: Annotated[str | None, typer.Option(help="Google's project. Default: that of the credentials.")] = None,
    subscription: Annotated[str | None, typer.Option(help="Azure's subscription. Default: the connection's.")] = None,
    resource_group: Annotated[str | None, typer.Option(help="The Azure ML workspace's resource group.")] = None,
    workspace: Annotated[str | None, typer.Option(help="Azure ML's workspace. It is created unless it exists.")] = None,
    storage: Annotated[
        str | None, typer.Option(help="The prefix of the new buckets' names, or the new storage account's name.")
    ] = None,
    conn_id: Annotated[str | None, typer.Option(help="An Airflow connection with the owner's credentials.")] = None,
    subnet: Annotated[str | None, typer.Option(help="An existing subnet, for private nodes.")] = None,
    nat: Annotated[
        bool, typer.Option("--nat", help="Add a NAT for private nodes to reach the internet. It costs money.")
    ] = False,
    preview: Annotated[bool, typer.Option("--preview", help="Only show what would be created.")] = False,
    permissions: Annotated[
        bool, typer.Option("--permissions", help="Only print what Airflow's identity needs.")
    ] = False,
) -> None:
    """Prepare a cloud account: create the storage, the identity and the grants that its runs share."""
    from mayfly.cli.bootstrap import bootstrap

    flags = {"region": region, "project": project, "subscription": subscription, "storage": storage, "conn_id": conn_id}
    flags |= {"resource_group": resource_group, "workspace": workspace, "subnet": subnet}
    bootstrap(target, {**flags, "nat": nat}, only_preview=preview, only_permissions=permissions)


@app.command(cls=_Command)
def kubeconfig(run: RunArgument) -> None:
    """Print a kubeconfig for a live run's cluster."""
    from mayfly.cli.kubeconfig import print_kubeconfig

    print_kubeconfig(run)


@app.command(hidden=True, cls=_Command)
def token(run: RunArgument) -> None:
    """Print a fresh token for a run's cluster. kubectl runs this when the kubeconfig's token has expired."""
    from mayfly.cli.kubeconfig import print_token

    print_token(run)


def main() -> None:
    """Runs the command line. It exits even if a thread is stuck."""
    from mayfly import watchdog

    try:
        _run_the_command()
    except SystemExit as system_exit:
        if watchdog.has_stuck_threads():
            sys.stdout.flush()
            os._exit(int(system_exit.code or 0))
        raise


def _run_the_command() -> None:
    from mayfly.cli.terminal import print_error, show_log

    show_log()
    try:
        app()
    except MayflyError as error:
        print_error(str(error))
        sys.exit(2 if isinstance(error, BadInputError) else 1)
    except OSError as error:
        print_error(f"{error}. Check the permissions and the free space of MAYFLY_HOME, MAYFLY_CACHE and that path.")
        sys.exit(1)


if __name__ == "__main__":
    main()
