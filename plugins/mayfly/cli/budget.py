"""`mayfly budget`: shows, sets and removes the monthly budgets."""

from pydantic import TypeAdapter, ValidationError

from mayfly.cli.terminal import print_json, print_table, say
from mayfly.costs.ledger import Ledger
from mayfly.errors import BadInputError
from mayfly.job import nearest
from mayfly.job.units import Dollars, dollars
from mayfly.state.leases import LeaseStore


def show_budgets(as_json: bool) -> None:
    standings = Ledger.read().catch_up()
    names = ("usd", "spent_usd", "reserved_usd", "left_usd", "forecast_usd")
    rows = {x.budget.label: (x.budget.usd, x.spent, x.reserved, x.left, x.forecast) for x in standings}
    if as_json:
        amounts = {
            label: {name: round(x, 2) for name, x in zip(names, row, strict=True)} for label, row in rows.items()
        }
        print_json([{"label": label or None, **each} for label, each in amounts.items()])
    elif rows:
        header = ("FOR", "BUDGET", "SPENT", "RESERVED", "LEFT", "FORECAST")
        print_table(header, [(label or "all jobs", *map(dollars, row)) for label, row in rows.items()])
        say("\nThis is the current month in UTC. Reserved is what the live runs may still spend.", "dim")
    else:
        say("There is no budget. Set one with, for example: mayfly budget set 5000")


def set_budget(amount: str, label: str | None) -> None:
    try:
        usd, label = TypeAdapter(Dollars).validate_python(amount), _checked(label)
    except ValidationError as error:
        raise BadInputError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    with Ledger.edit() as ledger:
        leases = LeaseStore().all()
        ledger.put(usd, label, leases)
        ledger.save()
    known = {f"{name}={value}" for lease in leases for name, value in lease.job.labels.items()}
    if label and label not in known:
        hint = f" Did you mean `{meant}`?" if (meant := nearest(label, known)) else ""
        say(f"No run has had the label {label} so far.{hint}", "yellow")
    show_budgets(as_json=False)


def unset_budget(label: str | None) -> None:
    label = _checked(label)
    with Ledger.edit() as ledger:
        if not (budget := next((each for each in ledger.budgets if each.label == label), None)):
            raise BadInputError(f"There is no budget for {label or 'all jobs'}. `mayfly budget` lists them.")
        ledger.budgets.remove(budget)
        ledger.save()
    say(f"Removed {budget}. Live runs keep their caps.")


def only_label(labels: list[str] | None) -> str | None:
    if labels and labels[1:]:
        raise BadInputError("--label: a budget is for one label. Run the command once for each.")
    return labels[0] if labels else None


def _checked(label: str | None) -> str:
    name, _, value = (label or "").partition("=")
    if label is not None and not (name.strip() and value.strip()):
        raise BadInputError(f"--label {label}: write one of the jobs' `labels` as NAME=VALUE, as in team=vision.")
    return f"{name.strip()}={value.strip()}" if label else ""
