"""Renders the templates. Everything is escaped, and the browser is told to load nothing from other sites."""

import math
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import jinja2
from fastapi.responses import HTMLResponse

from mayfly import __version__
from mayfly.causes import headline
from mayfly.job.units import dollars, size_text
from mayfly.provenance import masked
from mayfly.records import now
from mayfly.ui.charts import Axis
from mayfly.ui.plugin import AIRFLOW_PATH, PAGE_PATH
from mayfly.util.text import duration, outcome_word, publication_words, without_controls

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; frame-ancestors 'self'; base-uri 'none'; form-action 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def render(template: str, status: int = 200, **values: object) -> HTMLResponse:
    text = _templates.get_template(f"{template}.html").render(now=now(), **values)
    return HTMLResponse(text.encode(errors="replace"), status, HEADERS)


def compile_templates() -> None:
    for name in _templates.list_templates():
        _templates.get_template(name)


def _number(value: float, digits: int = 5) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{'-' * (value < 0)}infinity"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e12 else f"{value:.{digits}g}"


def _utc(moment: float | datetime) -> datetime:
    return moment.astimezone(UTC) if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC)


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals |= {"base": PAGE_PATH, "airflow": AIRFLOW_PATH, "version": __version__, "axis": Axis.around}
_templates.globals["publication_words"] = publication_words
_templates.filters |= {
    "dollars": lambda amount: "no price" if amount is None else dollars(amount),
    "duration": duration,
    "headline": headline,
    "masked": masked,
    "number": _number,
    "outcome_word": outcome_word,
    "part": lambda text: quote(text, safe="", errors="replace"),
    "plain": without_controls,
    "size": size_text,
    "utc": _utc,
}
