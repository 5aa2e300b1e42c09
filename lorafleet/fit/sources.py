"""Opens the checkpoint that an operator means by an id, a path or a URI."""

import os
import re
from contextlib import suppress
from pathlib import Path

from lorafleet.errors import SourceNotFoundError
from lorafleet.fit.checkpoint import Checkpoint
from lorafleet.storage import Location, Scheme, Storage, parse_location

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w./-]*))?", re.ASCII)


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    storage, location = Storage(), _locate(source)
    if location.scheme is not Scheme.HF:
        return Checkpoint(storage, location)
    # The cache may hold only the config and the tokenizer, or only some of the shards.
    with suppress(SourceNotFoundError):
        return Checkpoint(storage, _in_hub_cache(location))
    if _is_offline():
        raise SourceNotFoundError(
            f"the Hugging Face cache lacks the safetensors weights of {location.root}, and offline "
            "mode is on; download the model, give its folder, or unset HF_HUB_OFFLINE"
        )
    return Checkpoint(storage, storage.pin(location))


def _locate(source: str | os.PathLike[str]) -> Location:
    text = os.fspath(source)
    # As in transformers, a folder that exists wins over an id of the same spelling.
    is_path = not isinstance(source, str) or text.startswith((".", "~")) or os.path.exists(text)
    if is_path and "://" not in text:
        return parse_location(os.path.abspath(os.path.expanduser(text)))
    if (hub_id := _HUB_ID.fullmatch(text)) and ".." not in text:
        return Location(Scheme.HF, hub_id[1], "", hub_id[2] or "")
    return parse_location(text)


def _in_hub_cache(location: Location) -> Location:
    repository = _hub_cache() / f"models--{location.root.replace('/', '--')}"
    commit = location.revision or "main"
    with suppress(OSError):
        commit = (repository / "refs" / commit).read_text().strip()
    return parse_location(os.path.abspath(repository / "snapshots" / commit / location.key))


def _hub_cache() -> Path:
    setting = os.environ.get
    home = setting("HF_HOME") or Path(setting("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(cache)).expanduser()


def _is_offline() -> bool:
    setting = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")
    return setting.upper() in ("1", "ON", "YES", "TRUE")
