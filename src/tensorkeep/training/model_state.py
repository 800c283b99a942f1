"""Finds a model's state dict in a checkpoint, and names its entries as the model does."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import Module, ModuleDict, Parameter, ParameterDict
from torch.nn.parameter import is_lazy

from tensorkeep.core.tensors.views import Tensor, without_array_form
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.children import children, flatten_module, is_module
from tensorkeep.core.tree.nodes import Call, Global, is_tensor
from tensorkeep.core.tree.opaque import Opaque
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.core.tree.prefixes import Alignment, ModelNames
from tensorkeep.core.tree.selection import Matcher, Patterns
from tensorkeep.distributed.in_place import block, is_dtensor
from tensorkeep.errors import MismatchError, UsageError, listing
from tensorkeep.formats.catalog import CONSTANTS
from tensorkeep.formats.document import Document
from tensorkeep.frameworks.gate import Permissions
from tensorkeep.frameworks.stand_ins import StandIn
from tensorkeep.pickling.numpy_arrays import BY_TYPE_CODE
from tensorkeep.training.live import allowed_for, can_have_placeholder, has_own_copy, read
from tensorkeep.training.model_writes import Write, call_leniently, tie_key

State = Mapping[str, Any]

_LAZY_CLASSES = [f"torch.nn.parameter.Uninitialized{kind}" for kind in ("Parameter", "Buffer")]
_DEEPEST = 3


class SavedState:
    """A saved state dict. `state` has the model's names, and plain tensors stay in their file."""

    def __init__(
        self,
        model: Module,
        allow: Any,
        *,
        rename: Mapping[str, str] | None = None,
        ignore: Patterns = (),
        resize: Patterns = (),
    ) -> None:
        if rename is not None and not isinstance(rename, Mapping):
            raise UsageError(f"rename is a dict from old names to new ones, not {rename!r:.80}")
        self.model = model
        self.live = call_leniently(model.state_dict, keep_vars=True)
        # Hugging Face saves a base model's names with this in front, or without.
        prefix = getattr(model, "base_model_prefix", None)
        self._names = ModelNames(self.live, [prefix] if isinstance(prefix, str) else [])
        self._adapter = _adapter_keys(model, self.live)
        self._adapter_names = set(self._adapter.values())
        self._names_with_adapter = ModelNames([*self._adapter, *self.live])
        self._renames = rename or {}
        self._trial_renamer = keys.Renamer(self._renames)  # for mappings that may not be chosen
        self._ignore, self._resize = Matcher(ignore), Matcher(resize)
        self._allow = allowed_for(self.live.values(), allow)
        self.saved_as: dict[str, str] = {}
        self.key = ""
        self.saved_names: list[str] = []
        self.state: dict[str, Any] = {}
        self.metadata: dict[str, Any] | None = None
        self.misfits: list[str] = []  # left out of `state`: ignored, and of another shape
        self.base: list[str] = []  # the model's other keys, if only a PEFT adapter was saved
        self.is_list = False  # of parameters, which cannot have the model's buffers
        self.resized: list[Write] = []  # left out of `state`: the part that both shapes have

    def take_from(self, root: Any, key: str | None, document: Document | None) -> None:
        """`root` is live, or part of the tree of `document`."""
        self.key, saved = (
            _find_state(root, self._score) if key is None else (key, _state_at(root, key))
        )
        saved = self._named_by_order(saved)
        if document and document.format.holds_code and CONSTANTS in saved:
            saved = keys.rename(saved, lambda name: None if name == CONSTANTS else name)
        self.saved_names = list(saved)
        if self._renames:
            renamer = keys.Renamer(self._renames)
            saved = keys.rename(saved, renamer)
            renamer.require_all_used(self.saved_names)
        alignment = self._names.align(saved)
        names = alignment.renames(saved)
        if as_adapter := self._as_adapter(saved):
            names = as_adapter
            self.base = [name for name in self.live if name not in self._adapter_names]
        self.saved_as = dict(zip(names.values(), self.saved_names, strict=True))
        permissions = Permissions(self._allow)
        state = {new: _as_loaded(saved[old], permissions) for old, new in names.items()}
        state |= {name: _as_tensor(state[name]) for name in state if not _is_extra_state(name)}
        self.metadata = self._metadata(saved, alignment)
        if document:
            rest = {name: value for name, value in state.items() if not can_have_placeholder(value)}
            rest, self.metadata = read((rest, self.metadata), document, self._allow)
            state |= rest
        misfits = [name for name in state if self._is_misfit(name, state[name])]
        chosen = {tie_key(self.live[n]) for n in misfits if self._matches(self._resize, n)}
        for name in misfits:
            if self.is_ignored(name):
                self.misfits.append(name)
                del state[name]
            elif tie_key(self.live[name]) in chosen:
                self.resized.append(_overlap(name, self.live[name], state.pop(name)))
        self.state = state
        self._refuse_uninitialized()
        self._refuse_shards()

    def is_ignored(self, name: str) -> bool:
        return self._matches(self._ignore, name)

    def _matches(self, matcher: Matcher, name: str) -> bool:
        """A pattern may begin at any dot, so that "attn.bias" stands for every layer's."""
        spellings = [each.split(".") for each in (name, self.saved_as.get(name, name))]
        tails = (".".join(steps[at:]) for steps in spellings for at in range(len(steps)))
        return bool(matcher) and any(map(matcher, tails))

    def _named_by_order(self, saved: State) -> State:
        """An EMA is often a list in the order of `parameters()`, or of those that are trained."""
        listed = _entries(saved["shadow_params"]) if "shadow_params" in saved else saved
        is_list = all(
            name == str(at) and _is_tensor(listed[name]) for at, name in enumerate(listed)
        )
        if not (listed and is_list) or self._score(saved):
            return saved
        every = dict(self.model.named_parameters())
        trained = [name for name in every if every[name].requires_grad]
        if len(listed) not in (len(every), len(trained)):
            raise MismatchError(
                f"it is a list of {len(listed):,} tensors without names, and the model has "
                f"{len(every):,} parameters, of which {len(trained):,} are trained"
            )
        self.is_list = True
        names = every if len(listed) == len(every) else trained
        return dict(zip(names, listed.values(), strict=True))

    def _score(self, names: Collection[str]) -> int:
        if self._renames:
            names = list(map(self._trial_renamer, names))
        if as_adapter := self._as_adapter(names):
            return len(self.live.keys() & as_adapter.values())
        return self._names.align(names).score(names)

    def _as_adapter(self, saved: Collection[str]) -> dict[str, str]:
        """Each name's spelling in the model, if they are named as in the file of a PEFT adapter."""
        if not self._adapter:
            return {}
        names = self._names_with_adapter.align(saved).renames(saved)
        met = set(names.values())
        if self._adapter.keys().isdisjoint(met) or not self._adapter_names.isdisjoint(met):
            return {}
        return {old: self._adapter.get(new, new) for old, new in names.items()}

    def _metadata(self, saved: State, alignment: Alignment) -> dict[str, Any] | None:
        if (found := _metadata_of(saved)) is None:
            return None
        names = [name for name, _ in self.model.named_modules(remove_duplicate=False)]
        modules = ModelNames(f"{name}." for name in names).align([f"{name}." for name in found])
        metadata: dict[str, Any] = {}
        for name, facts in found.items():
            if isinstance(facts, dict):
                # A load with assign=True leaves this in its source, to be saved with it.
                facts = {k: v for k, v in facts.items() if k != "assign_to_params_buffers"}
                metadata.setdefault(modules(f"{name}.")[:-1], facts)
                metadata[alignment(f"{name}." if name else "")[:-1]] = facts
        return metadata

    def _is_misfit(self, name: str, saved: Any) -> bool:
        live = self.live.get(name)
        if not isinstance(live, torch.Tensor) or is_lazy(live):
            return False
        shape = None if is_lazy(saved) else getattr(saved, "shape", None)
        return shape != live.shape

    def _refuse_uninitialized(self) -> None:
        for name, saved in self.state.items():
            if is_lazy(saved) and name in self.live and not is_lazy(self.live[name]):
                raise MismatchError(
                    f"{name!r} was saved before its lazy module first ran, so it has no values",
                    "Load it into a model that has not run either, or pass over it with ignore=",
                    paths=[name],
                )

    def _refuse_shards(self) -> None:
        """Without a process group, nothing can make a whole tensor of one rank's DTensor."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return
        for name, saved in self.state.items():
            if is_dtensor(saved) and name in self.live:
                raise MismatchError(f"{name!r} is one rank's part of a DTensor", paths=[name])


def _overlap(name: str, live: torch.Tensor, saved: Any) -> Write:
    """The copy of the leading part that both have. The rest of `live` keeps its values."""
    if len(getattr(saved, "shape", ())) != live.ndim or is_lazy(saved):
        cause = f"{name!r} was saved with another number of dimensions, so it cannot be resized"
        raise MismatchError(cause, "Pass over it with ignore=", paths=[name])
    if live.is_meta or not all(
        type(each) in (Tensor, torch.Tensor, Parameter) for each in (live, saved)
    ):
        raise MismatchError(
            f"{name!r} cannot be resized, as that needs an ordinary tensor that has its values",
            "Give that layer real parameters, and load before you shard or quantize it",
            paths=[name],
        )
    origin, shape = (0,) * live.ndim, tuple(map(min, live.shape, saved.shape))
    return Write(name, block(live.detach(), origin, shape), block(saved, origin, shape))


def _is_extra_state(name: str) -> bool:
    """It goes to the module's own code, which expects what it saved."""
    return name.rpartition(".")[2] == "_extra_state"


