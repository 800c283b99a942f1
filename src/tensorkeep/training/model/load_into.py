"""`load_into`: a checkpoint of any format, streamed into a live model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.selection import Matcher, Patterns
from tensorkeep.errors import MismatchError, UsageError, listing
from tensorkeep.files.places import Place, StorageOptions
from tensorkeep.formats.detect import open_document
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.training.live.copy import copy_all, dtype_of, read, same_values
from tensorkeep.training.live.meta import Allocation, is_strided
from tensorkeep.training.live.name_alignment import NameAlignment
from tensorkeep.training.model.dry_run import DryRun, Write, call_leniently, parameters_and_buffers
from tensorkeep.training.model.find_state import State, find_state, metadata_of, state_at, unwrapped
from tensorkeep.training.reports import DtypeChange, LoadReport

Device = torch.device | str | int | None


def load_into(
    model: Module,
    f: Place | Mapping[str, Any],
    *,
    key: str | None = None,
    strict: bool = True,
    ignore: Patterns = (),
    device: Device = None,
    allow: Any = (),
    storage_options: StorageOptions = None,
) -> LoadReport:
    """Fill `model` from a checkpoint, without a second copy of it in memory.

    Names and shapes are checked before the first write. Checksums are checked as the bytes arrive,
    so after a `CorruptError` a real model is partly overwritten. A meta model is still on meta.

    Args:
        f: A path, a URL, a binary file object, or a checkpoint that is already in memory.
        key: The dotted path of the state dict, where more than one fits the model.
        strict: Whether missing and unexpected keys are errors, or only reported.
        ignore: Shell patterns for saved keys that the model lacks, or has in another shape.
        device: Where the model ends up. By default it stays, and what is on meta goes to the CPU.
        allow: Classes that the modules' extra state may use.
        storage_options: For fsspec, if `f` is a URL.
    """
    if not isinstance(model, Module):
        raise UsageError(f"load_into takes the model first, not a {type(model).__name__}")
    loading = Loading(model, strict=strict, ignore=ignore, device=device, allow=allow)
    if isinstance(f, Mapping | Module) or hasattr(f, "pickled"):
        return loading.run(f, key)
    with open_document(f, ReadOptions(storage_options=storage_options)) as document:
        return loading.run(document.tree, key, document)


class Loading:
    """One load in two steps, so that a caller can check several objects before it changes any."""

    def __init__(
        self,
        model: Module,
        *,
        strict: bool = True,
        ignore: Patterns = (),
        device: Device = None,
        allow: Any = (),
    ) -> None:
        self._model = model
        self._strict = strict
        self._ignore = Matcher(ignore)
        self._allow = allow
        self._device = None if device is None else torch.device(device)
        if self._device and self._device.type == "meta":
            raise UsageError("the meta device holds no values, so nothing can be loaded onto it")
        self._allocation = Allocation(self._device or torch.device("cpu"))
        self._dry_run = DryRun(model, self._write)
        self._live = call_leniently(model.state_dict, keep_vars=True)
        self._saved_as: dict[str, str] = {}

    def run(self, root: Any, key: str | None, document: Document | None = None) -> LoadReport:
        self.check(root, key, document)
        return self.apply()

    def check(self, root: Any, key: str | None, document: Document | None = None) -> None:
        """Raise `MismatchError` unless it fits. `root` is live, or part of `document`'s tree."""
        if key is None:
            key, saved = find_state(root, lambda names: self._align(names).score(names))
        else:
            saved = state_at(root, key)
        self._key = key
        state, metadata = self._prepare(saved, document)
        with self._undoing_on_mismatch():
            self._dry_run.run(state, metadata)
            self._live = call_leniently(self._model.state_dict, keep_vars=True)  # it may be new
            self._check_names(saved, state)
            self._check_writes()

    def undo(self) -> None:
        """Put back what `check` had to change, when `apply` is not going to follow."""
        self._dry_run.undo_extra_states()

    def apply(self) -> LoadReport:
        """Write the tensors. The document that was checked must still be open."""
        with self._undoing_on_mismatch():
            for alias in self._meta_aliases:
                self._allocation.real(alias)
            self._write(self._writes)
            keys = self._dry_run.run_post_hooks()
            _refuse_meta(self._model, ())
            tensors = parameters_and_buffers(self._model)
            if self._device and any(tensor.device != self._device for _, tensor in tensors):
                self._model.to(self._device)
            if self._strict:
                self._refuse(*self._mismatched(keys))
        return self._report(keys)

    @contextmanager
    def _undoing_on_mismatch(self) -> Iterator[None]:
        try:
            yield
        except MismatchError:
            self.undo()
            raise

    def _prepare(
        self, saved: State, document: Document | None
    ) -> tuple[State, dict[str, Any] | None]:
        """The entries under the model's names, and the modules' versions."""
        alignment = self._align(saved)
        self._saved_as = {new: old for old, new in alignment.renames(saved).items()}
        state = {new: unwrapped(saved[old]) for new, old in self._saved_as.items()}
        self._misfits = [name for name in state if self._is_ignored_misfit(name, state[name])]
        state = {name: value for name, value in state.items() if name not in self._misfits}
        metadata = self._metadata(saved, alignment)
        if document:
            rest = {name: value for name, value in state.items() if not _is_streamed(value)}
            rest, metadata = read((rest, metadata), document, self._allow)
            state |= rest
        return state, metadata

    def _check_names(self, saved: State, state: State) -> None:
        keys = self._dry_run.keys
        self._removed = _of_removed_layers(self._model, state)
        unused = {*keys.unexpected_keys, *self._removed}
        self._loaded = [name for name in state if name not in unused]
        if (self._live or state) and not self._loaded:
            raise MismatchError(
                "no key matches the model's",
                f"It has {listing(saved, 3) or 'none'}, and the model has "
                f"{listing(self._live, 3) or 'none'}. For a part of it, pass key=",
            )
        self._written = {_tie_key(write.target) for write in self._dry_run.writes}
        self._tied = [
            name for name in keys.missing_keys if _tie_key(self._live.get(name)) in self._written
        ]
        if self._strict and any(self._mismatched(keys)):
            self._refuse(*self._mismatched(self._dry_run.run_post_hooks()))

    def _check_writes(self) -> None:
        pending = self._dry_run.pending.values()
        self._writes = _one_per_tie(write for writes in pending for write in writes)
        if not self._dry_run.has_post_hooks:  # which might fill what no file does
            _refuse_meta(self._model, self._written)
        _refuse_impossible(self._writes)
        self._meta_aliases = [
            tensor
            for _, tensor in _every_tensor(self._model)
            if tensor.is_meta and _tie_key(tensor) in self._written
        ]

    def _report(self, keys: Any) -> LoadReport:
        missing, unexpected = self._mismatched(keys)
        ignored = filter(self._is_ignored, keys.unexpected_keys)
        return LoadReport(
            key=self._key,
            loaded=tuple(self._loaded),
            missing=tuple(missing),
            unexpected=tuple(unexpected),
            ignored=(*self._misfits, *self._removed, *ignored),
            tied=tuple(self._tied),
            casts=tuple(
                DtypeChange.of(name, dtype_of(value), target.dtype)
                for name, target, value in self._dry_run.writes
                if dtype_of(value) != target.dtype
            ),
        )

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

    def _is_ignored(self, name: str) -> bool:
        """A pattern may begin at any dot, so that "attn.bias" stands for every layer's."""
        spellings = [each.split(".") for each in (name, self._saved_as.get(name, name))]
        tails = (".".join(steps[at:]) for steps in spellings for at in range(len(steps)))
        return bool(self._ignore) and any(map(self._ignore, tails))

    def _is_ignored_misfit(self, name: str, saved: Any) -> bool:
        live = self._live.get(name)
        if not isinstance(live, torch.Tensor) or torch.nn.parameter.is_lazy(live):
            return False
        return getattr(saved, "shape", None) != live.shape and self._is_ignored(name)

    def _mismatched(self, keys: Any) -> tuple[list[str], list[str]]:
        excused = {*self._tied, *self._misfits}
        missing = [name for name in keys.missing_keys if name not in excused]
        return missing, [name for name in keys.unexpected_keys if not self._is_ignored(name)]

    @staticmethod
    def _refuse(missing: list[str], unexpected: list[str]) -> None:
        faults = [f"it lacks {listing(missing)}"] if missing else []
        faults += [f"the model has no {listing(unexpected)}"] if unexpected else []
        if faults:
            ways = "ignore=[...] to pass over saved keys, or " if unexpected else ""
            raise MismatchError(
                f"{', and '.join(faults)}", f"Use {ways}strict=False to load the rest"
            )

    def _write(self, writes: list[Write]) -> None:
        _refuse_impossible(writes)  # a module that reads back gets its writes before the checks
        copy_all([(self._allocation.real(write.target), write.saved) for write in writes])
        self._allocation.commit()


