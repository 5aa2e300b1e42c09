"""The errors that lorafleet raises on purpose."""

from typing import ClassVar


class LorafleetError(Exception):
    """The base of every deliberate error. Its message says what went wrong and what to do."""

    #: The name of the gRPC status code that carries this error.
    code: ClassVar[str] = "INTERNAL"
    #: The `google.rpc.ErrorInfo` reason, from which clients raise the same class again.
    reason: ClassVar[str] = "INTERNAL"


class InvalidArgumentError(LorafleetError):
    """A name, ref, URI or other field is malformed."""

    code = reason = "INVALID_ARGUMENT"


class StrengthError(InvalidArgumentError):
    """A strength is outside the adapter's range, or a range makes no sense."""

    reason = "BAD_STRENGTH"


class UnusableFileError(InvalidArgumentError):
    """The files are not an adapter that can be applied exactly."""

    reason = "UNUSABLE_FILE"


class NotFoundError(LorafleetError):
    """No such adapter, version, alias or pin."""

    code = reason = "NOT_FOUND"


class SourceNotFoundError(NotFoundError):
    """There is nothing at a URI."""

    reason = "SOURCE_NOT_FOUND"


class AlreadyExistsError(LorafleetError):
    """A name is taken, in another letter case."""

    code = reason = "ALREADY_EXISTS"


class UnauthenticatedError(LorafleetError):
    """The registry needs a token, and got none, or one that is unknown, expired or revoked."""

    code = reason = "UNAUTHENTICATED"


class AccessDeniedError(LorafleetError):
    """Storage, or the registry's own rules, refused access."""

    code = "PERMISSION_DENIED"
    reason = "ACCESS_DENIED"


class PreconditionError(LorafleetError):
    """The request is well formed, but the present state does not allow it."""

    code = reason = "FAILED_PRECONDITION"


class RevokedError(PreconditionError):
    """The version was revoked, and is never served again."""

    reason = "REVOKED"


class LicenseError(PreconditionError):
    """The pool's licence policy forbids the version."""

    reason = "LICENSE_FORBIDDEN"


class IntegrityError(PreconditionError):
    """A version's object was overwritten or deleted after it was registered."""

    reason = "SOURCE_CHANGED"


class ModelMismatchError(PreconditionError):
    """An adapter's modules do not fit the base model."""

    reason = "MODEL_MISMATCH"


class UnsupportedError(PreconditionError):
    """The version requires a feature that an agent, a client or an engine lacks."""

    reason = "UNSUPPORTED_FEATURE"


class UnmetError(PreconditionError):
    """The workers cannot meet a pin, a drain or a rollout that was waited for."""

    reason = "UNMET"


class UnknownCallError(LorafleetError):
    """The registry or the agent is older than the call that was made."""

    reason = "UNIMPLEMENTED"


class ConflictError(LorafleetError):
    """Someone else changed it first. Read it again, then retry."""

    code = "ABORTED"
    reason = "CONFLICT"


class LogGapError(LorafleetError):
    """The event log does not hold what follows a revision, so it cannot be followed from there."""

    code = "OUT_OF_RANGE"
    reason = "LOG_GAP"


class NoRoomError(LorafleetError):
    """A memory budget, or the memory behind it, is too small."""

    code = "RESOURCE_EXHAUSTED"
    reason = "NO_ROOM"


class BusyError(LorafleetError):
    """Other calls or leases have all the room at this moment. A retry may work."""

    code = "RESOURCE_EXHAUSTED"
    reason = "BUSY"


class UnavailableError(LorafleetError):
    """The registry, its database, storage or the agent cannot be reached. A retry may work."""

    code = reason = "UNAVAILABLE"


class SwitchError(UnavailableError):
    """An engine failed to change its adapter, and nothing was generated."""

    reason = "SWITCH_FAILED"


class UnknownStateError(SwitchError):
    """An engine cannot be cleared of an adapter, and serves nothing until it can."""

    reason = "STATE_UNKNOWN"


class DeadlineError(LorafleetError, TimeoutError):
    """The caller's timeout passed first."""

    code = reason = "DEADLINE_EXCEEDED"
