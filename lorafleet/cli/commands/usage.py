"""The command that says what gateways have served."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Annotated

import typer

from lorafleet.catalog.refs import check_name, parse_ref
from lorafleet.cli.options import shared, suggestions
from lorafleet.cli.options.connection import ConnectionOptions
from lorafleet.cli.terminal import output
from lorafleet.cli.terminal.tables import Table
from lorafleet.client import Client
from lorafleet.errors import NotFoundError
from lorafleet.fleet.usage import DIMENSIONS, Usage, totals

_HEADERS = ("HOUR (UTC)", "KEY", "MODEL", "REQUESTS", "ERRORS", "PROMPT", "COMPLETION")
_NOTHING = "no gateway has served anything that matches"


@dataclass(frozen=True, slots=True)
class _Record:
    """A row as JSON and CSV have it, with percentiles in place of the histogram."""

    hour: datetime | None
    token: str
    prefix: str
    name: str
    version: int | None
    requests: int
    errors: int
    prompt_tokens: int
    completion_tokens: int
    mean_seconds: float | None
    p50_seconds: float | None
    p95_seconds: float | None
    p99_seconds: float | None


def usage(
    connection: ConnectionOptions,
    ref: Annotated[
        str,
        typer.Argument(
            help="Only this adapter, or NAME:3. NAME:ALIAS compares the versions of its split.",
            autocompletion=suggestions.refs,
            show_default=False,
        ),
    ] = "",
    key: Annotated[str, typer.Option(metavar="NAME", help="Only the key of this name.")] = "",
    prefix: Annotated[str, typer.Option(help="Only keys with this prefix, as in team-a/.")] = "",
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="From this hour on: 2026-03-01, in UTC, or 30d ago."),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only the hours that start before this.")
    ] = None,
    by: Annotated[
        str,
        typer.Option(
            metavar="LIST",
            help="Some of key,name,version,hour. By default all, and in a table all but the hour.",
        ),
    ] = "",
    compare: Annotated[
        bool, typer.Option("--compare", help="Put the adapter's versions side by side.")
    ] = False,
    as_csv: shared.Csv = False,
    as_json: shared.Json = False,
) -> None:
    """Show the requests, errors, tokens and latency that gateways have served.

    For example:

        lorafleet usage --since 24h
        lorafleet usage sql-helper:prod
        lorafleet usage --since 2026-03-01 --until 2026-04-01 --by key --csv
    """
    chosen = parse_ref(ref) if ":" in ref else None
    name, alias = (chosen.name, chosen.alias) if chosen else (ref, None)
    if chosen and chosen.digest:
        raise typer.BadParameter("usage is kept by version number; give NAME:3")
    if (compare := compare or bool(alias)) and (by or not name):
        raise typer.BadParameter("a comparison takes an adapter's name, and no --by")
    is_table = not (as_csv or as_json)
    dimensions = _dimensions(by) if by else DIMENSIONS[:-1] if is_table else DIMENSIONS
    with connection.open() as client:
        weights = _split_weights(client, name, alias) if alias else {}
        rows = client.usage(
            token=key,
            prefix=prefix,
            name=check_name(name) if compare else name,
            version=chosen.number if chosen else None,
            since=since,
            until=until,
            by=("version", "hour") if compare else dimensions,
        )
    if compare:
        rows, start = _compared(rows, name, weights, keeps_all_hours=since is not None)
    if as_csv:
        output.print_csv([field.name for field in fields(_Record)], map(_record, rows))
    elif as_json:
        output.print_json(list(map(_record, rows)))
    elif compare:
        headers = ("VERSION", *(f"{name}:{row.version}" for row in rows))
        Table(headers, _comparison(rows, weights) if rows else (), _NOTHING).print()
        if start:
            output.note(f"from {start:%Y-%m-%d %H:%M} UTC")
    else:
        lines = (_line(row, names_models=bool({"name", "version"} & {*dimensions})) for row in rows)
        Table((*_HEADERS, "P50", "P95"), lines, _NOTHING, ["P50"], _HEADERS[:3]).print()


def _dimensions(text: str) -> tuple[str, ...]:
    words = text.lower().replace(",", " ").split()
    chosen = tuple({"key": "token", "adapter": "name"}.get(word, word) for word in words)
    if not set(chosen) <= set(DIMENSIONS):
        raise typer.BadParameter("--by takes some of key, name, version and hour, with commas")
    return chosen


def _split_weights(client: Client, name: str, alias: str) -> Mapping[int, int]:
    if not (split := client.get(name).split_of(alias)):
        raise NotFoundError(
            f"{name}:{alias} has no split; `lorafleet usage {name} --compare` compares all versions"
        )
    return split.weights or split.pending


def _compared(
    hourly: Sequence[Usage], name: str, weights: Mapping[int, int], *, keeps_all_hours: bool
) -> tuple[list[Usage], datetime | None]:
    """Each version's sum, and the first hour in them.

    A split's versions are compared from the hour in which the newest of them began to serve, since
    earlier hours had other traffic.
    """
    hourly = [row for row in hourly if row.version in weights or not weights]
    first_hours = {row.version: row.hour for row in reversed(hourly) if row.hour}
    choose = max if weights and not keeps_all_hours else min
    start = choose(first_hours.values(), default=None)
    shared_hours = [row for row in hourly if start and row.hour and row.hour >= start]
    unused = [Usage("", "", name, number, None) for number in weights]
    return totals([*shared_hours, *unused], ["version"]), start


def _comparison(rows: Sequence[Usage], weights: Mapping[int, int]) -> Iterator[Sequence[str]]:
    requests = sum(row.requests for row in rows)
    if weights:
        yield "weight", *(output.share(weights[r.version], sum(weights.values())) for r in rows)
    yield "share of requests", *(output.share(row.requests, requests) for row in rows)
    yield "requests", *(f"{row.requests:,}" for row in rows)
    yield "errors", *(f"{row.errors:,}" for row in rows)
    yield "error rate", *(output.share(row.errors, row.requests) for row in rows)
    yield "prompt tokens", *(f"{row.prompt_tokens:,}" for row in rows)
    yield "completion tokens", *(f"{row.completion_tokens:,}" for row in rows)
    for percent in (50, 95, 99):
        yield f"p{percent}", *(output.duration(row.latency.percentile(percent)) for row in rows)


def _line(row: Usage, *, names_models: bool) -> Sequence[object]:
    model = f"{row.name}:{row.version}" if row.version else row.name
    counts = row.requests, row.errors, row.prompt_tokens, row.completion_tokens
    return (
        row.hour and f"{row.hour:%Y-%m-%d %H:%M}",
        row.token,
        (model or "(none)") if names_models else "",
        *(f"{count:,}" for count in counts),
        *(output.duration(row.latency.percentile(percent)) for percent in (50, 95)),
    )


def _record(row: Usage) -> _Record:
    mean, p50, p95, p99 = (
        seconds and round(seconds, 4)
        for seconds in (row.latency.mean, *map(row.latency.percentile, (50, 95, 99)))
    )
    return _Record(
        *(row.hour, row.token, row.prefix, row.name, row.version or None),
        *(row.requests, row.errors, row.prompt_tokens, row.completion_tokens),
        *(mean, p50, p95, p99),
    )
