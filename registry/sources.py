"""Which locations the registry may read for its callers."""

from collections.abc import Sequence

from lorafleet.errors import AccessDeniedError
from lorafleet.storage import Location, parse_location
from lorafleet.storage.local import without_links


class SourceRules:
    """With a list, only what it names may be read. Without one, anything remote may be.

    A caller on another machine must not get to probe the registry's disk, so local paths also
    need either the list or a registry that listens on loopback only.
    """

    def __init__(self, allowed: Sequence[str], loopback_only: bool) -> None:
        self._allowed = [without_links(parse_location(source)) for source in allowed]
        self._loopback_only = loopback_only

    def permit(self, location: Location) -> None:
        if self._allowed:
            real = without_links(location)
            if not any(_covers(allowed, real) for allowed in self._allowed):
                raise AccessDeniedError(
                    f"the registry may not read {location}; "
                    "use a source that its --allow-source options name"
                )
        elif location.is_local and not self._loopback_only:
            raise AccessDeniedError(
                "this registry listens beyond loopback, so it reads no local path; "
                "use `lorafleet push` or an s3:// URI, or start it with --allow-source FOLDER"
            )


def _covers(allowed: Location, location: Location) -> bool:
    return location.is_within(allowed) and allowed.revision in ("", location.revision)
