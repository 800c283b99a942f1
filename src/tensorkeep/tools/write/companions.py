"""The files beside a Hugging Face model's weights, which `from_pretrained` needs too."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from tensorkeep.errors import CorruptError, UsageError, listing
from tensorkeep.files import places
from tensorkeep.files.folders import Folder

_CONFIG = "config.json"
_CONFIGS = (_CONFIG, "adapter_config.json")
# Settings, vocabularies, chat templates, custom code and the model card. Weights never look so.
_COMPANION = re.compile(
    r"[^.].*\.(json|txt|model|spm|tiktoken|codes|jinja|py|md)(\.v\d+)?|LICENSE|NOTICE"
)
_NOT_OF_THE_MODEL = re.compile(r".*\.index(\.\w+)?\.json|trainer_state\.json|zero_to_fp32\.py")
_DTYPE_KEYS = ("dtype", "torch_dtype")  # the second is its name before transformers 4.56


def read_companions(folder: Folder, dtype: str | None) -> dict[str, bytes]:
    """Their contents by name, with the config's dtype changed to `dtype` if that is given."""
    names = folder.names()
    if not any(name in names for name in _CONFIGS):
        return {}
    wanted = (n for n in names if _COMPANION.fullmatch(n) and not _NOT_OF_THE_MODEL.fullmatch(n))
    found = {name: _content(folder, name) for name in wanted}
    if dtype and _CONFIG in found:
        found[_CONFIG] = _with_dtype(found[_CONFIG], dtype, folder)
    return found


def changed_by(companions: dict[str, bytes], folder: Folder | None, force: bool) -> list[str]:
    """The names of those that `folder` lacks or has otherwise. Only `force` may replace one."""
    old = {n: _content(folder, n) for n in folder.names() if n in companions} if folder else {}
    names = [name for name, content in companions.items() if old.get(name) != content]
    if folder and not force and (clashes := [name for name in names if name in old]):
        cause = f"it already holds another {listing(clashes, 3)}"
        raise UsageError(
            cause, "Choose another place, or let --force replace that", file=folder.name
        )
    return names


def write_companion(folder: str, name: str, content: bytes) -> None:
    with places.open_sink(places.child(folder, name)) as sink:
        sink.write(memoryview(content))


def _content(folder: Folder, name: str) -> bytes:
    with closing(folder.open(name)) as source:
        return source.read(0, source.size)


def _with_dtype(content: bytes, dtype: str, folder: Folder) -> bytes:
    try:
        config = dict(json.loads(content))
    except (ValueError, TypeError, RecursionError) as error:
        cause = f"its {_CONFIG} is damaged ({error})"
        raise CorruptError(
            cause, "Mend it, or convert the weights' file alone", file=folder.name
        ) from None
    if not any(config.get(key) for key in _DTYPE_KEYS):
        config.update(dict.fromkeys(_DTYPE_KEYS, dtype))
    for each in _configs(config):
        each.update((key, dtype) for key in _DTYPE_KEYS if isinstance(each.get(key), str))
    return json.dumps(config, indent=2).encode() + b"\n"


def _configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """With those of a model's parts. The dtype of a quantizer's settings means something else."""
    yield config
    for name, part in config.items():
        if (
            isinstance(part, dict)
            and "quant" not in name
            and (name.endswith("_config") or "model_type" in part)
        ):
            yield from _configs(part)
