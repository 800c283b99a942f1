"""`load_into`: a checkpoint of any format, streamed into a live model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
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
        self._live = call_leniently(model.state_dict, keep_vars=True)
        self._saved_as: dict[str, str] = {}

    def run(self, root: Any, key: str | None, document: Document | None = None) -> LoadReport:
        """`root` is part of the tree of `document`, or without one, live."""
        if key is None:
            key, saved = find_state(root, lambda names: self._align(names).score(names))
        else:
            saved = state_at(root, key)
        alignment = self._align(saved)
        self._saved_as = {new: old for old, new in alignment.renames(saved).items()}
        state = {new: unwrapped(saved[old]) for new, old in self._saved_as.items()}
        misfits = [name for name in state if self._is_ignored_misfit(name, state[name])]
        state = {name: value for name, value in state.items() if name not in misfits}
        metadata = self._metadata(saved, alignment)
        if document:
            rest = {name: value for name, value in state.items() if not _is_streamed(value)}
            rest, metadata = read((rest, metadata), document, self._allow)
            state |= rest

        dry_run = DryRun(self._model, self._write)
        try:
            dry_run.run(state, metadata)
            return self._perform(dry_run, key, saved, state, misfits)
        except MismatchError:
            dry_run.undo_extra_states()
            raise

    def _perform(
        self, dry_run: DryRun, key: str, saved: State, state: State, misfits: list[str]
    ) -> LoadReport:
        """Check what the dry run would write, and then write it."""
        self._live = call_leniently(self._model.state_dict, keep_vars=True)  # it may have changed
        removed = _of_removed_layers(self._model, state)
        unused = {*dry_run.keys.unexpected_keys, *removed}
        if (self._live or state) and not state.keys() - unused:
            raise MismatchError(
                "no key matches the model's",
                f"It has {listing(saved, 3) or 'none'}, and the model has "
                f"{listing(self._live, 3) or 'none'}. For a part of it, pass key=",
            )
        written = {_tie_key(write.target) for write in dry_run.writes}
        tied = [
            name for name in dry_run.keys.missing_keys if _tie_key(self._live.get(name)) in written
        ]
        writes = _one_per_tie(write for each in dry_run.pending.values() for write in each)
        if self._strict and any(self._mismatched(dry_run.keys, tied + misfits)):
            self._refuse(*self._mismatched(dry_run.run_post_hooks(), tied + misfits))
        if not dry_run.has_post_hooks:  # which might fill what no file does
            _refuse_meta(self._model, written)
        aliases = [t for _, t in _every_tensor(self._model) if t.is_meta and _tie_key(t) in written]

        self._write(writes, aliases)
        keys = dry_run.run_post_hooks()
        _refuse_meta(self._model, ())
        if self._device and any(
            t.device != self._device for _, t in parameters_and_buffers(self._model)
        ):
            self._model.to(self._device)
        missing, unexpected = self._mismatched(keys, tied + misfits)
        if self._strict:
            self._refuse(missing, unexpected)
        return LoadReport(
            key=key,
            loaded=tuple(name for name in state if name not in unused),
            missing=tuple(missing),
            unexpected=tuple(unexpected),
            ignored=(*misfits, *removed, *filter(self._is_ignored, keys.unexpected_keys)),
            tied=tuple(tied),
            casts=tuple(
                DtypeChange.of(name, dtype_of(value), target.dtype)
                for name, target, value in dry_run.writes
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

    def _mismatched(self, keys: Any, excused: list[str]) -> tuple[list[str], list[str]]:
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

    def _write(self, writes: list[Write], aliases: Iterable[torch.Tensor] = ()) -> None:
        for name, target, saved in writes:
            if saved.is_meta:
                raise MismatchError(f"{name!r} was saved from the meta device, without values")
            if dtype_of(saved).is_complex and not target.is_complex():
                raise MismatchError(f"{name!r} is complex, and the model's is {target.dtype}")
        for alias in aliases:
            self._allocation.real(alias)
        copy_all([(self._allocation.real(write.target), write.saved) for write in writes])
        self._allocation.commit()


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
