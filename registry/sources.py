"""Which locations the registry may read for its callers."""

import os
from collections.abc import Sequence

from lorafleet.errors import AccessDeniedError
from lorafleet.storage import Location, parse_location


class SourceRules:
    """With a list, only what it names may be read. Without one, anything remote may be.

    A caller on another machine must not get to probe the registry's disk, so local paths also
    need either the list or a registry that listens on loopback only.
    """

    def __init__(self, allowed: Sequence[str], loopback_only: bool) -> None:
        self._allowed = [_as_folder(parse_location(source)) for source in allowed]
        self._loopback_only = loopback_only

    def permit(self, location: Location) -> None:
        if self._allowed:
            if not _as_folder(location).startswith(tuple(self._allowed)):
                raise AccessDeniedError(
                    f"the registry may not read {location}; "
                    "use a source that its --allow-source options name"
                )
        elif location.is_local and not self._loopback_only:
            raise AccessDeniedError(
                "this registry listens beyond loopback, so it reads no local path; "
                "use an s3:// URI, or start it with --allow-source FOLDER"
            )


def _as_folder(location: Location) -> str:
    """With links followed, and a closing slash, so that `a/1` does not cover `a/10`."""
    text = os.path.realpath(str(location)) if location.is_local else str(location)
    return text.rstrip("/") + "/"
