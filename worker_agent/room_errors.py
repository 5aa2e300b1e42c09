"""The words for a set of versions that does not fit."""

from collections.abc import Collection

from lorafleet.catalog import Version
from lorafleet.errors import NoRoomError
from lorafleet.footprints import Footprint, footprint
from lorafleet.sizes import format_size
from lorafleet.worker_agent.policy import CachePolicy


def never_fits(
    versions: Collection[Version], policy: CachePolicy, leaving: Footprint
) -> NoRoomError:
    unpinned = (footprint(v) for v in versions if not policy.is_pinned(v.digest))
    total = sum(unpinned, policy.pinned + leaving)
    tier = "device" if total.device > policy.budget.device else "host"
    message = _needs(versions, policy, tier)
    advice = f"raise --{tier}-memory"
    if pinned := getattr(policy.pinned, tier):
        message += f", of which pins hold {format_size(pinned)}"
        advice += " or unpin something"
    if kept := getattr(leaving, tier):
        message += f", and pins must leave {format_size(kept)} for other requests"
        advice += ", or lower --unpinned-memory"
    return NoRoomError(f"{message}; {advice}")


def stayed_full(versions: Collection[Version], policy: CachePolicy, tier: str) -> NoRoomError:
    held = format_size(getattr(policy, tier).held)
    return NoRoomError(
        f"{_needs(versions, policy, tier)}, and leases, pins and loads still held {held} of it "
        f"at the timeout; release leases sooner, or raise --{tier}-memory"
    )


def _needs(versions: Collection[Version], policy: CachePolicy, tier: str) -> str:
    sizes = {version.ref: getattr(footprint(version), tier) for version in versions}
    subject = f"{next(iter(sizes))} needs"
    if len(sizes) > 1:
        subject = (
            " + ".join(f"{ref} ({format_size(size)})" for ref, size in sizes.items()) + " need"
        )
    return (
        f"{subject} {format_size(sum(sizes.values()))} of {tier} memory, "
        f"but the budget is {format_size(getattr(policy.budget, tier))}"
    )
