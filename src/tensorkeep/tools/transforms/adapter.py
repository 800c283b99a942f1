"""What a PEFT adapter means: its config, and its tensors as changes to named weights."""

from __future__ import annotations

import math
import re
import struct
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.core.tensors.views import AnyTensor, Tensor
from tensorkeep.errors import CorruptError, MismatchError, UsageError, listing
from tensorkeep.values.lora import Update

ADAPTER_CONFIG = "adapter_config.json"
_USE_PEFT = "Merge it with PEFT's merge_and_unload"
_IMPLEMENTED = {
    *("peft_type", "task_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("use_dora", "fan_in_fan_out", "modules_to_save", "lora_bias", "init_lora_weights"),
}
# These steer only training, or choose the tensors that the file has. Any other must be unset.
_NO_PART_IN_A_MERGE = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "lora_dropout"),
    *("megatron_core", "qalora_group_size", "runtime_config", "merge_weights", "eva_config"),
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_PART = re.compile(r"(.+)\.lora_(?:(embedding_[AB]|[AB]|magnitude_vector)(?:\.weight)?|(B\.bias))")
_WRAPPER = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save)\.")
_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")  # GPT-2 and its kin store these transposed
_ONE = Tensor.contiguous(MemoryStorage(memoryview(struct.pack("<f", 1))), DTYPES["float32"], (1,))


