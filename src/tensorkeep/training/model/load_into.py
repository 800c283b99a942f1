"""`load_into`: a checkpoint of any format, streamed into a live model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch.nn import Module

from tensorkeep.core.tree.selection import Patterns
from tensorkeep.distributed.in_place import dtype_of
from tensorkeep.errors import (
    CorruptError,
    FormatError,
    MismatchError,
    UnsafeError,
    UsageError,
    listing,
)
from tensorkeep.files.places import Place, StorageOptions, resolve
from tensorkeep.formats.document import Document, is_delta
from tensorkeep.formats.opening import open_document
from tensorkeep.runs.weights import latest_instead
from tensorkeep.training.model.delta import DeltaLoading
from tensorkeep.training.model.dry_run import (
    ModelDryRun,
    Write,
    call_leniently,
    parameters_and_buffers,
)
from tensorkeep.training.model.saved_state import SavedState
from tensorkeep.training.model.writes import checked_writes, make_writes, refuse_meta, tie_key
from tensorkeep.training.reports import DtypeChange, LoadReport

Device = torch.device | str | int | None


def load_into(
    model: Module,
    f: Place | Mapping[str, Any],
    *,
    key: str | None = None,
    strict: bool = True,
    rename: Mapping[str, str] | None = None,
    ignore: Patterns = (),
    resize: Patterns = (),
    device: Device = None,
    allow: Any = (),
    storage_options: StorageOptions = None,
) -> LoadReport:
    """Fill `model` from a checkpoint, without a second copy of it in memory.

    Names and shapes are checked before the first write. Checksums are checked as the bytes arrive,
    so after a `CorruptError` a real model is partly overwritten. A meta model is still on meta.

    Args:
        f: A path, a URL, a binary file object, or a checkpoint that is already in memory. It may
            be a delta, whose base is then the model itself, or a run, for its latest sound step.
        key: The dotted path of the state dict, where more than one fits the model. It may
            also lead to a list in the order of `parameters()`, which leaves buffers as they are.
        strict: Whether missing and unexpected keys are errors, or only reported.
        rename: `{old: new}` for saved names or branches, as they are spelled in the state dict.
        ignore: Shell patterns for saved keys that the model lacks, or has in another shape.
        resize: Shell patterns for keys of another shape, such as a grown embedding. The part
            that both shapes have is loaded, and the rest keeps its values.
        device: Where the model ends up. By default it stays, and what is on meta goes to the CPU.
        allow: Classes that extra state and tensor subclasses may use, beyond the model's own.
        storage_options: For fsspec, if `f` is a URL.
    """
    if not isinstance(model, Module):
        raise UsageError(f"load_into takes the model first, not a {type(model).__name__}")
    loading = ModelLoading(
        model,
        strict=strict,
        rename=rename,
        ignore=ignore,
        resize=resize,
        device=device,
        allow=allow,
    )
    if isinstance(f, Mapping | Module) or hasattr(f, "pickled"):
        return DeltaLoading(loading, f, None).run(key) if is_delta(f) else loading.run(f, key)
    try:
        document = open_document(f := resolve(f, storage_options))
    except FormatError as error:
        document = open_document(latest_instead(f, error).place)
    with document:
        document.verify_files()
        if is_delta(document.tree):
            return DeltaLoading(loading, document.tree, document).run(key)
        try:
            return loading.run(document.tree, key, document)
        except (MismatchError, UnsafeError) as error:
            if document.piece_note:
                raise type(error)(error.cause, document.piece_note, paths=error.paths) from None
            raise


class ModelLoading:
    """One load in two steps, so that a caller can check several objects before it changes any."""

    def __init__(
        self,
        model: Module,
        *,
        strict: bool = True,
        rename: Mapping[str, str] | None = None,
        ignore: Patterns = (),
        resize: Patterns = (),
        device: Device = None,
        allow: Any = (),
        optional: Iterable[str] = (),
    ) -> None:
        """`optional` are keys of the model that the saved state is known to leave out."""
        self._model = model
        self._optional = set(optional)
        self._strict = strict
        self._device = None if device is None else torch.device(device)
        if self._device and self._device.type == "meta":
            raise UsageError("the meta device holds no values, so nothing can be loaded onto it")
        self.saved = SavedState(model, rename=rename, ignore=ignore, allow=allow, resize=resize)
        self._dry_run = ModelDryRun(model, lambda writes: self._write(checked_writes(writes)))
        self.before_writing: Callable[[list[Write]], list[Write]] = list  # gives what is left
        self._writes: list[Write] = []
        self._loaded: list[str] = []
        self._removed: list[str] = []
        self._tied: list[str] = []

    def run(self, root: Any, key: str | None, document: Document | None = None) -> LoadReport:
        self.check(root, key, document)
        return self.apply()

    def check(self, root: Any, key: str | None, document: Document | None = None) -> None:
        """Raise `MismatchError` unless it fits. `root` is live, or part of `document`'s tree."""
        self.saved.take_from(root, key, document)
        with self._undone_on_failure():
            self._dry_run.run(self.saved.state, self.saved.metadata)
            written = {tie_key(write.target) for write in self._dry_run.writes}
            self._check_names(written)
            pending = [*self._dry_run.pending.values(), self.saved.resized]
            self._writes = checked_writes(write for writes in pending for write in writes)
            if not self._dry_run.has_post_hooks:  # which might fill what no file does
                refuse_meta(self._model, written)

    def undo(self) -> None:
        """Put back what `check` had to change, when `apply` is not going to follow."""
        self._dry_run.undo()

    def apply(self) -> LoadReport:
        """Write the tensors. The document that was checked must still be open."""
        with self._undone_on_failure():
            try:
                self._write(self._writes)
            except CorruptError as error:
                if all(write.target.is_meta for write in self._writes):
                    raise
                advice = (
                    "The model is partly overwritten, so load a sound checkpoint before using it"
                )
                raise type(error)(error.cause, advice, file=error.file, paths=error.paths) from None
            keys = self._dry_run.run_post_hooks()
            refuse_meta(self._model, ())
            tensors = parameters_and_buffers(self._model)
            if self._device and any(tensor.device != self._device for _, tensor in tensors):
                self._model.to(self._device)
            if self._strict:
                _refuse(*self._mismatched(keys))
        return self._report(keys)

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.undo()
            raise

    def _check_names(self, written: set[object]) -> None:
        state, keys = self.saved.state, self._dry_run.keys
        live = call_leniently(self._model.state_dict, keep_vars=True)  # the run may have changed it
        self._removed = _of_removed_layers(self._model, state)
        unused = {*keys.unexpected_keys, *self._removed}
        resized = [write.name for write in self.saved.resized]
        self._loaded = [name for name in (*state, *resized) if name not in unused]
        if (live.keys() - self._optional or state) and not self._loaded:
            raise MismatchError(
                "no key matches the model's",
                f"It has {listing(self.saved.saved_names, 3) or 'none'}, and the model has "
                f"{listing(live, 3) or 'none'}. For a part of it, pass key=",
            )
        filled = written | {tie_key(live[name]) for name in resized}
        unsaved = (name for name in keys.missing_keys if name not in resized)
        self._tied = [name for name in unsaved if tie_key(live.get(name)) in filled]
        self._optional.update(resized)
        self._strict &= not self.saved.is_list
        if self._strict and any(self._mismatched(keys)):
            _refuse(*self._mismatched(self._dry_run.run_post_hooks()))

    def _mismatched(self, keys: Any) -> tuple[list[str], list[str]]:
        excused = {*self._tied, *self._optional, *self.saved.misfits, *self.saved.base}
        missing = [name for name in keys.missing_keys if name not in excused]
        return missing, [key for key in keys.unexpected_keys if not self.saved.is_ignored(key)]

    def _write(self, writes: list[Write]) -> None:
        make_writes(self.before_writing(writes), self._model, self._device or torch.device("cpu"))

    def _report(self, keys: Any) -> LoadReport:
        missing, unexpected = self._mismatched(keys)
        ignored = filter(self.saved.is_ignored, keys.unexpected_keys)
        return LoadReport(
            key=self.saved.key,
            loaded=tuple(self._loaded),
            missing=tuple(missing),
            unexpected=tuple(unexpected),
            ignored=(*self.saved.misfits, *self._removed, *ignored),
            tied=tuple(self._tied),
            casts=tuple(
                DtypeChange.of(name, dtype_of(value), target.dtype)
                for name, target, value in (*self._dry_run.writes, *self.saved.resized)
                if dtype_of(value) != target.dtype
            ),
            resized=tuple(write.name for write in self.saved.resized),
        )


def _refuse(missing: list[str], unexpected: list[str]) -> None:
    faults = [f"it lacks {listing(missing)}"] if missing else []
    faults += [f"the model has no {listing(unexpected)}"] if unexpected else []
    if faults:
        ways = "ignore=[...] to pass over saved keys, or " if unexpected else ""
        advice = f"Use {ways}strict=False to load the rest"
        raise MismatchError(", and ".join(faults), advice, paths=[*missing, *unexpected])


def _of_removed_layers(model: Module, names: Iterable[str]) -> list[str]:
    """torch neither loads nor reports the keys of a layer that has been set to None."""
    removed = {
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        for name, layer in module._modules.items()
        if layer is None
    }

    def is_inside_one(name: str) -> bool:
        return not removed.isdisjoint(accumulate(name.split(".")[:-1], "{}.{}".format))

    return list(filter(is_inside_one, names)) if removed else []
