"""The commands on tokens."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, TextIO

import typer

from lorafleet.cli.options import shared
from lorafleet.cli.options.connection import ConnectionOptions
from lorafleet.cli.options.server import DatabaseUrl, DataDir, database_url, needs_extra, parse_age
from lorafleet.cli.terminal import output
from lorafleet.cli.terminal.questions import confirm, should_ask
from lorafleet.cli.terminal.tables import Table
from lorafleet.errors import PreconditionError
from lorafleet.tokens import NewToken, Role, Token

TokenName = Annotated[str, typer.Argument(help="What the audit trail calls its holder.")]


def create_token(
    connection: ConnectionOptions,
    name: TokenName,
    role: Annotated[Role, typer.Option(metavar="ROLE", help=f"What it may do: {', '.join(Role)}.")],
    prefix: Annotated[str, typer.Option(help="Only the names that start so, as in team-a/.")] = "",
    pool: Annotated[str, typer.Option(help="The pool for which an agent's token speaks.")] = "",
    sources: Annotated[
        list[str] | None,
        typer.Option("--source", metavar="URI", help="Register only from here; may be repeated."),
    ] = None,
    ttl: Annotated[
        str | None, typer.Option(metavar="AGE", help="Such as 90d or 12h; by default no end.")
    ] = None,
    max_concurrent_requests: Annotated[
        int | None, typer.Option(metavar="N", help="An API key's requests at once, per gateway.")
    ] = None,
    max_tokens_per_minute: Annotated[
        int | None, typer.Option(metavar="N", help="An API key's tokens a minute, per gateway.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Put the secret in this new, private file.")
    ] = None,
    local: Annotated[
        bool, typer.Option("--local", help="Write to the database itself, which needs no token.")
    ] = False,
    database: DatabaseUrl = None,
    data_dir: DataDir = None,
    as_json: shared.Json = False,
) -> None:
    """Make a token, and print its secret once.

    The first comes from a command beside the database:

        lorafleet create-token admin --role admin --local --out admin.token
    """
    lifetime = parse_age(ttl, "--ttl") if ttl else None
    limits = {
        "max_concurrent_requests": max_concurrent_requests,
        "max_tokens_per_minute": max_tokens_per_minute,
    }
    with _new_private_file(out) as file:
        if local:
            with needs_extra("registry"):
                from lorafleet.registry.access.bootstrap import create_locally
                from lorafleet.registry.db.database import describe

            url = database_url(database, data_dir)
            output.note(f"writing to the database at {describe(url)}")
            made = create_locally(url, name, role, prefix, pool, lifetime, sources or (), **limits)
        else:
            with connection.open() as client:
                made = client.create_token(
                    name,
                    role,
                    prefix=prefix,
                    pool=pool,
                    ttl=lifetime,
                    sources=sources or (),
                    **limits,
                )
        if file:
            file.write(f"{made.secret}\n")
    _announce(made, out, as_json)


def tokens(connection: ConnectionOptions, as_json: shared.Json = False) -> None:
    """List the tokens, without their secrets."""
    with connection.open() as client:
        found = client.tokens()
    if as_json:
        output.print_json(found)
        return
    rows = (
        (
            t.name,
            t.role,
            t.prefix,
            t.pool,
            _state(t),
            output.age(t.create_time),
            ", ".join(t.sources),
            _limits(t),
        )
        for t in found
    )
    advice = "there is no token; make one with `lorafleet create-token`"
    columns = "NAME", "ROLE", "PREFIX", "POOL", "STATE", "CREATED", "SOURCES", "LIMITS"
    Table(columns, rows, advice).print()


def revoke_token(
    connection: ConnectionOptions,
    name: TokenName,
    yes: shared.Yes = False,
    as_json: shared.Json = False,
) -> None:
    """End a token for good, and the streams that use it."""
    if should_ask(yes):
        confirm("Revoke this token, and cut off whoever uses it?")
    with connection.open() as client:
        token = client.revoke_token(name)
    if as_json:
        output.print_json(token)
    else:
        output.say(f"revoked the token {token.name}")


@contextmanager
def _new_private_file(path: Path | None) -> Iterator[TextIO | None]:
    """Create the file before the token, so that no secret is left with nowhere to go."""
    if path is None:
        yield None
        return
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise PreconditionError(
            f"cannot create {path}: {error.strerror}; choose another --out"
        ) from None
    try:
        with open(descriptor, "w") as file:
            yield file
    except BaseException:
        path.unlink()
        raise


def _announce(made: NewToken, out: Path | None, as_json: bool) -> None:
    what = f"made the {made.token.role} token {made.token.name}"
    if as_json:
        output.print_json({"token": made.token} if out else made)
    elif out:
        output.say(f"{what}; its secret is in {out}")
    else:
        output.note(f"{what}; its secret is not shown again")
        output.say(made.secret)


def _limits(token: Token) -> str:
    limits = {"at once": token.max_concurrent_requests, "tokens/min": token.max_tokens_per_minute}
    return ", ".join(f"{limit:,} {unit}" for unit, limit in limits.items() if limit)


def _state(token: Token) -> str:
    if token.revoke_time:
        return "revoked"
    if token.expire_time is None:
        return "valid"
    is_over = token.expire_time <= datetime.now(UTC)
    return "expired" if is_over else f"valid until {token.expire_time:%Y-%m-%d %H:%M}Z"