class Adapter:
    """Names are those of the model that it was trained on, without PEFT's wrappers."""

    def __init__(self, config: dict[str, Any], tensors: Mapping[str, AnyTensor]) -> None:
        _require_plain_lora(config)
        self.config = config
        self.layers: dict[str, dict[str, Tensor]] = defaultdict(dict)  # "A", "B" and so on
        self.whole: dict[str, Tensor] = {}  # trained biases, embeddings and `modules_to_save`
        for saved, tensor in tensors.items():
            if type(tensor) is not Tensor or tensor.quantizer or tensor.is_meta:
                raise UsageError(f"{saved!r} is not a dense tensor with values", paths=[saved])
            name = _WRAPPER.sub("", saved)
            if part := _PART.fullmatch(name):
                self.layers[part[1]][part[2] or part[3]] = tensor
            elif ".original_module." not in name:  # which its trained copy takes the place of
                self.whole[name] = tensor
        if not self.layers:
            raise UsageError("it has no LoRA weights", f"Its names are {listing(tensors, 3)}")

    def is_own_copy(self, name: str) -> bool:
        """Whether PEFT trained a copy of its module, which is then tied to nothing."""
        modules = self.config.get("modules_to_save") or ()
        return any(f"{module}." in name for module in modules)

    def updates(
        self, layer: str, weight: Tensor, transposed: bool, scale: float
    ) -> tuple[Update, Update | None]:
        """Those of the layer's weight and of its bias."""
        parts, (a, b) = self.layers[layer], self._factors(layer)
        rank, alpha = self._setting(layer, "r", "rank"), self._setting(layer, "lora_alpha", "alpha")
        left, right = (_transposed(a), _transposed(b)) if transposed else (b, a)
        magnitude, bias = parts.get("magnitude_vector"), parts.get("B.bias")
        kernel = (1,) * (len(weight.shape) - 2)
        if (
            (left.shape, right.shape)
            != ((*weight.shape[:1], rank, *kernel), (rank, *weight.shape[1:]))
            or any(each and math.prod(each.shape) != b.shape[0] for each in (magnitude, bias))
            or not rank
        ):
            raise MismatchError(
                f"{layer!r} has factors of {list(b.shape)} and {list(a.shape)}, which at rank "
                f"{rank} do not fit the base's weight of {list(weight.shape)}",
                "Give the base that it was trained on. Grouped convolutions cannot be merged",
                paths=[layer],
            )
        factor = scale * alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        of_bias = Update(bias, _ONE, factor) if bias else None
        return Update(left, right, factor, magnitude, transposed), of_bias

    def transposed_layers(
        self, weights: Mapping[str, Tensor], base: Mapping[str, AnyTensor]
    ) -> set[str]:
        """Those of `weights` that have a column for each output.

        PEFT decides that by each layer's class, and `fan_in_fan_out` records only the last one's.
        So shapes decide where they can, and a square layer follows the others of its kind.
        """
        flag = bool(self.config.get("fan_in_fan_out"))
        known = {layer: True for layer in weights if "embedding_A" in self.layers[layer]}
        seen: dict[bool, set[bool]] = {True: set(), False: set()}  # by whether named as a Conv1D
        for layer in weights.keys() - known.keys():
            shape = weights[layer].shape
            if len(shape) != 2:
                known[layer] = False
            elif shape[0] != shape[1]:
                a, b = self._factors(layer)
                known[layer] = a.shape[1:] + b.shape[:1] == shape
                seen[layer.endswith(_CONV1D)].add(known[layer])
        for name, tensor in base.items():
            layer, shape = name.removesuffix(".weight"), tensor.shape
            if layer.endswith(_CONV1D) and len({*shape}) == 2 and f"{layer}.bias" in base:
                seen[True].add(base[f"{layer}.bias"].shape == shape[1:])
        for layer in weights.keys() - known.keys():
            if layer.endswith(_CONV1D):
                ways = seen[True] or {flag}
            else:
                ways = seen[False] | {flag and True not in seen[True]}
            if len(ways) > 1:
                cause = f"{layer!r} is square, and nothing says whether it is stored transposed"
                raise UsageError(cause, _USE_PEFT, paths=[layer])
            known[layer] = True in ways
        return {layer for layer in known if known[layer]}

    def _factors(self, layer: str) -> tuple[Tensor, Tensor]:
        parts = self.layers[layer]
        names = ("embedding_A", "embedding_B") if "embedding_A" in parts else ("A", "B")
        options = {"magnitude_vector": "use_dora", "B.bias": "lora_bias"}
        expected = {*names, *(part for part, option in options.items() if self.config.get(option))}
        if parts.keys() != expected:
            cause = f"{layer!r} has {listing(parts)}, and should have {listing(sorted(expected))}"
            raise CorruptError(cause, "Save the adapter again", paths=[layer])
        return parts[names[0]], parts[names[1]]

    def _setting(self, layer: str, key: str, kind: str) -> float:
        """As in PEFT, the first pattern that matches the end of the layer's name decides."""
        try:
            patterns = (self.config.get(f"{kind}_pattern") or {}).items()
            found = (each for at, each in patterns if re.match(rf"(.*\.)?({at})$", layer))
            value: float = next(found, self.config.get(key, 8))
            if math.isfinite(value):
                return value
        except (re.error, TypeError, AttributeError):
            pass
        raise CorruptError(
            f"its {ADAPTER_CONFIG} has no valid {key} or {kind}_pattern for {layer!r}"
        )


def _require_plain_lora(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        cause = f"it is an adapter of the kind {kind!r:.80}, and only LoRA, rsLoRA and DoRA merge"
        raise UsageError(cause, _USE_PEFT)
    others = sorted(config.keys() - _IMPLEMENTED - _NO_PART_IN_A_MERGE)
    if others := [key for key in others if config[key]]:
        raise UsageError(
            f"its {ADAPTER_CONFIG} sets {listing(others)}, which is not implemented", _USE_PEFT
        )
    if (init := config.get("init_lora_weights")) not in _INITS_THAT_KEEP_THE_BASE:
        raise UsageError(
            f"with init_lora_weights={init!r:.80}, it was trained on a changed copy of the base",
            "Save it with path_initial_model_for_weight_conversion. If the base is that changed "
            f"copy, set init_lora_weights to true in {ADAPTER_CONFIG}",
        )


def _transposed(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=tensor.shape[::-1], strides=tensor.strides[::-1])
