"""The dialect of diffusers: `unet.M.lora_A.weight`, with the scale in the header if anywhere."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lorafleet.errors import UnusableFileError
from lorafleet.formats import lora_config
from lorafleet.formats.header import Header
from lorafleet.formats.pairs import DOWN_UP, LORA_A_B, SCALARS, Pair, Spelling, pair_up
from lorafleet.formats.reading import Reading, Scale
from lorafleet.formats.strict_json import parse_object
from lorafleet.manifest import CONFIG_FILE
from lorafleet.refs import quoted

DIALECT = "diffusers"
METADATA_KEY = "lora_adapter_metadata"
COMPONENT = re.compile(r"(unet|transformer|text_encoder)(_[0-9])?\.")

_SPELLING: Spelling = {
    **LORA_A_B, **DOWN_UP, **SCALARS,
    ".lora_A": "a", ".lora_B": "b",
    ".lora.down.weight": "a", ".lora.up.weight": "b",
    ".lora_linear_layer.down.weight": "a", ".lora_linear_layer.up.weight": "b",
    "_lora.down.weight": "a", "_lora.up.weight": "b",
}  # fmt: skip
_TEXT_PROJECTIONS = {"to_q": "q_proj", "to_k": "k_proj", "to_v": "v_proj", "to_out": "out_proj"}


def read(header: Header, config: Mapping[str, Any] | None, alpha: float | None) -> Reading:
    if METADATA_KEY in header.metadata:
        return _read_with_metadata(header, alpha)
    if config is not None:
        lora_config.check_options(config, header.tensors)
    pairs = _pairs(header)
    if config is not None:
        note = f"the scale comes from {CONFIG_FILE}, which diffusers itself would not read"
        scales: dict[str, Scale] = {}
        for prefix, group in _by_component(pairs).items():
            scales |= lora_config.scales(config, group, alpha, prefix=prefix)
        return Reading(DIALECT, header, pairs, scales, notes=(note,))
    return Reading(DIALECT, header, pairs, header_alpha_scales(header, pairs, alpha))


def header_alpha_scales(
    header: Header, pairs: Sequence[Pair], alpha: float | None
) -> dict[str, Scale]:
    """The scales that a bare `alpha` in the metadata gives to modules without their own."""
    key = next((key for key in ("alpha", "lora_alpha") if key in header.metadata), None)
    if key is None or alpha is not None:
        return {}
    try:
        stated = lora_config.number(f"the header's {key}", float(header.metadata[key]))
    except ValueError:
        raise UnusableFileError(
            f"the header's {key} is {quoted(header.metadata[key])}, not a number; give `alpha`"
        ) from None
    return {pair.name: Scale(stated, pair.rank) for pair in pairs if not pair.alpha_key}


def _read_with_metadata(header: Header, alpha: float | None) -> Reading:
    options = parse_object(header.metadata[METADATA_KEY], f"the header's {METADATA_KEY}")
    # A pipeline prefixes each option with its component; a single model prefixes nothing.
    configs: dict[str, dict[str, Any]] = {}
    for key, value in options.items():
        component, dot, option = key.rpartition(".")
        configs.setdefault(component + dot, {})[option] = value
    for config in configs.values():
        lora_config.check_options(config, header.tensors)
    pairs = _pairs(header)
    scales: dict[str, Scale] = {}
    for component, group in _by_component(pairs, [*configs]).items():
        if found := configs.get(component) or configs.get(""):
            scales |= lora_config.scales(found, group, alpha, prefix=component)
    return Reading(DIALECT, header, pairs, scales)


def _by_component(pairs: Sequence[Pair], named: Sequence[str] = ()) -> dict[str, list[Pair]]:
    groups: dict[str, list[Pair]] = {}
    for pair in pairs:
        first = pair.name.partition(".")[0] + "."
        known = first in named or COMPONENT.fullmatch(first)
        groups.setdefault(first if known else "", []).append(pair)
    return groups


def _pairs(header: Header) -> list[Pair]:
    pairs = [_renamed(pair) for pair in pair_up(header.tensors.values(), _SPELLING)]
    if len({pair.name for pair in pairs}) < len(pairs):
        raise UnusableFileError(
            "the file adapts a module twice, under an old and a new key; save one adapter in a file"
        )
    return pairs


def _renamed(pair: Pair) -> Pair:
    """Name a module saved by the old attention processors as it is named today."""
    if not pair.a.key.endswith("_lora.down.weight"):
        return pair
    parent, _, projection = pair.name.rpartition(".")
    if parent.startswith("text_encoder"):
        projection = _TEXT_PROJECTIONS.get(projection, projection)
    elif projection == "to_out":
        projection = "to_out.0"
    return replace(pair, name=f"{parent.removesuffix('.processor')}.{projection}")
