"""The values that describe adapters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from lorafleet.catalog.strength import StrengthRange
from lorafleet.text import format_duration, pluralize

DEFAULT_KEEP_USED_WITHIN = timedelta(minutes=10)


@dataclass(frozen=True, slots=True)
class Version:
    """One set of weights. Its number, files and digest never change."""

    name: str
    number: int
    digest: str
    weights_sha256: str
    size_bytes: int
    device_bytes: int
    rank: int
    license: str
    base_model: str
    source_url: str
    uri: str
    alpha: float | None
    revoked_reason: str | None
    create_time: datetime
    #: What an agent and an engine must understand to serve it. Empty for plain LoRA.
    required_features: tuple[str, ...] = ()
    #: The part of a pipeline that its registration named.
    component: str = ""
    #: The corrections that it lacks, because an earlier release registered it.
    misreadings: tuple[str, ...] = ()
    #: What its publisher recorded about it, such as a training step or a reward.
    metadata: Mapping[str, str] = field(default_factory=dict, hash=False)
    #: When a worker last leased it. None if no use is on record. Only queries fill it in.
    last_use_time: datetime | None = field(default=None, compare=False)

    @property
    def ref(self) -> str:
        return f"{self.name}:{self.number}"


@dataclass(frozen=True, slots=True, order=True)
class Pin:
    """A lasting order to keep a ref on some workers' devices. An empty field matches any."""

    ref: str
    worker: str = ""
    pool: str = ""
    #: If this is not 0, the pin applies to only this many of those workers.
    copies: int = 0
    #: The workers that the registry chose for the copies, the earliest first.
    placed: tuple[str, ...] = ()
    #: The revision at which it was first made. Repinning and alias moves keep it.
    create_revision: int = field(default=0, compare=False)

    @property
    def seniority(self) -> tuple[int, str]:
        """Sorts the oldest pin first. Pins from before revisions were stored go by name."""
        return self.create_revision, self.ref

    def covers(self, worker: str, pool: str) -> bool:
        """Whether the pin's filters match the worker, be it chosen for a copy or not."""
        return self.worker in ("", worker) and self.pool in ("", pool)

    def applies_to(self, worker: str, pool: str) -> bool:
        return self.covers(worker, pool) and (not self.copies or worker in self.placed)

    def has_target_of(self, other: "Pin") -> bool:
        """An adapter has one pin at most for each ref, worker and pool."""
        return (self.ref, self.worker, self.pool) == (other.ref, other.worker, other.pool)

    def __str__(self) -> str:
        workers = f"worker {self.worker}" if self.worker else "every worker"
        if self.copies:
            workers = pluralize(self.copies, "worker")
        return f"{self.ref} on {workers}" + (f" of pool {self.pool}" if self.pool else "")


@dataclass(frozen=True, slots=True)
class Rollout:
    """An alias move in preparation: workers that hold the old version load the new one too."""

    id: str
    alias: str
    from_version: int
    to_version: int
    #: When workers release the new version, in case the replica that runs the rollout has died.
    expire_time: datetime


@dataclass(frozen=True, slots=True)
class Split:
    """How gateways share an alias's requests among versions, its own among them."""

    alias: str
    #: The weights in effect, by version number. Empty until the split first takes effect.
    weights: Mapping[int, int] = field(default_factory=dict, hash=False)
    #: The weights that replace those once their versions are warm. Empty if none are waiting.
    pending: Mapping[int, int] = field(default_factory=dict, hash=False)
    #: The pending versions that are yet to be warmed, in that order.
    cold_versions: tuple[int, ...] = ()
    #: When the pending weights are given up, unless they have taken effect.
    expire_time: datetime | None = None
    #: The revision at which the alias was split. Changes of its weights keep it.
    create_revision: int = field(default=0, compare=False)

    @property
    def versions(self) -> list[int]:
        """The numbers of the versions in effect or pending."""
        return sorted({*self.weights, *self.pending})

    @property
    def wanted(self) -> Mapping[int, int]:
        """The weights that were last asked for."""
        return self.pending or self.weights

    def __str__(self) -> str:
        parts = [format_weights(self.weights)] if self.weights else []
        if self.pending:
            parts.append(f"{format_weights(self.pending)} once warm")
        return f"{self.alias}: {', then '.join(parts)}"


