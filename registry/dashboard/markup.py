"""Fills in the templates. Every value is escaped, and no template marks one as safe."""

import shlex
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlencode

import jinja2

from lorafleet.errors import InvalidArgumentError
from lorafleet.registry.catalog.fields import check_source_url, without_location
from lorafleet.text import format_number, format_percent, format_seconds, format_size, pluralize
from lorafleet.weights.features import what_was_wrong


def render(template: str, **values: Any) -> bytes:
    return _TEMPLATES.get_template(f"{template}.html").render(values).encode(errors="replace")


def _age(then: datetime, now: datetime) -> str:
    seconds = (now - then).total_seconds()
    for length, unit in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")):
        if seconds >= max(length, 10):  # or a healthy page would never be still
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def _is_web_page(url: str) -> bool:
    """Writes are checked too, but a link must not depend on how its row came to be."""
    try:
        return bool(check_source_url(url))
    except InvalidArgumentError:
        return False


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.tests["web_page"] = _is_web_page
_TEMPLATES.filters |= {
    "adapter_link": lambda name: f"/adapters/{quote(name)}",
    "worker_link": lambda name: f"/workers/{quote(name, safe=':')}",
    "search_link": lambda term: f"/adapters?{urlencode({'q': shlex.quote(term)})}",
    "age": _age,
    "duration": format_seconds,
    "grouped": "{:,}".format,
    "counted": pluralize,
    "percent": lambda part, whole: f"{100 * part / (whole or 1):.2f}",
    "plain": format_number,
    "rate": format_percent,
    "size": format_size,
    "what_was_wrong": what_was_wrong,
    "without_location": without_location,
}
