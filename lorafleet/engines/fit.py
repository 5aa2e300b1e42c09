"""Remembers how each version's modules map onto the layers that a runtime has hooked."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from torch import nn

from lorafleet.fit.copies import check_copies
from lorafleet.fit.layers import Layer
from lorafleet.fit.live import LiveModel
from lorafleet.fit.matching import Matcher, module_shapes
from lorafleet.lease import Lease
from lorafleet.manifest import WEIGHTS_FILE

_REMEMBERED_FITS = 16384
_UNHOOKED = Layer(
    "a new layer",
    obstacle="was put into the model after the LoraRuntime was made, so it needs a new runtime",
)


class Fits:
    """Checks each digest against the model once. It has no lock: at worst, two threads do."""

    def __init__(self, model: object, parts: Mapping[str, nn.Module]) -> None:
        """`parts` are the model, or a pipeline's models, by the prefix of their layers' names."""
        self._parts = parts
        self._live = LiveModel(model)
        self.targets = self._live.targets
        self._matcher = Matcher(self._live.architecture)
        self._renames: OrderedDict[str, Mapping[str, str]] = OrderedDict()

    def renames(self, lease: Lease) -> Mapping[str, str]:
        """The lease's name for each layer that it spells otherwise, or `ModelMismatchError`."""
        renames = self._renames.get(lease.digest)
        if renames is None:
            renames = self._renames[lease.digest] = self._check(lease)
            if len(self._renames) > _REMEMBERED_FITS:
                self._renames.popitem(last=False)
        return renames

    def _check(self, lease: Lease) -> Mapping[str, str]:
        adapter = f"{lease.name}:{lease.version}"
        layout = lease.layout
        layers = self._present_matcher().match(module_shapes(layout), layout.dialect, adapter)
        if copies := layout.base_copies:
            check_copies(copies, lease.path / WEIGHTS_FILE, layers, self._live.compare, adapter)
        return _shared(tuple((layer, name) for name, layer in layers.items() if layer != name))

    def _present_matcher(self) -> Matcher:
        """The matcher, less any layer that has been replaced or removed since it was made."""
        known = self._live.architecture
        layers = {"": known.layers[""]}
        for prefix, part in self._parts.items():
            for name, layer in part.named_modules(prefix=prefix.removesuffix(".")):
                is_hooked = name in self.targets and self.targets[name].layer is layer
                layers[name] = known.layers[name] if is_hooked else _UNHOOKED
        return self._matcher if layers == known.layers else Matcher(replace(known, layers=layers))


@lru_cache(maxsize=64)
def _shared(renames: tuple[tuple[str, str], ...]) -> Mapping[str, str]:
    # Thousands of adapters come from a few recipes, and need not keep a table each.
    return dict(renames)
