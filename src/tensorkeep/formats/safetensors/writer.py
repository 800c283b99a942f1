"""Writes named tensors as a safetensors file. The same tensors give the same bytes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from tensorkeep.core.progress import Progress
from tensorkeep.core.tensors.storage import MappedStorage, Storage
from tensorkeep.core.tensors.views import AnyTensor, Tensor
from tensorkeep.errors import UnsavableError
from tensorkeep.files.output import Output
from tensorkeep.files.sinks import Sink
from tensorkeep.formats.safetensors.layout import FLOAT4_PAIR, LENGTH, METADATA

_ALIGNMENT = 8  # of the first tensor: the widest dtype that the format has
_LONGEST_HEADER = 100_000_000  # that the safetensors library accepts


def why_not(name: str, tensor: AnyTensor) -> str | None:
    """Why safetensors cannot carry `tensor` under `name`, if there is a reason."""
    if name == METADATA:
        return "safetensors reserves that name"
    if not _is_text(name):
        return "its name is not valid Unicode text"
    if not isinstance(tensor, Tensor) or tensor.quantizer:
        return f"safetensors has no {tensor.layout} tensors"
    if tensor.is_meta:
        return "it is a meta tensor, which has no values"
    if tensor.dtype.safetensors is None:
        return f"safetensors has no dtype {tensor.dtype}"
    if tensor.dtype is FLOAT4_PAIR and not tensor.shape:
        return f"safetensors cannot describe a {tensor.dtype} tensor without dimensions"
    if tensor.neg and tensor.dtype.kind in ("bool", "bits"):
        return f"it is marked as negated, which means nothing for {tensor.dtype}"
    return None


class SafetensorsFile:
    """A file that is laid out, and so has a `size`, but is not yet written."""

    def __init__(
        self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
    ) -> None:
        for name, tensor in tensors.items():
            if reason := why_not(name, tensor):
                raise UnsavableError(
                    f"tensor {name!r:.200} cannot be written: {reason}",
                    "Leave it out, or write a .pt file",
                )
        for key, value in (metadata or {}).items():
            if not (_is_text(key) and _is_text(value)):
                raise UnsavableError(
                    f"safetensors metadata maps text to text, not {key!r:.80} to {value!r:.80}"
                )
        header: dict[str, Any] = {METADATA: dict(metadata)} if metadata else {}
        header.update(dict.fromkeys(tensors))  # in the caller's order, whatever the bytes' order
        self._storages: list[Storage] = []
        offset = 0
        # Padding is forbidden, but going from wide dtypes to narrow ones aligns every tensor.
        for name, tensor in sorted(tensors.items(), key=lambda named: -named[1].dtype.itemsize):
            header[name] = _describe(tensor, offset)
            self._storages.append(_values(tensor))
            offset += tensor.nbytes
        self._header = _encode(header)
        self.size = len(self._header) + offset

    def write(self, sink: Sink, progress: Progress = False) -> None:
        with Output(sink, self.size, progress) as output:
            output.write(self._header)
            for storage in self._storages:
                output.copy(storage)


def _is_text(value: object) -> bool:
    """Python's strings can hold lone surrogates, which UTF-8 cannot."""
    return isinstance(value, str) and value.encode("utf-8", "replace").decode() == value


def _describe(tensor: Tensor, offset: int) -> dict[str, Any]:
    shape = list(tensor.shape)
    if tensor.dtype is FLOAT4_PAIR:
        shape[-1] *= 2
    offsets = [offset, offset + tensor.nbytes]
    return {"dtype": tensor.dtype.safetensors, "shape": shape, "data_offsets": offsets}


def _encode(header: dict[str, Any]) -> bytes:
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    if len(text) > _LONGEST_HEADER:
        raise UnsavableError(
            f"the header would take {len(text):,} bytes, and safetensors allows "
            f"{_LONGEST_HEADER:,}",
            "Write several shards, or a .pt file",
        )
    return LENGTH.pack(len(text)) + text


def _values(tensor: Tensor) -> Storage:
    """With a lazy conjugation or negation carried out, since the format has no such flags."""
    if not (tensor.conj or tensor.neg):
        return tensor.row_major()
    dtype = tensor.dtype

    def resolve(raw: Any) -> Any:
        values = raw.view(dtype.numpy)
        values = values.conjugate() if tensor.conj and dtype.kind == "complex" else values
        return -values if tensor.neg else values

    return MappedStorage([(tensor.row_major(), dtype.itemsize)], dtype.itemsize, resolve, dtype)
