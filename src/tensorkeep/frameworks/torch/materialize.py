"""Makes torch's tensors and storages from a tree, on the devices that they belong on."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import serialization
from torch.nn import Parameter

from tensorkeep.core import limits
from tensorkeep.core.limits import Budget
from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.dtypes import UINT8
from tensorkeep.core.tensors.storage import MetaStorage, Storage, WindowStorage
from tensorkeep.core.tensors.views import AnyTensor, Composite, Tensor, dense_count
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.errors import TensorkeepError, UsageError
from tensorkeep.files.filling import fill
from tensorkeep.files.memory import fresh_memory_at
from tensorkeep.files.sources import FileSource
from tensorkeep.files.stored import StoredRange
from tensorkeep.frameworks.gate import Permissions
from tensorkeep.frameworks.materialize import Materializer, mappable, roots
from tensorkeep.frameworks.torch import to_torch
from tensorkeep.frameworks.torch.stock import has_custom_packages

_CPU = torch.device("cpu")  # spelled out, so that a default device does not apply
_MOST_IN_TRANSIT = 64 << 20  # held on the CPU on the way to a device, besides one storage
_PLACES = (type(None), str, dict, torch.device)
MapLocation = Callable[[Any, str], Any] | torch.device | str | dict[str, str] | None


class TorchMaterializer(Materializer):
    def __init__(
        self,
        permissions: Permissions | None = None,
        budget: Budget | None = None,
        map_location: MapLocation = None,
    ) -> None:
        super().__init__(permissions, budget)
        self.memory = TorchMemory(Placer(map_location))
        self.gate.move_tensor = self.memory.placer.move

    def read(self, table: Table, *, verify: bool = True, mapped: bool = False) -> None:
        """Bring the storages of the tree into memory."""
        self.memory.read(table, verify=verify, mapped=mapped)
        for view, made in self.memory.whole.items():
            has_state = view.requires_grad or view.parameter or view.attributes
            if not (has_state or view.conj or view.neg):
                self.copies[id(view)] = made  # it is finished

    def copy(self, root: Node) -> Any:
        shared = serialization._serialization_tls  # where DTensor and the like look for it
        before = shared.map_location
        try:
            shared.map_location = self.memory.placer.given
            return super().copy(root)
        finally:
            shared.map_location = before

    def make_storage(self, node: Storage) -> torch.TypedStorage:
        if type(node) is WindowStorage:
            untyped = self.memory.storages[node.parent][node.start : node.start + node.nbytes]
        else:
            untyped = self.memory.storages[node]
        # Typed even if it was saved untyped, as stock has it.
        dtype = to_torch(node.dtype or UINT8)
        return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)

    def make_tensor(self, node: AnyTensor) -> torch.Tensor:
        try:
            if isinstance(node, Composite):
                made = self._composite(node)
            else:
                made = self._quantized(node) if node.quantizer else self._view(node)
            if node.parameter:
                return Parameter(made, node.requires_grad)
            return made.requires_grad_() if node.requires_grad else made
        except (TensorkeepError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, BufferError, TypeError, ValueError, IndexError) as error:
            raise next(node.views()).storage.damaged(f"torch refuses it: {error!s:.300}") from None

    def set_tensor_attributes(self, tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
        self.gate.set_tensor_attributes(tensor, attributes)

    def _view(self, node: Tensor) -> torch.Tensor:
        made = self.memory.whole.get(node)
        if made is None:
            storage = self.memory.storages[node.storage]
            made = torch.empty(0, dtype=to_torch(node.dtype), device=storage.device)
            made.set_(storage, node.offset, node.shape, node.strides)
        if node.conj and node.dtype.kind == "complex":
            torch._C._set_conj(made, True)
        if node.neg:
            torch._C._set_neg(made, True)
        return made

    def _quantized(self, node: Tensor) -> torch.Tensor:
        quantizer: Any = node.quantizer
        storage = self.memory.storages[node.storage]
        if storage.device.type == "meta":
            raise UsageError("torch has no quantized tensors on meta", "Use tensorkeep.open")
        where: Any = {"dtype": to_torch(node.dtype), "device": storage.device}
        if quantizer.axis is None:
            made = torch._empty_affine_quantized(
                [0], scale=quantizer.scale, zero_point=quantizer.zero_point, **where
            )
        else:
            limits.check_expansion(node.storage.nbytes, node.nbytes, "a quantized tensor")
            scales, zero_points = self._view(quantizer.scale), self._view(quantizer.zero_point)
            made = torch._empty_per_channel_affine_quantized(
                node.shape, scales=scales, zero_points=zero_points, axis=quantizer.axis, **where
            )
        return made.set_(storage, node.offset, node.shape, node.strides)

    def _composite(self, node: Composite) -> torch.Tensor:
        import numpy as np

        from tensorkeep.core.tensors.sparse import index_fault

        parts = {name: self._view(part) for name, part in node.parts.items()}
        values, storage = parts.pop("values"), node.parts["values"].storage
        if not values.is_meta:
            arrays = {name: np.from_dlpack(part.cpu()) for name, part in parts.items()}
            if fault := index_fault(node, arrays, self._budget):
                raise storage.damaged(fault)
        if node.layout == "nested":
            return torch._nested_view_from_buffer(values, *(p.cpu() for p in parts.values()))
        common: Any = {"size": node.shape, "device": values.device, "check_invariants": False}
        if node.layout == "sparse_coo":
            indices = parts["indices"]
            return torch.sparse_coo_tensor(indices, values, is_coalesced=node.coalesced, **common)
        layout = getattr(torch, node.layout)
        starts, plain = parts.values()
        return torch.sparse_compressed_tensor(starts, plain, values, layout=layout, **common)


class TorchMemory:
    """Brings a tree's storages into torch's memory, on the devices that they belong on."""

    def __init__(self, placer: Placer) -> None:
        self.placer = placer
        self.storages: dict[Storage, torch.UntypedStorage] = {}
        self.whole: dict[Tensor, torch.Tensor] = {}  # tensors that were made with their storage
        self._first_of: dict[object, torch.Tensor] = {}  # among those, by their layout
        self._devices: dict[str, torch.device | None] = {}
        self._maps: dict[FileSource, torch.UntypedStorage | None] = {}

    def read(self, table: Table, *, verify: bool, mapped: bool) -> None:
        groups, bare = roots(table), set(table.bare)
        targets: dict[str, str | None] = {}
        staying: list[tuple[Storage, memoryview]] = []
        uploads = []
        moving = []
        for storage, views in groups.items():
            if (target := targets.get(storage.location)) is None:
                target = targets[storage.location] = self.placer.target(storage.location)
            if target == "meta" or type(storage) is MetaStorage:
                self.storages[storage] = _meta(storage)
            elif target != "cpu" and (device := self._accelerator(storage.location)):
                self.storages[storage] = torch.UntypedStorage(storage.nbytes, device=device)
                uploads.append(storage)
            elif mapped and (piece := self._map(storage, views)) is not None:
                moves = target != "cpu"
                self.storages[storage] = (
                    self.placer.place(piece, storage.location) if moves else piece
                )
            elif target != "cpu":
                moving.append(storage)
            elif len(views) == 1 and not bare and (made := self._whole(views[0])) is not None:
                staying.append((storage, fresh_memory_at(made.data_ptr(), storage.nbytes)))
            else:
                staying.append((storage, self._allocate(storage)))
        read = chain(map(itemgetter(0), staying), moving, uploads)
        meter = Meter(sum(map(attrgetter("nbytes"), read)), "reading")
        fill(staying, verify=verify, meter=meter)
        if uploads:
            self._upload(uploads, verify, meter)
        if moving:
            self._move(moving, verify, meter)

    def _whole(self, view: Tensor) -> torch.Tensor | None:
        """One call in place of three for a view that fills its storage, as most do."""
        if view.offset or view.quantizer:
            return None
        kind = view.shape, view.strides, view.dtype, view.storage.nbytes
        shape, strides, dtype, size = kind
        if (like := self._first_of.get(kind)) is not None:
            made = torch.empty_like(like)  # which is quicker still
        elif 0 < size == dense_count(shape, strides) * dtype.itemsize and dtype.per_byte == 1:
            made = torch.empty_strided(shape, strides, dtype=to_torch(dtype), device=_CPU)
            self._first_of[kind] = made
        else:
            return None
        self.whole[view] = made
        return made

    def _accelerator(self, location: str) -> torch.device | None:
        """The device to upload straight to, if such storages go to one that allows it."""
        if location not in self._devices:
            from tensorkeep.frameworks.torch.accelerators import queues_copies

            device = self.placer.device(location)
            self._devices[location] = device if device and queues_copies(device) else None
        return self._devices[location]

    def _upload(self, storages: list[Storage], verify: bool, meter: Meter) -> None:
        from tensorkeep.frameworks.torch.accelerators import as_bytes
        from tensorkeep.frameworks.torch.transfers import Upload, upload

        uploads = [Upload(each, torch.uint8, as_bytes(self.storages[each])) for each in storages]
        upload(uploads, verify=verify, meter=meter)

    def _move(self, moving: list[Storage], verify: bool, meter: Meter) -> None:
        """Read them into the CPU's memory, and have `map_location` or torch place each."""
        batch, size = [], 0
        for storage in moving:
            batch.append(storage)
            size += storage.nbytes
            if size >= _MOST_IN_TRANSIT or storage is moving[-1]:
                fill([(one, self._allocate(one)) for one in batch], verify=verify, meter=meter)
                for one in batch:
                    self.storages[one] = self.placer.place(self.storages[one], one.location)
                batch, size = [], 0

    def _allocate(self, storage: Storage) -> memoryview:
        made = self.storages[storage] = torch.UntypedStorage(storage.nbytes, device=_CPU)
        return fresh_memory_at(made.data_ptr(), storage.nbytes)

    def _map(self, storage: Storage, views: list[Tensor]) -> torch.UntypedStorage | None:
        if not (place := mappable(storage, views)):
            return None
        source, start = place
        if source not in self._maps:
            options = torch.serialization.get_default_mmap_options()
            shared = options is not None and options == getattr(mmap, "MAP_SHARED", None)
            whole = torch.UntypedStorage.from_file(source.path, shared, source.size)
            # torch maps by name, and another version may have been renamed over it meanwhile.
            self._maps[source] = whole if source.is_at_its_path() else None  # type: ignore[assignment]
        found = self._maps[source]
        return None if found is None else found[start : start + storage.nbytes]


