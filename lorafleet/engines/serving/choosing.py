"""Reads which adapter the body of an OpenAI-style request selects."""

from collections.abc import Collection, Mapping

from lorafleet.engines.serving.loading import single_selection
from lorafleet.errors import InvalidArgumentError
from lorafleet.lease import Selection
from lorafleet.refs import quoted

_NAMING_KEYS = {"name", "lora_name", "adapter"}


def choose(
    model: str | None, lora: object, base_names: Collection[str], static_names: Collection[str]
) -> Selection | None:
    """The selection in a body's `model` and `lora`, or None for one of the engine's own models.

    `static_names` are the adapters that the engine was started with.
    """
    if not model or model in base_names:
        return single_selection(lora)
    if isinstance(lora, Mapping) and not lora.keys() & _NAMING_KEYS:
        lora = {**lora, "name": model}
    selection = single_selection(lora)
    if model in static_names:
        if selection:
            raise InvalidArgumentError(
                f"{quoted(model)} was loaded by the engine itself, and takes no 'lora' object; "
                "register it under another name to choose a strength"
            )
        return None
    if selection and selection.ref != model:
        raise InvalidArgumentError(
            f"'model' selects {quoted(model)} and 'lora' selects {quoted(selection.ref)}; "
            "name the same adapter in both, or the base model in 'model'"
        )
    return selection or Selection(model)