def _as_tensor(value: Any) -> Any:
    """A numpy array, in the file or in memory, as the tensor that it stands for."""
    if _is_live_array(value):
        native = value.astype(value.dtype.newbyteorder("="), order="C", copy=False)
        return torch.from_numpy(native if native.flags.writeable else native.copy())
    return without_array_form(value) if type(value) is Tensor else value


def _as_loaded(saved: Any, permissions: Permissions) -> Any:
    """A tensor subclass with a `copy_` of its own stays one. Of any other, the data is enough."""
    if type(saved) is Call and type(saved.callee) is Global and saved.how == "subclass":
        cls = permissions.resolve(saved.callee)
        if isinstance(cls, type) and has_own_copy(cls):
            return saved
    return _unwrapped(saved)


def _find_state(root: Any, score: Callable[[Collection[str]], int]) -> tuple[str, State]:
    """The key and entries of the mapping that has most of the model's names, by `score`."""
    found = dict(_candidates(root))
    scores = {key: score(state) for key, state in found.items()}
    top = max(scores.values(), default=0)
    if top:
        best = [key for key in found if scores[key] == top]
    elif score(flat := tensors_by_path(root)):  # nested as the modules are, or a Torch7 network
        return "", flat
    else:  # the model's hooks may yet rename them
        best = [key for key in found if key in keys.MODEL_KEYS] or list(found)
    if len(best) == 1:
        return best[0], found[best[0]]
    if top:
        raise MismatchError(f"{listing(best)} all fit the model", "Choose one with key=")
    if not best:
        return "", _entries(root)
    raise MismatchError(f"no key matches the model's in any of {listing(best)}")


