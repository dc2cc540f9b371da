"""`mayfly diff`: shows what differs between two runs."""

from mayfly.cli.live import connections_of, run_named
from mayfly.cli.terminal import err, plain, print_json, print_table, say
from mayfly.errors import MayflyError
from mayfly.lease import Lease
from mayfly.lifecycle.comparison import FileChange, Rows, Workdirs, compare

_WIDEST_CELL, _FILES_SHOWN = 60, 50
_STYLES = {"+": "green", "-": "red", "@": "dim"}


def show_diff(one: str, other: str, as_json: bool) -> None:
    leases = [run_named(one), run_named(other)]
    sections, changes = compare(leases), _changes(*leases)
    if as_json:
        files = None if changes is None else [each._asdict() for each in changes]
        print_json({"runs": [each.run for each in leases], **sections, "files": files})
        return
    for title, rows in sections.items():
        if rows:
            _show(title, rows, leases)
        elif title in ("settings", "code"):
            say(f"The {title} {'are' if title == 'settings' else 'is'} the same.\n")
    for each in (changes or [])[:_FILES_SHOWN]:
        say(f"{each.path}: {each.change}", "bold")
        for line in each.patch:
            say(f"  {line}", _STYLES.get(line[:1], ""))
    if changes and changes[_FILES_SHOWN:]:
        say(f"And {len(changes) - _FILES_SHOWN} more files, which --json lists.")


def _changes(one: Lease, other: Lease) -> list[FileChange] | None:
    """Returns the files that differ, or None if they cannot be read."""
    if not Workdirs.differ(one, other):
        return []
    try:
        with connections_of(one):
            before = Workdirs(one)
        with connections_of(other):
            return before.changes_to(Workdirs(other))
    except MayflyError as error:
        err.print(plain(str(error), "yellow"))
        return None


def _show(title: str, rows: Rows, leases: list[Lease]) -> None:
    long = {name: row for name, row in rows.items() if any(x and (len(x) > _WIDEST_CELL or "\n" in x) for x in row)}
    short = [(name, *("-" if x is None else x for x in row)) for name, row in rows.items() if name not in long]
    print_table((title.upper(), *(each.run for each in leases)), short)
    for name, row in long.items():
        say(name)
        for sign, value in zip("-+", row, strict=True):
            for line in (value or "").splitlines():
                say(f"  {sign} {line}", _STYLES[sign])
    say()