def format_weights(weights: Mapping[int, int]) -> str:
    """Write weights as the command line takes them: `3=90 4=10`."""
    return " ".join(f"{number}={weight}" for number, weight in sorted(weights.items()))


@dataclass(frozen=True, slots=True)
class Retention:
    """Which of an adapter's versions to keep. The registry deletes the rest by itself."""

    keep_last: int = 0
    keep_best: int = 0
    #: The metadata key that ranks versions. The highest number wins, or the lowest after a minus.
    best_by: str = ""
    keep_used_within: timedelta = DEFAULT_KEEP_USED_WITHIN

    def __str__(self) -> str:
        parts = [f"the last {self.keep_last:,}"] if self.keep_last else []
        if self.keep_best:
            parts.append(f"the best {self.keep_best:,} by {self.best_by}")
        used = f"what was used within {format_duration(self.keep_used_within)}"
        return f"{', '.join(parts)} and {used}" if parts else used


@dataclass(frozen=True, slots=True)
class Expiry:
    """A notice that versions are about to be deleted, unless a worker says that it uses them."""

    versions: frozenset[int]
    create_time: datetime


@dataclass(frozen=True, slots=True)
class Adapter:
    """A name with a strength range. Its versions hold the weights."""

    name: str
    description: str
    labels: Mapping[str, str]
    default_strength: float
    min_strength: float
    max_strength: float
    aliases: Mapping[str, int]
    latest: Version | None
    pins: tuple[Pin, ...]
    etag: str
    create_time: datetime
    update_time: datetime
    rollout: Rollout | None = None
    #: The highest number that a version has had. A missing version up to this one was deleted.
    last_number: int = 0
    retention: Retention | None = None
    expiry: Expiry | None = None
    splits: tuple[Split, ...] = ()

    @property
    def strengths(self) -> StrengthRange:
        return StrengthRange(self.min_strength, self.default_strength, self.max_strength)

    def split_of(self, alias: str) -> Split | None:
        for split in self.splits:
            if split.alias == alias:
                return split
        return None


@dataclass(frozen=True, slots=True)
class Registration:
    """The outcome of registering files. `created` is False if the content was known."""

    adapter: Adapter
    version: Version
    warnings: tuple[str, ...]
    created: bool


@dataclass(frozen=True, slots=True)
class Correction:
    """The outcome of correcting a version's record."""

    version: Version
    warnings: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class RetentionChange:
    """The outcome of setting an adapter's retention."""

    adapter: Adapter
    #: The numbers of the versions that the rule lets go now, by the workers' last reports.
    deletable: tuple[int, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Pruned:
    """What a prune did to one adapter, or would do."""

    name: str
    #: The numbers of the versions that it deleted.
    deleted: tuple[int, ...]
    #: None of its versions was used in that time. Only `delete` removes an adapter.
    wholly_unused: bool
    warnings: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Resolution:
    """The version and strength that a request would get."""

    name: str
    version: int
    digest: str
    strength: float
    license: str
    #: The licence of its base model, which binds it too; empty unless one is recorded.
    base_license: str


@dataclass(frozen=True, slots=True)
class StoredCopy:
    """An adapter's files in the registry's store. The URI and the size are its weights file's."""

    uri: str
    digest: str
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Event:
    """One write to the catalog."""

    revision: int
    kind: str
    name: str
    actor: str
    details: Mapping[str, str]
    create_time: datetime


@dataclass(frozen=True, slots=True)
class Quota:
    """What the adapters under a prefix may take, and what they do take. None means no limit.

    Both count the weights files' sizes, and each digest once.
    """

    prefix: str
    max_stored_bytes: int | None
    max_pinned_bytes: int | None
    #: The versions whose files are in the registry's store.
    stored_bytes: int
    #: The versions that are pinned, on however many workers.
    pinned_bytes: int
