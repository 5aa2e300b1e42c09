"""How far a pin, a drain or a rollout has come. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from lorafleet.catalog import Pin, Rollout, Version
from lorafleet.explanations import Explanation, Phase, PinProgress, Progress, Standing, Verdict
from lorafleet.fleet import State, Worker
from lorafleet.refs import has_prefix
from lorafleet.registry.catalog.edits import set_alias
from lorafleet.registry.fleet import standings
from lorafleet.registry.fleet.fleet_view import NOTHING, FleetView, Order, orders
from lorafleet.registry.fleet.pin_room import PinRoom
from lorafleet.registry.fleet.placement import Placement, place
from lorafleet.resolving import CatalogEntry, revoked
from lorafleet.wording import count

_MOST_OBSTACLES = 100
_MOST_WARNINGS = 5
#: A copy that is resident and not ready is on its way to the device, or to being pinned.
_COMING = (Verdict.LOADING, Verdict.RESIDENT)
_ON_ITS_WAY = (State.WANTED, State.LOADING)


def explain(view: FleetView, version: Version, workers: Iterable[Worker]) -> Explanation:
    room = PinRoom(view)
    ours = [o for o in orders([view.catalog[version.name]]) if o.version.number == version.number]
    found = []
    for worker in workers:
        pinned = any(pin.applies_to(worker.name, worker.pool) for pin, _ in ours)
        standing = standings.standing(view, room, worker, version, pinned=pinned)
        found.append(standings.for_requests(view, standing, version))
    pins = (PinProgress(order.pin, of_pin(view, room, order)) for order in ours)
    return Explanation(version.ref, tuple(found), tuple(pins))


def of_pin(view: FleetView, room: PinRoom, order: Order) -> Progress:
    if order.version.revoked_reason is not None:
        return Progress(Phase.STUCK, str(revoked(order.version)))
    if order.pin.copies:
        return _of_copies(view, room, place(view, room, order))
    pin, version = order
    ready = 0
    unready: list[Standing] = []
    passed_over: list[Standing] = []
    for name, worker in view.workers.items():
        if not pin.covers(name, worker.pool):
            continue
        if view.is_ready(name, version) and view.admits(worker, version):
            ready += 1
            continue
        found = standings.standing(view, room, worker, version, pinned=True)
        # A pin on the whole fleet is for the workers that can serve it.
        is_for_others = not pin.pool and (
            found.verdict is Verdict.FORBIDDEN or view.holders(version).get(name, NOTHING).is_misfit
        )
        is_hidden = not has_prefix(version.name, worker.prefix)
        is_excused = not pin.worker and (_has_left(worker) or is_for_others or is_hidden)
        (passed_over if is_excused else unready).append(found)
    if not ready and not unready:
        summary = "no worker that can serve it matches the pin"
        return Progress(Phase.STUCK, summary, _foremost(passed_over))
    summary = f"{version.ref} is resident on {ready} of {ready + len(unready)} workers"
    return Progress(_phase(view, unready), summary, _foremost(unready + passed_over))


def shortfall(view: FleetView, name: str, pin: Pin) -> list[str]:
    """Warnings, if the fleet as it stands cannot give a pin all its copies."""
    entries = [view.catalog[name]] if name in view.catalog else []
    order = next((order for order in orders(entries) if order.pin.has_target_of(pin)), None)
    if order is None or not order.pin.copies:  # another write came in between
        return []
    room = PinRoom(view)
    planned = place(view, room, order)
    if len(planned.counted) == order.pin.copies:
        return []
    reasons = islice(_passed_over(view, room, planned), _MOST_WARNINGS)
    return [
        f"{_too_few(view, planned)}; the rest follow once workers can take them",
        *map(str, reasons),
    ]


def of_drain(view: FleetView, worker: Worker) -> Progress:
    room, each = PinRoom(view), []
    for order in placed_on(view.catalog.values(), worker.name):
        planned = place(view, room, order)
        is_leaving = worker.name not in planned.placed
        each.append(
            Progress(Phase.UNDER_WAY, "") if is_leaving else _of_copies(view, room, planned)
        )
    if not each:
        phase = Phase.DONE if worker.drained else Phase.UNDER_WAY  # routers have yet to hear
        return Progress(phase, f"{worker.name} keeps no placed copy")
    is_stuck = all(progress.phase is Phase.STUCK for progress in each)
    what = "no other worker can take" if is_stuck else "others are yet to take"
    obstacles = (found for p in each for found in p.obstacles if found.worker != worker.name)
    return Progress(
        Phase.STUCK if is_stuck else Phase.UNDER_WAY,
        f"{worker.name} still keeps {count(len(each), 'copy')}, which {what}",
        _foremost(obstacles),
    )


def placed_on(entries: Iterable[CatalogEntry], worker: str) -> list[Order]:
    return [order for order in orders(entries) if worker in order.pin.placed]


def of_rollout(view: FleetView, entry: CatalogEntry, rollout: Rollout) -> Progress:
    """Done means that the alias may move."""
    old, new = entry.versions[rollout.from_version], entry.versions[rollout.to_version]
    ready = 0
    unready: list[Standing] = []
    passed_over: list[Standing] = []
    moved = set_alias(entry, rollout.alias, new.number, None).entry or entry
    later = PinRoom(replace(view, catalog={**view.catalog, old.name: moved}))
    following = [pin for pin in entry.adapter.pins if pin.ref == f"{old.name}:{rollout.alias}"]
    for name, worker in view.workers.items():
        before, held = view.holders(old).get(name, NOTHING), view.holders(new).get(name, NOTHING)
        has_answered = held.rollout == rollout.id
        is_pinned = any(pin.applies_to(name, worker.pool) for pin in following)
        # An agent that has just started reports nothing until it has heard of its pins.
        is_due = is_pinned and worker.connected and not before.state and view.may_load(worker, old)
        if not (has_answered or is_due or before.tier or before.state in _ON_ITS_WAY):
            continue
        if not worker.connected:
            found = standings.silence(worker, new, held, pinned=held.pinned)
            (passed_over if _has_left(worker) else unready).append(found)
        elif has_answered and held.is_warm:
            if is_pinned and not held.pinned and (tight := standings.outgrown(later, worker, new)):
                unready.append(tight)
            else:
                ready += 1
        else:
            answer = standings.reported(worker, new, held) if has_answered else None
            if has_answered and held.was_banned:
                answer = Verdict.FORBIDDEN, held.error
            verdict, detail = answer or (Verdict.LOADING, "the worker is yet to report")
            unready.append(Standing(name, new.ref, verdict, detail, held.pinned))
    summary = f"no worker holds {old.ref}"
    if total := ready + len(unready):
        summary = f"{new.ref} is resident on {ready} of the {total} workers that hold {old.ref}"
    return Progress(_phase(view, unready), summary, _foremost(unready + passed_over))


def _of_copies(view: FleetView, room: PinRoom, planned: Placement) -> Progress:
    pin, version = planned.order
    unready = [
        standings.standing(view, room, view.workers[name], version, pinned=True)
        for name in planned.counted
        if name not in pin.placed or not view.is_ready(name, version)
    ]
    ready = len(planned.counted) - len(unready)
    summary = f"{version.ref} is resident on {ready} of {pin.copies} workers"
    phase = Phase.UNDER_WAY if planned.is_change and unready else _phase(view, unready)
    if len(planned.counted) == pin.copies:
        return Progress(phase, summary, _foremost(unready))
    return Progress(
        Phase.UNDER_WAY if phase is Phase.UNDER_WAY else Phase.STUCK,
        f"{summary}; {_too_few(view, planned)}",
        _foremost(unready + list(islice(_passed_over(view, room, planned), _MOST_OBSTACLES))),
    )


def _too_few(view: FleetView, planned: Placement) -> str:
    pin = planned.order.pin
    said = f"only {len(planned.counted)} of {pin.copies} copies can be placed"
    known = sum(pin.covers(name, worker.pool) for name, worker in view.workers.items())
    if known >= pin.copies:
        return said
    where = f"pool {pin.pool}" if pin.pool else "the fleet"
    return f"{said}, and {where} has {count(known, 'worker')}"


def _passed_over(view: FleetView, room: PinRoom, planned: Placement) -> Iterator[Standing]:
    pin, version = planned.order
    for name, worker in view.workers.items():
        if pin.covers(name, worker.pool) and name not in planned.counted:
            found = standings.why_no_copy(view, room, worker, version)
            yield replace(found, pinned=name in pin.placed)


def _has_left(worker: Worker) -> bool:
    """One that was drained and then stopped is not expected back, so it needs no grace period."""
    return worker.lost or (worker.drained and not worker.connected)


def _phase(view: FleetView, unready: list[Standing]) -> Phase:
    """A failure waits for the loads under way, so that the caller hears every worker's reason."""
    if not unready:
        return Phase.DONE
    may_return = all(
        found.verdict is Verdict.SILENT and not view.workers[found.worker].lost for found in unready
    )
    is_coming = any(found.verdict in _COMING for found in unready)
    return Phase.UNDER_WAY if is_coming or may_return else Phase.STUCK


def _foremost(obstacles: Iterable[Standing]) -> tuple[Standing, ...]:
    """Failures come first, so that the many loads of a large fleet do not hide them."""
    return tuple(sorted(obstacles, key=lambda found: found.verdict in _COMING)[:_MOST_OBSTACLES])
