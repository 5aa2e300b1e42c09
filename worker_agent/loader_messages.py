"""What an agent and its loader processes say to each other."""

from dataclasses import dataclass, field
from enum import Enum, auto

from lorafleet.hashing import Chunks


@dataclass(frozen=True, slots=True)
class Prepare:
    """Get a file's pages ready until the next command comes. It has no reply."""

    path: str
    size: int


@dataclass(frozen=True, slots=True)
class Read:
    """Read an object into an existing file, and verify it."""

    uri: str
    path: str
    chunks: Chunks
    s3_settings: dict[str, str] | None = field(repr=False)


class Outcome(Enum):
    PROGRESS = auto()
    VERIFIED = auto()
    #: The loader ends after each of these, since reads may still be writing to the file.
    MISMATCH = auto()
    NO_SPACE = auto()
    UNREADABLE = auto()


@dataclass(frozen=True, slots=True)
class Reply:
    outcome: Outcome
    detail: str = ""
