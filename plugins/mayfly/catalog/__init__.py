"""The catalog of machine types with their accelerators and prices: a CSV file per cloud, plus the user's own rows."""

import csv
import difflib
import io
import re
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from mayfly import settings
from mayfly.errors import BadInputError

# What a script can use of each kind, in the units of 1024 MiB.
GPU_MEMORY_GB = {"T4": 15, "L4": 22, "A10": 22, "A100": 39, "A100-80GB": 79, "H100": 79, "H200": 139}


class Machine(BaseModel):
    """One row of the catalog: a machine type with a given set of accelerators, and its price."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    instance_type: str = Field(pattern=r"^[A-Za-z0-9_.-]+$")
    accelerator: str = ""
    count: int = Field(default=0, ge=0)
    vcpus: int | None = Field(default=None, ge=1)
    memory_gb: float | None = Field(default=None, gt=0, exclude=True)  # no lease needs it, and older readers refuse it
    usd_per_hour: float | None = Field(default=None, ge=0)
    spot_usd_per_hour: float | None = Field(default=None, ge=0)
    price_date: str = "undated"
    price_source: str = ""
    device: str = ""  # the cloud's own name of the accelerator
    quota: str = ""
    network: str = ""
    needs: str = ""
    attached: bool = False  # the machine is also sold without these accelerators

    @field_validator("accelerator")
    @classmethod
    def _upper_case(cls, name: str) -> str:
        return name.upper()

    @property
    def accelerators(self) -> str:
        return f"{self.accelerator}:{self.count}" if self.accelerator else "CPU"


def user_file(target: str) -> Path:
    """Returns the path of the CSV file in which the user overrides or adds rows for a target."""
    return settings.home() / "catalog" / f"{target}.csv"


def machines(target: str) -> list[Machine]:
    """
    Returns a target's shipped rows, with the user's rows merged in.

    The first row that fits a job is its default. Rows that the user adds come last, so adding a machine's price never
    moves a job to that machine.
    """
    shipped = Path(__file__).with_name(f"{target}.csv")
    try:
        own = (path := user_file(target)).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        own = b""
    except OSError as error:
        raise BadInputError(f"{path}: cannot be read ({error.strerror}). Fix or remove it.") from error
    return _merged(shipped, path, own)


@cache
def _merged(shipped: Path, own: Path, own_content: bytes) -> list[Machine]:
    known = [_machine(place, row) for place, row in _rows(shipped, shipped.read_bytes())]
    added = []
    for place, row in _rows(own, own_content):
        new = _machine(place, row)
        same = (each for each in known if each.instance_type.lower() == new.instance_type.lower())
        meant = (each for each in same if new.accelerators == each.accelerators or not (new.count or each.attached))
        if old := next(meant, None):
            # The shipped date and source say nothing about the user's price.
            changes = {name: getattr(new, name) for name in new.model_fields_set - {"instance_type"}}
            if row.keys() & {"usd_per_hour", "spot_usd_per_hour"}:
                changes = {"price_date": "undated", "price_source": str(own)} | changes
            known[known.index(old)] = old.model_copy(update=changes)
        else:
            device = next((each.device for each in known if each.accelerator == new.accelerator), "")
            defaults = {"price_source": new.price_source or str(own), "device": new.device or device}
            added.append(new.model_copy(update=defaults))
    return known + added


def _rows(path: Path, content: bytes) -> list[tuple[str, dict[str, str]]]:
    """
    Parses a CSV file into rows, each with its `path:line`.

    It accepts what spreadsheets save: a byte order mark, or semicolons and decimal commas.
    """
    is_utf16 = content[:2] in {b"\xff\xfe", b"\xfe\xff"}
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        lines = [(f"{path}:{reader.line_num}", [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise BadInputError(f"{path}:{reader.line_num}: this is not a CSV file ({error}). Fix or remove it.") from error
    lines = [(place, cells) for place, cells in lines if any(cells) and not cells[0].startswith(("#", "sep="))]
    header = [name.lower() for name in lines[0][1]] if lines else []
    # Unknown columns are ignored, unless the name is close to a known one: that typo would silently drop values.
    remarks = {name for name in header if not difflib.get_close_matches(name, Machine.model_fields, cutoff=0.7)}
    remarks -= {name for name in header if re.search("usd|price|cost", name)}
    rows = []
    for place, cells in lines[1:]:
        if any(cells[len(header) :]):
            raise BadInputError(f"{place}: the row has more cells than the header. Write a price as in 1.25.")
        row = {name: cell for name, cell in zip(header, cells, strict=False) if cell and name not in remarks}
        prices = {name: cell.replace(",", ".") for name, cell in row.items() if name.endswith("per_hour")}
        rows.append((place, row | prices))
    return rows


def _machine(place: str, row: dict[str, str]) -> Machine:
    try:
        machine = Machine.model_validate(row)
    except ValidationError as error:
        problem = error.errors()[0]
        columns = ", ".join(Machine.model_fields)
        raise BadInputError(f"{place}: {problem['loc'][0]}: {problem['msg'].lower()}. Columns: {columns}.") from None
    if bool(machine.accelerator) != bool(machine.count):
        raise BadInputError(f"{place}: give `accelerator` and `count` together, or neither.")
    return machine
