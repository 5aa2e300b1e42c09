"""The RPCs that delete versions and aliases, by hand or by a rule."""

import asyncio
from collections.abc import Iterator
from datetime import timedelta

from google.protobuf.duration_pb2 import Duration

from lorafleet.catalog import Retention
from lorafleet.catalog.entries import CatalogEntry
from lorafleet.catalog.records import DEFAULT_KEEP_USED_WITHIN
from lorafleet.catalog.refs import check_alias, check_name, parse_ref
from lorafleet.errors import InvalidArgumentError
from lorafleet.registry.catalog import deletions, fields
from lorafleet.registry.handlers.base import Handlers
from lorafleet.registry.handlers.calls import Context, actor, caller
from lorafleet.registry.handlers.paging import Pager
from lorafleet.registry.retention import policy
from lorafleet.registry.retention.policy import Plan
from lorafleet.text import abbreviate, pluralize
from lorafleet.v1 import registry_pb2 as pb
from lorafleet.wire.catalog import encode_adapter

_LONGEST_SECONDS = 100 * 365 * 86400


class RetentionHandlers(Handlers):
    """Deletes by hand, sets rules, and prunes. The controller applies the rules."""

    async def DeleteVersion(
        self, request: pb.DeleteVersionRequest, context: Context
    ) -> pb.DeleteVersionResponse:
        ref = parse_ref(request.ref)
        await self.edit(ref.name, request, context, deletions.delete_version, ref)
        return pb.DeleteVersionResponse()

    async def DeleteAlias(
        self, request: pb.DeleteAliasRequest, context: Context
    ) -> pb.DeleteAliasResponse:
        alias = check_alias(request.alias)
        expected = request.expected_version if request.HasField("expected_version") else None
        written = await self.edit(
            request.name, request, context, deletions.delete_alias, alias, expected
        )
        return pb.DeleteAliasResponse(adapter=encode_adapter(written.after.adapter))

    async def SetRetention(
        self, request: pb.SetRetentionRequest, context: Context
    ) -> pb.SetRetentionResponse:
        rule = _rule(request)
        written = await self.edit(request.name, request, context, deletions.set_retention, rule)
        entry = written.after
        reply = pb.SetRetentionResponse(adapter=encode_adapter(entry.adapter))
        if rule and entry.versions:  # A repeated call may find the adapter deleted.
            (plan,) = await self.sweeper.plan([entry])
            reply.deletable.extend(plan.deletable)
            reply.warnings.extend([*_ranking_warnings(entry, rule), *_held_back(plan)])
        return reply

    async def PruneVersions(
        self, request: pb.PruneVersionsRequest, context: Context
    ) -> pb.PruneVersionsResponse:
        unused_for = _duration("unused_for", request.unused_for)
        if not unused_for:
            raise InvalidArgumentError("say for how long a version must be unused, in unused_for")
        pager = Pager(request.page_size, request.page_token, ["prune", request.name], start=("",))
        if request.name:  # This refuses an unknown name.
            await asyncio.to_thread(self.own_catalog.adapter, check_name(request.name))
        await self.feed.sync()
        known = [request.name] if request.name else filter(caller().sees, self.feed.catalog)
        *names, following = [*sorted(n for n in known if n > pager.after[0]), ""][: pager.limit]

        deleted = None
        if not request.validate_only:
            deleted = await self.sweeper.prune(names, unused_for, actor(context))
        reply = pb.PruneVersionsResponse()
        reply.next_page_token = pager.token((names[-1],)) if following else ""
        for plan in await self.sweeper.plan(self.sweeper.entries(names), unused_for):
            numbers = plan.deletable if deleted is None else deleted[plan.name]
            if numbers or plan.is_wholly_unused or plan.held_back:
                reply.adapters.add(
                    name=plan.name,
                    deleted=numbers,
                    wholly_unused=plan.is_wholly_unused,
                    warnings=_held_back(plan),
                )
        return reply


def _rule(request: pb.SetRetentionRequest) -> Retention | None:
    best_by = fields.check_line("best_by", request.best_by)
    if min(request.keep_last, request.keep_best) < 0:
        raise InvalidArgumentError("keep_last and keep_best cannot be negative")
    if bool(request.keep_best) != bool(best_by):
        raise InvalidArgumentError(
            "keep_best and best_by go together: give how many to keep, and the metadata key"
        )
    if request.HasField("keep_used_within"):
        within = _duration("keep_used_within", request.keep_used_within)
    elif request.keep_last or request.keep_best:
        within = DEFAULT_KEEP_USED_WITHIN
    else:
        return None
    return Retention(request.keep_last, request.keep_best, best_by, within)


def _duration(field: str, duration: Duration) -> timedelta:
    if not (0 <= duration.seconds <= _LONGEST_SECONDS and 0 <= duration.nanos < 10**9):
        raise InvalidArgumentError(f"{field} is a length of time from 0 to 100 years")
    return duration.ToTimedelta()


def _ranking_warnings(entry: CatalogEntry, rule: Retention) -> Iterator[str]:
    key = rule.best_by.removeprefix("-")
    if key and not policy.scores(entry.versions.values(), rule.best_by):
        yield (
            f"no version of {entry.adapter.name} has a number under the metadata key {key}, "
            "so none counts among the best; check the key"
        )
    if key == rule.best_by and key.lower().endswith("loss"):
        yield f"this keeps the highest {key}; to keep the lowest, rank by -{key}"


def _held_back(plan: Plan) -> list[str]:
    if not plan.held_back:
        return []
    workers = sorted({worker for each in plan.held_back.values() for worker in each})
    return [
        f"{plan.name} keeps {pluralize(len(plan.held_back), 'version')} for workers that are "
        f"silent or too old to report leases ({abbreviate(workers)}); "
        "upgrade them, or free those that are gone with `lorafleet forget`"
    ]
