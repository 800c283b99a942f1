"""The names under which PEFT's `save_pretrained` stores an adapter. PEFT itself is not imported."""

from __future__ import annotations

from collections.abc import Collection

from torch.nn import Module, ModuleDict, ParameterDict


def adapter_keys(model: Module, keys: Collection[str]) -> dict[str, str]:
    """The keys of the model's active adapter, by the names that they have in an adapter's file.

    A file leaves the adapter's name out, so that it can be loaded under another.
    """
    if (adapter := _active_adapter(model)) is None:
        return {}
    holders = {
        path
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, ModuleDict | ParameterDict) or type(module).__name__ == "BufferDict"
    }
    found = {}
    for key in keys:
        holder, separator, rest = f"{key}.".rpartition(f".{adapter}.")
        if separator and holder in holders:
            found[_saved_name(holder, rest.removesuffix("."))] = key
    return found


def _active_adapter(model: Module) -> str | None:
    for module in model.modules():
        if isinstance(configs := getattr(module, "peft_config", None), dict) and configs:
            if len(configs) == 1:
                return str(next(iter(configs)))
            active = module.active_adapters
            names = active() if callable(active) else active  # a method, in Transformers
            return str(names[0]) if isinstance(names, list) and len(names) == 1 else None
    return None


def _saved_name(holder: str, rest: str) -> str:
    parent, _, kind = holder.rpartition(".")
    if (kind, rest) == ("prompt_encoder", "embedding.weight"):
        steps = [parent, "prompt_embeddings"]
    elif kind == "modules_to_save":  # a trained copy of a layer, saved under the layer's name
        steps = [parent, rest]
    else:
        steps = [holder, "" if kind == "lora_magnitude_vector" else rest]
    return ".".join(filter(None, steps))
