"""The commands that delete versions by a rule, or for not being used."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Annotated, Any

import typer

from lorafleet.catalog import Pruned, RetentionChange
from lorafleet.cli.options import shared, suggestions
from lorafleet.cli.options.connection import ConnectionOptions
from lorafleet.cli.terminal import output
from lorafleet.cli.terminal.progress import working
from lorafleet.cli.terminal.questions import confirm, should_ask
from lorafleet.errors import InvalidArgumentError
from lorafleet.text import abbreviate, format_duration, format_runs, parse_duration, pluralize

_MOST = 2**31 - 1


def _age(help: str) -> Any:
    def parse(text: str) -> timedelta:
        try:
            return parse_duration(text)
        except InvalidArgumentError as error:
            raise typer.BadParameter(str(error)) from None

    return typer.Option(metavar="AGE", parser=parse, help=help)


def retain(
    connection: ConnectionOptions,
    name: shared.Name,
    keep_last: Annotated[
        int | None, typer.Option(min=1, max=_MOST, metavar="N", help="Keep the newest N versions.")
    ] = None,
    keep_best: Annotated[
        int | None, typer.Option(min=1, max=_MOST, metavar="N", help="Keep the best N versions.")
    ] = None,
    best_by: Annotated[
        str, typer.Option(metavar="KEY", help="The metadata key to rank by; -KEY keeps the lowest.")
    ] = "",
    keep_used_within: Annotated[
        timedelta | None, _age("Keep what was used this recently; 10m by default.")
    ] = None,
    off: Annotated[bool, typer.Option("--off", help="Keep every version from now on.")] = False,
    dry_run: shared.DryRun = False,
    yes: shared.Yes = False,
    as_json: shared.Json = False,
) -> None:
    """Have the registry delete an adapter's old versions by itself.

    This replaces the whole rule. The newest version always stays, and so does any that is leased,
    or that an alias, a pin, a rollout or a split names. For example:

        lorafleet retain run-7 --keep-last 5 --keep-best 2 --best-by reward --dry-run
    """
    if off == bool(keep_last or keep_best or best_by or keep_used_within is not None):
        raise typer.BadParameter("give what to keep, such as --keep-last 5, or else only --off")
    with connection.open() as client:
        change: Callable[..., RetentionChange] = partial(
            client.set_retention,
            name,
            keep_last=keep_last or 0,
            keep_best=keep_best or 0,
            best_by=best_by,
            keep_used_within=keep_used_within,
        )
        if not dry_run and should_ask(yes) and (planned := change(validate_only=True)).deletable:
            confirm(f"Delete {_versions(planned.deletable)} of {name}?", planned.warnings)
        done = change(validate_only=dry_run)
    if as_json:
        output.print_json(done)
        return
    output.warn(done.warnings)
    keeps = done.adapter.retention or "every version"
    output.say(f"{name} {'would keep' if dry_run else 'keeps'} {keeps}")
    if done.deletable:
        output.say(f"{'would delete' if dry_run else 'deleting'} {_versions(done.deletable)}")


def prune(
    connection: ConnectionOptions,
    unused_for: Annotated[
        timedelta, _age("Such as 30d. Time before a version's record began does not count.")
    ],
    name: Annotated[
        str, typer.Argument(help="Only this adapter's.", autocompletion=suggestions.names)
    ] = "",
    dry_run: shared.DryRun = False,
    yes: Annotated[
        bool,
        typer.Option("--yes", "-y", envvar="LORAFLEET_YES", help="Do not ask. A script needs it."),
    ] = False,
    as_json: shared.Json = False,
) -> None:
    """Delete the versions that have not been used for a while.

    It spares all that `retain` would. Adapters that are wholly unused are listed, for `delete`.
    """
    if not (dry_run or yes or should_ask(yes)):
        raise typer.BadParameter("without a terminal, give --yes to delete, or --dry-run to look")
    with connection.open() as client:
        run = partial(client.prune_versions, unused_for, name=name)
        with working("looking for unused versions"):
            found = run(validate_only=dry_run or not yes)
        if not (dry_run or yes) and (count := sum(len(each.deleted) for each in found)):
            confirm(f"Delete {pluralize(count, 'version')}?", _deletions(found, "unused:"))
            with working("deleting"):
                found = run()
    if as_json:
        output.print_json(found)
        return
    age = format_duration(unused_for)
    output.warn(warning for each in found for warning in each.warnings)
    lines = _deletions(found, "would delete" if dry_run else "deleted")
    output.say("\n".join(lines) or f"no version that may be deleted has been unused for {age}")
    if unused := [each.name for each in found if each.wholly_unused]:
        output.say(f"wholly unused for {age}; `lorafleet delete NAME` removes one:")
        output.say("\n".join(f"  {name}" for name in unused))


def _deletions(found: Sequence[Pruned], verb: str) -> list[str]:
    return [f"{verb} {_versions(each.deleted)} of {each.name}" for each in found if each.deleted]


def _versions(numbers: Sequence[int]) -> str:
    return f"{pluralize(len(numbers), 'version')} ({abbreviate(format_runs(numbers), 20)})"
