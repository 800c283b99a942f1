"""`load_into`: a checkpoint of any format, or a delta, streamed into a live model."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from zlib_ng.zlib_ng import crc32

from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.core.tensors.views import Tensor, element_span
from tensorkeep.core.tree.keys import joined
from tensorkeep.core.tree.selection import Patterns
from tensorkeep.deltas import (
    MOST_THREADS,
    OTHER_BYTES,
    AppliedStorage,
    Delta,
    DeltaPart,
    chunk_at,
    chunks_of,
    views_by_name,
)
from tensorkeep.distributed.in_place import can_stream, dtype_of, is_strided, read_tensor
from tensorkeep.errors import (
    CorruptError,
    FormatError,
    MismatchError,
    UnsafeError,
    UsageError,
    listing,
)
from tensorkeep.files.pipeline import Pipeline
from tensorkeep.files.places import Place, StorageOptions, resolve
from tensorkeep.formats.document import Document, is_delta
from tensorkeep.formats.opening import open_document
from tensorkeep.frameworks.capture import capture, capture_tensor
from tensorkeep.frameworks.torch.accelerators import copy_in
from tensorkeep.pickling.numpy_arrays import with_arrays
from tensorkeep.runs.weights import latest_if_pointed, latest_instead
from tensorkeep.training.model_state import SavedState
from tensorkeep.training.model_writes import (
    ModelDryRun,
    Write,
    call_leniently,
    checked_writes,
    make_writes,
    parameters_and_buffers,
    refuse_meta,
    tie_key,
)
from tensorkeep.training.reports import DtypeChange, LoadReport
from tensorkeep.values.stream import permuted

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
    saved = SavedState(model, allow, rename=rename, ignore=ignore, resize=resize)
    loading = ModelLoading(saved, strict=strict, device=device)
    if isinstance(f, Mapping | Module) or hasattr(f, "pickled"):
        return DeltaLoading(loading, f, None).run(key) if is_delta(f) else loading.run(f, key)
    weights = latest_if_pointed(f := resolve(f, storage_options))
    try:
        document = open_document(weights.place if weights else f)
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
        saved: SavedState,
        *,
        strict: bool,
        device: Device = None,
        optional: Iterable[str] = (),
    ) -> None:
        """`optional` are keys of the model that the saved state is known to leave out."""
        self.saved, self._model = saved, saved.model
        self._optional = set(optional)
        self._strict = strict
        self._device = None if device is None else torch.device(device)
        if self._device and self._device.type == "meta":
            raise UsageError("the meta device holds no values, so nothing can be loaded onto it")
        self._dry_run = ModelDryRun(saved.model, lambda writes: self._write(checked_writes(writes)))
        # A hook that may make some of the writes itself, and returns the others.
        self.before_writing: Callable[[list[Write]], list[Write]] = list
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
    prefixes = tuple(
        f"{joined(path, name)}."
        for path, module in model.named_modules(remove_duplicate=False)
        for name, layer in module._modules.items()
        if layer is None
    )
    return [name for name in names if name.startswith(prefixes)]


class DeltaLoading:
    """Loads the checkpoint that a delta gives. The model is the base, and is changed in place."""

    def __init__(self, loading: ModelLoading, root: Any, document: Document | None) -> None:
        self._loading, self._digests = loading, dict[object, str]()
        self._delta = Delta(root, document.name) if document else Delta(capture(root), "<delta>")

    def run(self, key: str | None) -> LoadReport:
        delta, saved, live = self._delta, self._loading.saved, {}
        saved.take_from(delta.new.tree, key, None)
        copies: dict[object, Any] = {}
        for name, node in saved.state.items():
            if name not in saved.live or is_lazy(value := saved.live[name]):
                continue
            if getattr(value, "is_meta", False):
                cause = f"the model's {name!r} is on the meta device, so it cannot be the base"
                raise MismatchError(cause, "Load the base first", file=delta.name, paths=[name])
            path = joined(saved.key, saved.saved_as[name])
            live[path] = value.detach() if isinstance(value, torch.Tensor) else value
            if type(node) is Tensor and type(node.storage) is AppliedStorage and tie_key(value):
                # Copies of a tie were coded once, so they need not be decoded to be compared.
                same = (tie_key(value), repr(node.storage.parts))
                node.storage = copies.setdefault(same, node.storage)
        found = delta.bind(views_by_name(with_arrays(capture(live))), "the model", whole=False)
        self._digests = {_place_of(live[path]): found[path] for path in live.keys() & found.keys()}
        self._loading.before_writing = self._change_in_place
        with delta.new:
            return self._loading.run(delta.new.tree, key, delta.new)

    def _change_in_place(self, writes: list[Write]) -> list[Write]:
        """Returns the writes that cannot be made in place, computed before the base changes."""
        overlapping = set(_overlapping([write.target for write in writes]))
        in_place, others = [], []
        for write in writes:
            if (dtype := dtype_of(write.saved)) != write.target.dtype:
                raise MismatchError(
                    f"it makes {write.name!r} {dtype}, and the model's is {write.target.dtype}",
                    "Write the new weights with `apply`, and load those",
                    paths=[write.name],
                )
            if id(write.target) not in overlapping and (part := self._part_for(write)):
                in_place.append((write, part))
            else:
                others.append(write._replace(saved=read_tensor(write.saved)))
        with Pipeline(most=MOST_THREADS) as pipeline:
            for write, part in in_place:
                self._change(write, part, pipeline)
        return others

    def _part_for(self, write: Write) -> DeltaPart | None:
        """The delta's part that is exactly this tensor, if its base is what the target holds."""
        saved = write.saved
        if not (type(saved) is Tensor and type(saved.storage) is AppliedStorage and saved.nbytes):
            return None
        at = bisect_right(saved.storage.starts, saved.box.start) - 1
        start, part = saved.storage.starts[at], saved.storage.parts[at]
        fits = (
            can_stream(saved)
            and is_strided(write.target)
            and part.base == self._digests.get(_place_of(write.target), "")
            and sorted(part.axes) == list(range(len(saved.shape)))
            and permuted(saved, part.axes).box == (start, (), part.size)
        )
        return part if fits else None

    def _change(self, write: Write, part: DeltaPart, pipeline: Pipeline) -> None:
        """A chunk at a time: in the tensor's own memory if that can be, and else in a copy."""
        target = write.target.detach().permute(part.axes)
        old = capture_tensor(target).row_major()

        def decode(number: int, data: memoryview) -> memoryview:
            self._delta.apply_chunk(part, number, data)
            if crc32(data) != part.crcs[number]:
                raise CorruptError(OTHER_BYTES, paths=[write.name])
            return data

        def put(offset: int, data: memoryview) -> None:
            if type(old) is not MemoryStorage:
                values = torch.frombuffer(data, dtype=target.dtype)
                copy_in(values, target, offset // target.element_size())
            torch.autograd.graph.increment_version(target)

        for number, (offset, size) in enumerate(chunks_of(part.size)):
            if part.ends[number] < part.ends[number + 1]:
                job = partial(decode, number, chunk_at(old, offset, size))
                pipeline.submit(job, partial(put, offset))


def _place_of(tensor: Any) -> object:
    return (key := tie_key(tensor)) and (key, tensor.shape, is_strided(tensor) and tensor.stride())


def _overlapping(tensors: list[torch.Tensor]) -> Iterator[int]:
    """The ids of those whose range of memory meets another's, so that both would change it."""
    spans = sorted(
        (str(t.device), t.data_ptr(), element_span(t.shape, t.stride()) * t.element_size(), id(t))
        for t in filter(is_strided, tensors)
    )
    reach = ("", 0, 0)  # the device, the furthest end, and whose that is
    for device, start, size, which in spans:
        if (device, start) < reach[:2]:
            yield from (which, reach[2])
        reach = max(reach, (device, start + size, which))
