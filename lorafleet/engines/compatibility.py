"""Checks that an installed engine is one that an integration was written for."""

import re
import warnings
from importlib import import_module
from typing import Any

from lorafleet.errors import PreconditionError


class Supported:
    """The releases of an engine, as major and minor, that an integration was checked against."""

    def __init__(self, engine: str, oldest: str, newest: str) -> None:
        self.engine = engine
        self._oldest, self._newest = release(oldest), release(newest)
        span = oldest if oldest == newest else f"{oldest} to {newest}"
        self._advice = f"lorafleet supports {engine} {span}"

    def check(self, version: str) -> None:
        """Warn if the installed version is not one of them."""
        if not self._oldest <= release(version) <= self._newest:
            warnings.warn(
                f"{self._advice}, and this is {version}; compare an adapter's results with "
                "its trainer's before you rely on them",
                stacklevel=2,
            )

    def hook(self, owner: object, path: str) -> Any:
        """The attribute at a dotted path of an object, or of the module that a string names.

        For what the engine does not promise to keep. Its absence is a `PreconditionError`.
        """
        try:
            found = import_module(owner) if isinstance(owner, str) else owner
            for name in path.split("."):
                found = getattr(found, name)
        except (ImportError, AttributeError) as error:
            label = owner if isinstance(owner, str) else type(owner).__name__
            raise PreconditionError(
                f"lorafleet needs {self.engine}'s {label}.{path}, which is missing ({error}); "
                f"{self._advice}, so install such a version"
            ) from error
        return found


def release(version: str) -> tuple[int, ...]:
    """A version's major and minor numbers."""
    return tuple(map(int, re.findall(r"[0-9]+", version)[:2]))
