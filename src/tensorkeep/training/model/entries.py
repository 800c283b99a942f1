"""The entries of a saved state dict, named and read as a model's `load_state_dict` takes them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from tensorkeep.core.tensors.views import Tensor, without_array_form
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.nodes import Call, Global
from tensorkeep.core.tree.selection import Matcher, Patterns
from tensorkeep.errors import MismatchError, UsageError
from tensorkeep.formats.catalog import CONSTANTS
from tensorkeep.formats.document import Document
from tensorkeep.frameworks.gate import Permissions
from tensorkeep.training.live.copy import can_have_placeholder, read
from tensorkeep.training.live.name_alignment import NameAlignment
from tensorkeep.training.live.subclasses import allowed_for, has_own_copy
from tensorkeep.training.model.dry_run import call_leniently
from tensorkeep.training.model.find_state import (
    State,
    find_state,
    is_live_array,
    metadata_of,
    state_at,
    unwrapped,
)
from tensorkeep.training.model.peft import adapter_keys


class Entries:
    """`state` has the model's names, and its ordinary tensors are still in their file."""

    def __init__(
        self, model: Module, *, rename: Mapping[str, str] | None, ignore: Patterns, allow: Any
    ) -> None:
        if rename is not None and not isinstance(rename, Mapping):
            raise UsageError(f"rename is a dict from old names to new ones, not {rename!r:.80}")
        self._model = model
        self._live = call_leniently(model.state_dict, keep_vars=True)
        self._adapter = adapter_keys(model, self._live)
        self._renames = rename or {}
        self._ignore = Matcher(ignore)
        self._allow = allowed_for(self._live.values(), allow)
        self._saved_as: dict[str, str] = {}
        self.key = ""
        self.saved_names: list[str] = []
        self.state: dict[str, Any] = {}
        self.metadata: dict[str, Any] | None = None
        self.misfits: list[str] = []  # left out of `state`: ignored, and of another shape
        self.base: list[str] = []  # the model's other keys, if only a PEFT adapter was saved

    def take_from(self, root: Any, key: str | None, document: Document | None) -> None:
        """`root` is live, or part of the tree of `document`."""
        self.key, saved = (
            find_state(root, self._score) if key is None else (key, state_at(root, key))
        )
        if document and document.format.holds_code and CONSTANTS in saved:
            saved = keys.rename(saved, lambda name: None if name == CONSTANTS else name)
        self.saved_names = list(saved)
        if self._renames:
            renamer = keys.Renamer(self._renames)
            saved = keys.rename(saved, renamer)
            renamer.require_all_used(self.saved_names)
        alignment = self._align(saved)
        names = alignment.renames(saved)
        if as_adapter := self._as_adapter(saved):
            names, own = as_adapter, set(self._adapter.values())
            self.base = [name for name in self._live if name not in own]
        self._saved_as = dict(zip(names.values(), self.saved_names, strict=True))
        permissions = Permissions(self._allow)
        state = {new: _as_loaded(saved[old], permissions) for old, new in names.items()}
        state |= {name: _as_tensor(state[name]) for name in state if not _is_extra_state(name)}
        self.metadata = self._metadata(saved, alignment)
        if document:
            rest = {name: value for name, value in state.items() if not can_have_placeholder(value)}
            rest, self.metadata = read((rest, self.metadata), document, self._allow)
            state |= rest
        self.misfits = [name for name in state if self._is_ignored_misfit(name, state[name])]
        self.state = {name: value for name, value in state.items() if name not in self.misfits}
        self._refuse_uninitialized()
        self._refuse_shards()

    def is_ignored(self, name: str) -> bool:
        """A pattern may begin at any dot, so that "attn.bias" stands for every layer's."""
        spellings = [each.split(".") for each in (name, self._saved_as.get(name, name))]
        tails = (".".join(steps[at:]) for steps in spellings for at in range(len(steps)))
        return bool(self._ignore) and any(map(self._ignore, tails))

    def _score(self, names: Collection[str]) -> int:
        if self._renames:
            names = list(map(keys.Renamer(self._renames), names))
        if as_adapter := self._as_adapter(names):
            return len(self._live.keys() & as_adapter.values())
        return self._align(names).score(names)

    def _as_adapter(self, saved: Collection[str]) -> dict[str, str]:
        """Each name's spelling in the model, if they are named as in the file of a PEFT adapter."""
        if not self._adapter:
            return {}
        alignment = NameAlignment(saved, [*self._adapter, *self._live])
        names = alignment.renames(saved)
        met = set(names.values())
        if met.isdisjoint(self._adapter) or not met.isdisjoint(self._adapter.values()):
            return {}
        return {old: self._adapter.get(new, new) for old, new in names.items()}

    def _align(self, names: Collection[str]) -> NameAlignment:
        # Hugging Face saves a base model's names with this in front, or without.
        base = getattr(self._model, "base_model_prefix", None)
        return NameAlignment(names, self._live, [base] if isinstance(base, str) else [])

    def _metadata(self, saved: State, alignment: NameAlignment) -> dict[str, Any] | None:
        if (found := metadata_of(saved)) is None:
            return None
        names = [name for name, _ in self._model.named_modules(remove_duplicate=False)]
        modules = NameAlignment([f"{name}." for name in found], [f"{name}." for name in names])
        metadata: dict[str, Any] = {}
        for name, facts in found.items():
            if isinstance(facts, dict):
                # A load with assign=True leaves this in its source, to be saved with it.
                facts = {k: v for k, v in facts.items() if k != "assign_to_params_buffers"}
                metadata.setdefault(modules(f"{name}.")[:-1], facts)
                metadata[alignment(f"{name}." if name else "")[:-1]] = facts
        return metadata

    def _is_ignored_misfit(self, name: str, saved: Any) -> bool:
        live = self._live.get(name)
        if not isinstance(live, torch.Tensor) or is_lazy(live):
            return False
        shape = None if is_lazy(saved) else getattr(saved, "shape", None)
        return shape != live.shape and self.is_ignored(name)

    def _refuse_uninitialized(self) -> None:
        for name, saved in self.state.items():
            if is_lazy(saved) and name in self._live and not is_lazy(self._live[name]):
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
            if hasattr(saved, "device_mesh") and name in self._live:
                raise MismatchError(f"{name!r} is one rank's part of a DTensor", paths=[name])


def _is_extra_state(name: str) -> bool:
    """It goes to the module's own code, which expects what it saved."""
    return name.rpartition(".")[2] == "_extra_state"


def _as_tensor(value: Any) -> Any:
    """A numpy array, in the file or in memory, as the tensor that it stands for."""
    if is_live_array(value):
        native = value.astype(value.dtype.newbyteorder("="), order="C", copy=False)
        return torch.from_numpy(native if native.flags.writeable else native.copy())
    return without_array_form(value) if type(value) is Tensor else value


def _as_loaded(saved: Any, permissions: Permissions) -> Any:
    """A subclass stays one if its own code has a say in the copy. Otherwise its data is enough."""
    if type(saved) is Call and type(saved.callee) is Global and saved.how == "subclass":
        cls = permissions.resolve(saved.callee)
        if isinstance(cls, type) and has_own_copy(cls):
            return saved
    return unwrapped(saved)
