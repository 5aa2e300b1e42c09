"""What the registry records about a token. The secret itself is never part of it."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum


class Role(StrEnum):
    #: Reads the catalog and the fleet, resolves refs and routes. Never sees a storage location.
    READER = "reader"
    #: Also sees locations, changes the catalog, and pins.
    PUBLISHER = "publisher"
    #: Stands for the workers of one pool, and can do nothing else.
    AGENT = "agent"
    #: A publisher who also manages workers, licence terms, the store and tokens.
    ADMIN = "admin"


@dataclass(frozen=True, slots=True)
class Token:
    #: What the audit trail calls its holder. It is never used for a second token.
    name: str
    role: Role
    #: Such as `team-a/`, in lower case: the only names that it can see. Empty means all.
    prefix: str
    #: The pool that an agent's token speaks for. Empty for every other role.
    pool: str
    create_time: datetime
    expire_time: datetime | None = None
    revoke_time: datetime | None = None