def _refuse_impossible(writes: list[Write]) -> None:
    for name, target, saved in writes:
        if saved.is_meta:
            cause = f"{name!r} was saved from the meta device, without values"
            raise MismatchError(cause, paths=[name])
        if dtype_of(saved).is_complex and not target.is_complex():
            cause = f"{name!r} is complex, and the model's is {target.dtype}"
            raise MismatchError(cause, paths=[name])


def _is_streamed(value: Any) -> bool:
    return type(value) is Tensor and not (value.quantizer or value.is_meta)


def _of_removed_layers(model: Module, names: Iterable[str]) -> list[str]:
    """torch neither loads nor reports the keys of a layer that has been set to None."""
    removed = tuple(
        f"{path}.{name}.".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        for name, layer in module._modules.items()
        if layer is None
    )
    return [name for name in names if name.startswith(removed)]


def _tie_key(tensor: Any) -> object:
    """Equal for tied tensors: one object, or views of the same elements, transposed or not."""
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    if not is_strided(tensor):
        return id(tensor)
    dims = tuple(sorted(zip(tensor.stride(), tensor.shape, strict=True)))
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), dims, tensor.dtype


def _one_per_tie(writes: Iterable[Write]) -> list[Write]:
    firsts: dict[object, Write] = {}
    for write in writes:
        first = firsts.setdefault(_tie_key(write.target), write)
        if first is write or first.saved.is_meta:
            continue
        if write.saved.is_meta or not same_values(first[1:], write[1:]):
            raise MismatchError(
                f"{first.name!r} and {write.name!r} are one tensor in the model, but were saved "
                "with different values",
                "Untie them, or drop one of the two keys",
            )
    return list(firsts.values())


def _every_tensor(model: Module) -> list[tuple[str, torch.Tensor]]:
    """With plain attributes, except where a hook recomputes them, as `weight_norm` does."""
    return parameters_and_buffers(model) + [
        (f"{path}.{name}".lstrip("."), value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor) and not module._forward_pre_hooks
    ]


def _refuse_meta(model: Module, written: Collection[object]) -> None:
    left = {n: t for n, t in _every_tensor(model) if t.is_meta and _tie_key(t) not in written}
    if parameters := [name for name in left if isinstance(left[name], torch.nn.Parameter)]:
        raise MismatchError(
            f"it has no values for {listing(parameters)}, which would be left on the meta device",
            "Give those layers real parameters first",
        )
    if left:
        raise MismatchError(
            f"it has no values for {listing(left)}, which would be left on the meta device: no "
            "file holds a buffer that is not persistent",
            "Build the model under `with tensorkeep.meta_parameters():`, which keeps buffers real",
        )
