"""The two-tier cache: it moves claims forward as room, loads and promotions allow.

One lock guards all of its state, and is never held for I/O. Code under the lock decides, and
leaves the work to a load's thread, the promoter, the janitor or `_after_unlock`. So a hit waits
for bookkeeping at most.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

from lorafleet.catalog import Version
from lorafleet.errors import DeadlineError, LorafleetError, UnavailableError
from lorafleet.sizes import MIB
from lorafleet.worker_agent import room_errors
from lorafleet.worker_agent.devices import Device
from lorafleet.worker_agent.downloading import Downloader, Spare
from lorafleet.worker_agent.fetching import Attempt, HostCopy
from lorafleet.worker_agent.host_tier import HostTier
from lorafleet.worker_agent.janitor import Janitor
from lorafleet.worker_agent.load_queue import Load, LoadQueue, Priority
from lorafleet.worker_agent.policy import SPARE, CachePolicy, Footprint
from lorafleet.worker_agent.slots import Claim, Resident, Slot, Status

log = logging.getLogger(__name__)

_SMALLEST_SPARE = 4 * MIB


class Cache:
    def __init__(
        self,
        budget: Footprint,
        host: HostTier,
        device: Device,
        downloader: Downloader,
        fetch: Callable[[Attempt], HostCopy],
        max_loads: int,
    ) -> None:
        #: Called under the lock with each digest whose status may have changed.
        self.on_change: Callable[[str], None] = lambda digest: None
        #: Called under the lock with the id of each resident that leaves the device tier.
        self.on_demote: Callable[[int], None] = lambda resident_id: None
        self._host = host
        self._device = device
        self._downloader = downloader
        self._loads = LoadQueue(fetch, max_loads, self._load_started, self._load_ended)
        self._promoter = ThreadPoolExecutor(2, "lorafleet-promote")
        self._janitor = Janitor()
        self._resident_ids = count(1)

        self._lock = threading.Lock()
        self._policy = CachePolicy(budget)
        self._slots: dict[str, Slot] = {}
        self._blocked: dict[Claim, None] = {}
        self._prefetches: dict[Claim, None] = {}
        self._room_changed = False
        self._after_unlock: list[Callable[[], object]] = []
        self._spare: Spare | None = None
        self._last_download_size = 0
        self._is_closed = False
        self._inherit()

    def lease(self, versions: Sequence[Version]) -> list[Resident] | None:
        """Hold each version once, if all are on the device and intact. Never waits."""
        found = []
        for version in versions:
            slot = self._slots.get(version.digest)
            resident = slot.resident if slot else None
            if slot is None or resident is None or not resident.is_intact():
                return None
            found.append((version, slot, resident))
        with self._lock:
            for _, slot, resident in found:
                if slot.resident is not resident:
                    return None
            for version, slot, _ in found:
                self._policy.host.hold(slot.digest)
                self._policy.device.hold(slot.digest)
                slot.leases += 1
                if slot.is_retired or (version.name, version.number) not in slot.versions:
                    self._name(slot, version)
        return [resident for _, _, resident in found]

    def release(self, digest: str) -> None:
        """End one hold that `lease` took."""
        with self._editing():
            slot = self._slots[digest]
            slot.leases -= 1
            self._let_go(slot, device=True)

    def claim(self, claim: Claim) -> None:
        damaged = [(digest, *self._damage(digest)) for digest in claim.versions]
        with self._editing():
            if claim.has_ended:
                return
            for digest, host, resident in damaged:
                self._distrust(digest, host, resident)
            for version in claim.named:
                self._enlist(claim, version)
            if self._is_closed:
                self._fail(claim, UnavailableError("the agent is closed"))
            elif self._check_fits(claim):
                self._count_priority(claim)
                self._advance(claim)

    def end(self, claim: Claim) -> None:
        """Give up a claim in any state. A second call does nothing."""
        with self._editing():
            self._end(claim)

    def expire(self, claim: Claim) -> None:
        """Fail a claim that is still waiting, with what it was waiting for."""
        with self._editing():
            slot = self._slots.get(next(iter(claim.versions), ""))
            if slot and claim in slot.waiting:
                self._fail(claim, self._why_waiting(claim))

    def evict(self, digest: str) -> None:
        """Drop a digest from both tiers as soon as nothing holds it."""
        with self._editing():
            if slot := self._slots.get(digest):
                slot.is_doomed = True
                self._tidy(slot)

    def retire(self, version: Version) -> None:
        """A version was deleted or revoked. Its bytes go too, unless another name has them."""
        key = (version.name, version.number)
        with self._editing():
            slot = self._slots.get(version.digest)
            if slot and key in slot.versions:
                if len(slot.versions) > 1:
                    del slot.versions[key]
                else:
                    slot.is_doomed = slot.is_retired = True
                self.on_change(slot.digest)
                self._tidy(slot)

    def status(self, digest: str) -> Status | None:
        with self._lock:
            slot = self._slots.get(digest)
            return slot.status() if slot else None

    def usage(self) -> Footprint:
        with self._lock:
            return Footprint(self._policy.host.used, self._policy.device.used)

    def close(self) -> None:
        """Fail those who wait, and stop all work. The host tier's files stay for the next run."""
        self._loads.close()
        with self._editing():
            self._is_closed = True
            self._blocked.clear()
            for claim in {claim for slot in self._slots.values() for claim in slot.waiting}:
                self._fail(claim, UnavailableError("the agent was closed"))
            self._drop_spare(self._take_spare())
        self._downloader.close()
        self._loads.join(timeout=2)
        self._promoter.shutdown()
        with self._editing():
            for slot in self._slots.values():
                self._janitor.submit(partial(_free, slot.host, self._demote(slot)))
                slot.host = None
        self._janitor.close()

    # Moving claims forward. All of these run under the lock.

    @contextmanager
    def _editing(self) -> Iterator[None]:
        with self._lock:
            yield
            while self._room_changed and self._blocked:
                self._room_changed = False
                for claim in sorted(self._blocked, key=lambda claim: claim.priority):
                    self._advance(claim)
            work, self._after_unlock = self._after_unlock, []
        for step in work:
            step()

    def _enlist(self, claim: Claim, version: Version) -> None:
        digest = version.digest
        slot = self._slots.setdefault(digest, Slot(digest))
        if self._policy.host.size(digest) not in (None, version.size_bytes):
            self._policy.remove(digest)  # an inherited file that was cut short, or added to
            self._drop_files(slot)
        slot.waiting[claim] = None
        slot.is_doomed &= claim.priority is Priority.REQUEST
        self._name(slot, version)

    def _name(self, slot: Slot, version: Version) -> None:
        if slot.is_retired:
            slot.versions.clear()
            slot.is_doomed = slot.is_retired = False
        slot.versions[version.name, version.number] = version
        self.on_change(slot.digest)

    def _check_fits(self, claim: Claim) -> bool:
        is_new_pin = not all(map(self._policy.is_pinned, claim.versions))
        leaving = claim.leaving if is_new_pin else Footprint()
        if self._policy.could_ever_fit(claim.footprints, leaving):
            return True
        self._fail(claim, room_errors.never_fits(claim.versions.values(), self._policy, leaving))
        return False

    def _count_priority(self, claim: Claim) -> None:
        if claim.priority is Priority.PREFETCH:
            self._prefetches[claim] = None
        elif claim.priority is Priority.PIN:
            for digest, footprint in claim.footprints.items():
                self._policy.pin(digest, footprint)
            claim.is_counted_as_pin = self._room_changed = True

    def _advance(self, claim: Claim) -> None:
        """Host room, then loads, then device room, then promotion: as far as it goes for now."""
        if claim.has_ended or claim.is_ready:
            return
        self._blocked.pop(claim, None)
        slots = [self._slots[digest] for digest in claim.versions]
        spare = None
        if not claim.holds_host:
            if any(digest not in self._policy.host for digest in claim.versions):
                spare = self._take_spare()
            victims = self._policy.admit_to_host(claim.footprints, claim.idle_before)
            if victims is None:
                self._drop_spare(spare)
                self._block(claim)
                return
            claim.holds_host = True
            self._evict_from_host(victims)

        if missing := [slot for slot in slots if slot.host is None]:
            for slot in missing:
                spare = self._need_load(slot, claim, spare)
            self._drop_spare(spare)
            return

        demoted: list[Resident | None] = []
        if not claim.holds_device:
            victims = self._policy.admit_to_device(claim.footprints, claim.idle_before)
            if victims is None:
                self._block(claim)
                return
            claim.holds_device = True
            demoted = [self._demote(self._slots[victim]) for victim in victims]

        if absent := [slot for slot in slots if slot.resident is None]:
            self._need_promotion([slot for slot in absent if not slot.is_promoting], demoted)
            return

        claim.is_ready = True
        for slot in slots:
            del slot.waiting[claim]
        self._after_unlock.append(partial(claim.on_ready, claim, None))

    def _block(self, claim: Claim) -> None:
        if claim.priority is Priority.PREFETCH:  # it never waits: it stays as far as it got
            self._end(claim)
        elif self._check_fits(claim):
            self._blocked[claim] = None
            if not claim.holds_host:
                for prefetch in list(self._prefetches):
                    self._end(prefetch)

    def _why_waiting(self, claim: Claim) -> LorafleetError:
        if claim in self._blocked:
            tier = "device" if claim.holds_host else "host"
            return room_errors.stayed_full(claim.versions.values(), self._policy, tier)
        late = [v for digest, v in claim.versions.items() if not self._slots[digest].host]
        refs = ", ".join(version.ref for version in late or claim.versions.values())
        cause = next(filter(None, (self._slots[d].last_error() for d in claim.versions)), "")
        advice = f"the last try failed ({cause})" if cause else "try again, or allow more time"
        return DeadlineError(f"{refs} was still loading at the timeout; {advice}")

    def _fail(self, claim: Claim, error: LorafleetError) -> None:
        self._end(claim)
        self._after_unlock.append(partial(claim.on_ready, claim, error))

    def _end(self, claim: Claim) -> None:
        if claim.has_ended:
            return
        claim.has_ended = True
        self._blocked.pop(claim, None)
        self._prefetches.pop(claim, None)
        for digest, footprint in claim.footprints.items():
            slot = self._slots.get(digest)
            if slot is None or not (claim.is_ready or claim in slot.waiting):
                continue  # it was given up before it was made
            if not claim.is_ready:
                del slot.waiting[claim]
                self.on_change(digest)
            if claim.is_counted_as_pin:
                self._policy.unpin(digest, footprint)
            if slot.load and not slot.waiting:
                self._abandon_load(slot, slot.load)
            if claim.holds_host:
                self._let_go(slot, device=claim.holds_device)
            else:
                self._tidy(slot)

    # Loads and promotions. Each takes holds of its own, so it may outlive the claims that want it.

    def _need_load(self, slot: Slot, claim: Claim, spare: Spare | None) -> Spare | None:
        """Returns the spare, unless a new load took it."""
        if slot.load is None:
            slot.load, spare = Load(claim.versions[slot.digest], slot.failures, spare), None
            self._policy.host.hold(slot.digest)
        slot.load.is_wanted = True
        self._after_unlock.append(partial(self._loads.submit, slot.load, claim.priority))
        return spare

    def _abandon_load(self, slot: Slot, load: Load) -> None:
        load.is_wanted = False
        if self._loads.withdraw(load):
            slot.load = None
            self._drop_spare(load.spare)
            self._let_go(slot, device=False)

    def _load_started(self, load: Load) -> None:
        with self._lock:
            self.on_change(load.version.digest)
        self._janitor.wait()  # what was evicted for it must be gone before it takes new pages

    def _load_ended(self, load: Load, outcome: HostCopy | LorafleetError) -> None:
        with self._editing():
            slot = self._slots[load.version.digest]
            slot.load = None
            if isinstance(outcome, HostCopy):
                slot.host, slot.failures, slot.error = outcome, 0, ""
                if outcome.was_downloaded:
                    self._expect_another_miss(outcome.size)
            else:
                slot.failures, slot.error = load.failures, str(outcome)
            self._wake(slot, None if isinstance(outcome, HostCopy) else outcome)
            self._let_go(slot, device=False)

    def _need_promotion(self, slots: list[Slot], demoted: list[Resident | None]) -> None:
        for slot in slots:
            slot.is_promoting = True
            self._policy.host.hold(slot.digest)
            self._policy.device.hold(slot.digest)
        hosts = [(slot, slot.host) for slot in slots if slot.host]
        self._promoter.submit(self._promote, hosts, demoted)

    def _promote(self, hosts: list[tuple[Slot, HostCopy]], demoted: list[Resident | None]) -> None:
        if self._device.copies:
            demoted.clear()
        for slot, host in hosts:
            resident, error = None, None
            try:
                resident = Resident(
                    next(self._resident_ids), host, host.staged.promote(host.weights_file)
                )
            except LorafleetError as caught:
                error = type(caught)(*caught.args)
            except Exception:
                log.exception("promoting %s failed", slot.digest)
                error = LorafleetError("cannot put the adapter on the device; see the agent's log")
            with self._editing():
                slot.is_promoting = False
                if slot.host is host:  # else it was found damaged meanwhile
                    slot.resident, slot.error = resident, str(error or "")
                self._wake(slot, error)
                self._let_go(slot, device=True)
        if demoted:
            self._janitor.submit(demoted.clear)

    def _wake(self, slot: Slot, error: LorafleetError | None) -> None:
        self.on_change(slot.digest)
        for claim in sorted(slot.waiting, key=lambda claim: claim.priority):
            if not error:
                self._advance(claim)
            elif not claim.has_ended:
                self._fail(claim, error)

    # Letting go.

    def _let_go(self, slot: Slot, *, device: bool) -> None:
        now = time.monotonic()
        if device:
            self._policy.device.release(slot.digest, now)
        self._policy.host.release(slot.digest, now)
        self._room_changed = True
        if slot.is_doomed or slot.doubtful or slot.resident is None:
            self._tidy(slot)

    def _tidy(self, slot: Slot) -> None:
        """Give back the room of a slot that is doomed, or that has nothing to show for it."""
        digest, policy = slot.digest, self._policy
        if slot.host and slot.doubtful and not slot.leases:
            self._janitor.submit(partial(self._remove_folders, slot.doubtful))
            slot.doubtful = []
        if policy.device.is_idle(digest) and slot.resident is None:
            policy.device.remove(digest)
        if policy.host.is_idle(digest) and (slot.is_doomed or not (slot.host or slot.doubtful)):
            policy.remove(digest)
            self._drop_files(slot)
        if digest not in policy.host and not slot.waiting and (slot.is_doomed or not slot.error):
            self._slots.pop(digest, None)
            self.on_change(digest)

    def _evict_from_host(self, victims: list[str]) -> None:
        for victim in victims:
            slot = self._slots[victim]
            self._drop_files(slot)
            self._tidy(slot)

    def _demote(self, slot: Slot) -> Resident | None:
        resident, slot.resident = slot.resident, None
        if resident:
            self.on_demote(resident.id)
            self.on_change(slot.digest)
        return resident

    def _drop_files(self, slot: Slot) -> None:
        folders = [*slot.doubtful, *([slot.host.folder] if slot.host else [])]
        if folders:
            self._janitor.submit(partial(_free, slot.host, self._demote(slot)))
            self._janitor.submit(partial(self._remove_folders, folders))
            slot.host, slot.doubtful = None, []
            self.on_change(slot.digest)

    def _remove_folders(self, folders: list[Path]) -> None:
        for folder in folders:
            self._host.remove(folder)

    # Copies that cannot be trusted.

    def _inherit(self) -> None:
        """Count an earlier run's files. Each is verified when it is first asked for."""
        ledger = self._policy.host
        for digest, folder, size in self._host.inherited():
            if digest in ledger or ledger.used + size > ledger.budget:
                self._host.remove(folder)
            else:
                ledger.add(digest, size)
                self._slots[digest] = Slot(digest, doubtful=[folder])

    def _damage(self, digest: str) -> tuple[HostCopy | None, Resident | None]:
        """Those of a digest's copies that were written to, or removed, behind our back."""
        slot = self._slots.get(digest)
        host, resident = (slot.host, slot.resident) if slot else (None, None)
        return (
            host if host and not host.is_intact() else None,
            resident if resident and resident.weights.were_written() else None,
        )

    def _distrust(self, digest: str, host: HostCopy | None, resident: Resident | None) -> None:
        slot = self._slots.get(digest)
        if slot and host and slot.host is host:
            self._after_unlock.append(partial(log.warning, "%s changed; reloading it", host.folder))
            self._janitor.submit(partial(_free, host, self._demote(slot)))
            slot.host = None
            slot.doubtful.append(host.folder)
        elif slot and resident and slot.resident is resident:
            warning = "a caller wrote to the tensors of %s; making them again"
            self._after_unlock.append(partial(log.warning, warning, digest))
            self._janitor.submit(partial(_free, None, self._demote(slot)))

    # The spare: new pages are a large part of a miss's cost, so they are made ready beforehand.

    def _expect_another_miss(self, size: int) -> None:
        """One download says little about the next, so the first gets no spare."""
        if self._last_download_size and size >= _SMALLEST_SPARE:
            self._janitor.when_quiet(partial(self._make_spare, size))
        self._last_download_size = size

    def _make_spare(self, size: int) -> None:
        with self._editing():
            is_busy = self._is_closed or self._blocked or not self._loads.is_idle()
            if is_busy or SPARE in self._policy.host:
                return
            victims = self._policy.admit_spare(size)
            if victims is not None:
                self._evict_from_host(victims)
                self._janitor.submit(partial(self._fill_spare, size))

    def _fill_spare(self, size: int) -> None:
        if SPARE not in self._policy.host:
            return
        spare = self._downloader.make_spare(size)
        with self._lock:
            if SPARE in self._policy.host:
                self._spare = spare
            else:
                self._drop_spare(spare)

    def _take_spare(self) -> Spare | None:
        if SPARE in self._policy.host:
            self._policy.remove(SPARE)
        spare, self._spare = self._spare, None
        return spare

    def _drop_spare(self, spare: Spare | None) -> None:
        if spare:
            self._janitor.submit(partial(self._downloader.drop_spare, spare))


def _free(host: HostCopy | None, resident: Resident | None) -> None:
    """`resident` is passed so that its last reference, and the unmapping, fall to the janitor."""
    if host:
        host.staged.close()