def _meta(storage: Storage) -> torch.UntypedStorage:
    made = torch.UntypedStorage(storage.nbytes, device="meta")
    if isinstance(storage, StoredRange):
        made._checkpoint_offset = storage.start  # as stock sets it, for readers of raw bytes
    return made


class Placer:
    """`map_location`, with stock's meaning."""

    def __init__(self, map_location: MapLocation) -> None:
        if isinstance(map_location, bytes):
            map_location = map_location.decode()
        if not (isinstance(map_location, _PLACES) or callable(map_location)):
            raise TypeError(
                f"map_location takes a device, a dict or a function, not {map_location!r:.80}"
            )
        self.given = map_location
        self._needs_storages = callable(map_location) or has_custom_packages()

    def target(self, location: str) -> str | None:
        """Where a storage saved from `location` goes, or None if only `place` can tell."""
        return None if self._needs_storages else self._mapped(location)

    def device(self, location: str) -> torch.device | None:
        """As `target`, with its index filled in. It raises if this machine lacks the device."""
        if self._needs_storages:
            return None
        return self.place(torch.UntypedStorage(0, device="cpu"), location).device

    def place(self, storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        placed = self.given(storage, location) if callable(self.given) else None
        if placed is None:
            with _explaining(target := self._mapped(location)):
                target = "cpu" if target.startswith("cpu:") else target
                placed = serialization.default_restore_location(storage, target)
        return placed._untyped_storage if isinstance(placed, torch.TypedStorage) else placed

    def move(self, tensor: torch.Tensor, location: str) -> torch.Tensor:
        """For the tensors of devices that have no storages."""
        with _explaining(target := self._mapped(location)):
            return tensor.to(target)

    def _mapped(self, location: str) -> str:
        if isinstance(self.given, dict):
            return str(self.given.get(location, location))
        return location if self.given is None or callable(self.given) else str(self.given)


@contextmanager
def _explaining(target: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, AssertionError, ImportError) as error:
        raise UsageError(
            f"its tensors belong on {target!r:.80}, which this machine cannot use",
            "Pass map_location='cpu' or another device. torch says: "
            f"{str(error).split('. ')[0]:.200}",
        ) from error
