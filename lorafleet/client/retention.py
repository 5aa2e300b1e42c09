"""The client's calls that delete versions and aliases."""

from datetime import timedelta

from google.protobuf.duration_pb2 import Duration

from lorafleet.catalog import Adapter, Pruned, RetentionChange
from lorafleet.client.connection import Connection
from lorafleet.errors import InvalidArgumentError
from lorafleet.text import parse_duration
from lorafleet.v1 import registry_pb2 as pb
from lorafleet.wire.catalog import decode_adapter
from lorafleet.wire.codec import codec

#: A page of a prune waits for the workers, perhaps many times.
_PRUNE_TIMEOUT = 600.0

_decode_change = codec(RetentionChange, pb.SetRetentionResponse)[1]
_decode_pruned = codec(Pruned, pb.Pruned)[1]


class RetentionCalls(Connection):
    """A length of time in these methods is a `timedelta`, seconds, or a string such as `30d`."""

    def delete_version(self, ref: str, *, validate_only: bool = False) -> None:
        """Delete a version that no alias, pin, rollout or split names, with its stored copy."""
        request = pb.DeleteVersionRequest(ref=ref, validate_only=validate_only)
        self._call(self._stub.DeleteVersion, request)

    def delete_alias(
        self, name: str, alias: str, *, expected_version: int | None = None
    ) -> Adapter:
        """Remove an alias; with `expected_version`, only if it is there now. The version stays."""
        request = pb.DeleteAliasRequest(name=name, alias=alias, expected_version=expected_version)
        return decode_adapter(self._call(self._stub.DeleteAlias, request).adapter)

    def set_retention(
        self,
        name: str,
        *,
        keep_last: int = 0,
        keep_best: int = 0,
        best_by: str = "",
        keep_used_within: timedelta | float | str | None = None,
        validate_only: bool = False,
    ) -> RetentionChange:
        """Replace the rule by which the registry deletes an adapter's versions.

        It keeps the last ones, those with the highest number under the metadata key `best_by`, and
        those used lately (by default, within ten minutes). A call with none of these turns it off.
        A minus before the key, as in `-eval_loss`, keeps the lowest numbers.
        """
        request = pb.SetRetentionRequest(
            name=name,
            keep_last=keep_last,
            keep_best=keep_best,
            best_by=best_by,
            keep_used_within=None if keep_used_within is None else _duration(keep_used_within),
            validate_only=validate_only,
        )
        return _decode_change(self._call(self._stub.SetRetention, request))

    def prune_versions(
        self, unused_for: timedelta | float | str, *, name: str = "", validate_only: bool = False
    ) -> list[Pruned]:
        """Delete the versions that retention could delete, and that were unused for this long.

        Returns the adapters that lost versions, that are wholly unused, or that have a warning.
        """
        request = pb.PruneVersionsRequest(
            unused_for=_duration(unused_for), name=name, validate_only=validate_only
        )
        pages = self._pages(self._stub.PruneVersions, request, max(self._timeout, _PRUNE_TIMEOUT))
        return [_decode_pruned(adapter) for page in pages for adapter in page.adapters]


def _duration(length: timedelta | float | str) -> Duration:
    message = Duration()
    if isinstance(length, str):
        length = parse_duration(length)
    try:
        message.FromTimedelta(length if isinstance(length, timedelta) else timedelta(0, length))
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgumentError(
            f"{length!r:.40} is not a length of time; give a timedelta, seconds, or such as '30d'"
        ) from None
    return message
