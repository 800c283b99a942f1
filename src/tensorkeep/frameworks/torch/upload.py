"""Copies storages to accelerators: one batch is read and checked while the one before crosses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.files.filling import fill
from tensorkeep.files.parts import InParts
from tensorkeep.frameworks.torch.accelerators import copy_in
from tensorkeep.frameworks.torch.ring import Part, Ring


class Upload(NamedTuple):
    storage: Storage
    dtype: torch.dtype  # of the storage's elements
    target: torch.Tensor  # takes them in row-major order; `queues_copies` holds for its device


def upload(uploads: Sequence[Upload], *, verify: bool = True, meter: Meter | None = None) -> None:
    """When this returns, the values have arrived and any stream may use them."""
    if not uploads:
        return
    readings = [InParts(each.storage) for each in uploads]

    def copy(part: Part) -> None:
        _, dtype, target = uploads[part.number]
        copy_in(part.buffer.view(dtype), target, part.offset // dtype.itemsize, non_blocking=True)

    sizes = [each.storage.nbytes for each in uploads]
    with Ring(sizes, [each.target.device for each in uploads]) as ring:
        for batch in ring.batches:
            parts = ring.parts(batch)
            reads = (read for p in parts for read in readings[p.number].at(p.offset, p.memory))
            fill(reads, verify=verify, meter=meter)
            for part in parts if verify else ():
                readings[part.number].confirm_if_read()
            ring.start(batch, parts, copy)