def _state_at(root: Any, key: str) -> State:
    """The entries under a dotted `key`, which may end inside the names of a flat state dict."""
    return _entries(keys.branch(root, key, _entries))


def _metadata_of(state: State) -> dict[str, Any] | None:
    """The versions that `state_dict()` notes for each module."""
    found = getattr(state, "_metadata", None)
    return {k: v for k, v in found.items() if type(k) is str} if isinstance(found, dict) else None


def _unwrapped(value: Any) -> Any:
    """The data of a lazy tensor, a subclass, or one saved from a device without storages."""
    if isinstance(value, StandIn):
        return value._saved_as_()
    data = value
    while type(data) is Call and (inside := children(data)) and inside[0].name is None:
        data = inside[0].value
    return data if is_tensor(data) else value  # a wrapper subclass has no data of its own


def _is_live_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.str[1:] in BY_TYPE_CODE


def _candidates(root: Any) -> Iterator[tuple[str, State]]:
    level, seen = [("", root)], {id(root)}
    for _ in range(_DEEPEST + 1):
        deeper = []
        for key, node in level:
            state = _entries(node)
            if any(map(_is_tensor, state.values())):
                yield key, state
            for name, value in state.items():
                if id(value) not in seen and not _is_tensor(value):
                    seen.add(id(value))
                    deeper.append((keys.joined(key, name), value))
        level = deeper


def _is_tensor(value: Any) -> bool:
    is_subclass = type(value) is Call and (value.how == "subclass" or value.name in _LAZY_CLASSES)
    is_live = isinstance(value, torch.Tensor) or _is_live_array(value)
    return is_live or is_subclass or is_tensor(_unwrapped(value))


def _entries(node: Any) -> State:
    node = node.pickled if type(node) is Opaque else node
    if isinstance(node, torch.nn.Module):
        return node.state_dict()
    if is_module(node):
        return flatten_module(node)
    if isinstance(node, Mapping) and not isinstance(node, dict):
        node = dict(node)
    return keys.entries(node)


def _adapter_keys(model: Module, live: Collection[str]) -> dict[str, str]:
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
    for key in live:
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
        return keys.joined(parent, "prompt_embeddings")
    if kind == "modules_to_save":  # a trained copy of a layer, saved under the layer's name
        return keys.joined(parent, rest)
    return holder if kind == "lora_magnitude_vector" else keys.joined(holder, rest)
