"""The commands on licence terms."""

from enum import StrEnum
from typing import Annotated

import typer

from lorafleet.cli import options, output
from lorafleet.client import Client
from lorafleet.licensing import Impact
from lorafleet.wire.channels import DEFAULT_REGISTRY


class Verdict(StrEnum):
    ALLOW = "allow"
    DENY = "deny"


def licenses(registry: options.Registry = DEFAULT_REGISTRY, as_json: options.Json = False) -> None:
    """List the pools' licence policies and the base models' licences."""
    with Client(registry) as client:
        licensing = client.licensing()
    if as_json:
        output.print_json(licensing)
        return
    rows = (
        (pool, ", ".join(p.allow), ", ".join(p.deny), "allow" if p.allow_unknown else "deny")
        for pool, p in licensing.policies.items()
    )
    advice = "every pool may serve everything; change that with `lorafleet policy`"
    output.print_table(("POOL", "ALLOW", "DENY", "UNKNOWN"), rows, advice)
    output.say("")
    advice = "no base model's licence is recorded; add one with `lorafleet base-license`"
    output.print_table(("BASE MODEL", "LICENSE"), licensing.base_licenses.items(), advice)


def policy(
    pool: Annotated[str, typer.Argument(help="The pool whose whole policy is replaced.")],
    allow: Annotated[
        list[str] | None, typer.Option(metavar="ID[,…]", help="Only these; * is any text.")
    ] = None,
    deny: Annotated[list[str] | None, typer.Option(metavar="ID[,…]", help="Never these.")] = None,
    unknown: Annotated[
        Verdict | None,
        typer.Option(help="Versions with no licence; by default denied if there is an --allow."),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Allow everything.")] = False,
    dry_run: options.DryRun = False,
    registry: options.Registry = DEFAULT_REGISTRY,
    as_json: options.Json = False,
) -> None:
    """Set which licences a pool may serve. Its workers unload the rest."""
    if clear == bool(allow or deny or unknown):
        raise typer.BadParameter(
            "give --allow, --deny or --unknown, or else --clear; `lorafleet licenses` lists them"
        )
    with Client(registry) as client:
        impact = client.set_policy(
            pool,
            allow=_split(allow),
            deny=_split(deny),
            allow_unknown=None if unknown is None else unknown is Verdict.ALLOW,
            validate_only=dry_run,
        )
    _print_impact(impact, f"the policy of pool {pool}", dry_run=dry_run, as_json=as_json)


def base_license(
    base_model: Annotated[str, typer.Argument(help="As versions name it.")],
    license: Annotated[str, typer.Argument(help="Its licence; `unknown` removes the record.")],
    dry_run: options.DryRun = False,
    registry: options.Registry = DEFAULT_REGISTRY,
    as_json: options.Json = False,
) -> None:
    """Record a base model's licence, which then binds its adapters too."""
    with Client(registry) as client:
        impact = client.set_base_license(base_model, license, validate_only=dry_run)
    _print_impact(impact, f"the licence of {base_model}", dry_run=dry_run, as_json=as_json)


def _split(lists: list[str] | None) -> list[str]:
    return [item.strip() for each in lists or () for item in each.split(",")]


def _print_impact(impact: Impact, what: str, *, dry_run: bool, as_json: bool) -> None:
    if as_json:
        output.print_json(impact)
        return
    output.warn(impact.warnings)
    output.say(f"{'would set' if dry_run else 'set'} {what}")
    rows = (
        (e.worker, f"{e.name}:{e.version}", "yes" if e.pinned else "", e.error.partition(";")[0])
        for e in impact.forbidden
    )
    headers = ("WORKER", "WOULD UNLOAD" if dry_run else "UNLOADS", "PINNED", "WHY")
    output.print_table(headers, rows, "it forbids nothing that a worker holds")
