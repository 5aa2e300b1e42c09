"""The values that say why a version is not on a worker, and how far an order has come."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from lorafleet.catalog import Pin

#: The seconds that a pin, a drain or a rollout is waited for, unless the caller says otherwise.
DEFAULT_WAIT = 300.0


class Verdict(StrEnum):
    RESIDENT = "resident"
    LOADING = "loading"
    FAILED = "failed"
    FORBIDDEN = "forbidden"
    #: Its shapes are not the base model's, or it is larger than the worker's whole budget.
    DOES_NOT_FIT = "does_not_fit"
    #: Pins hold the memory that it needs.
    NO_ROOM = "no_room"
    SILENT = "silent"
    #: Nothing asks for it there.
    ABSENT = "absent"
    REVOKED = "revoked"

    @property
    def words(self) -> str:
        return "forbidden by licence" if self is Verdict.FORBIDDEN else self.replace("_", " ")


class Phase(StrEnum):
    UNDER_WAY = "under_way"
    DONE = "done"
    #: It cannot be met as things stand.
    STUCK = "stuck"


@dataclass(frozen=True, slots=True)
class Standing:
    """Where one version stands on one worker, and why."""

    worker: str
    ref: str
    verdict: Verdict
    detail: str
    pinned: bool
    silent_since_time: datetime | None = None

    def __str__(self) -> str:
        return f"{self.worker}: {self.verdict.words}: {self.detail}"


@dataclass(frozen=True, slots=True)
class Progress:
    """The state of a pin, a drain or a rollout."""

    phase: Phase
    summary: str
    #: The workers that it waits for, or that cannot help. 100 at most.
    obstacles: tuple[Standing, ...] = ()


@dataclass(frozen=True, slots=True)
class PinProgress:
    pin: Pin
    progress: Progress


@dataclass(frozen=True, slots=True)
class Explanation:
    """A version's standing on each worker, and the progress of each pin that names it."""

    ref: str
    workers: tuple[Standing, ...]
    pins: tuple[PinProgress, ...]
