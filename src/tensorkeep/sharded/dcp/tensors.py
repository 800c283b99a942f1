"""The tensors of a distributed checkpoint, each shard of which is a file of `torch.save`."""

from __future__ import annotations

from functools import partial

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Call, Node, is_tensor
from tensorkeep.errors import CorruptError, FormatError
from tensorkeep.sharded.dcp.contents import DataFiles
from tensorkeep.sharded.dcp.metadata import Sharded
from tensorkeep.sharded.pieces.assembly import AssembledStorage, Shard, stores_its_values
from tensorkeep.sharded.pieces.chunks import Chunk


def assembled(tensor: Sharded, contents: DataFiles) -> Tensor:
    shards = (
        Shard(chunk, extent.file, partial(_values, tensor, chunk, contents))
        for chunk, extent in tensor.shards.items()
    )
    storage = AssembledStorage(tensor.dtype, tensor.shape, shards, contents.origin)
    return Tensor.contiguous(storage, tensor.dtype, tensor.shape)


def read_shard(tensor: Sharded, chunk: Chunk, contents: DataFiles) -> Node:
    """The tree of one shard, which is a tensor unless a class of tensors saved it its own way."""
    node = contents.tree_of(tensor.shards[chunk])
    if type(node) is Call and node.how == "subclass" and is_tensor(node.args[0]):
        node = node.args[0]
    if type(node) is Call:
        return node
    if not is_tensor(node) or node.is_meta:
        raise CorruptError("there is no tensor with values")
    if node.dtype is not tensor.dtype or node.shape != chunk.sizes:
        raise CorruptError(
            f"there is a {node.dtype}{list(node.shape)} where a {tensor.dtype}{list(chunk.sizes)} "
            "is declared"
        )
    return node


def _values(tensor: Sharded, chunk: Chunk, contents: DataFiles) -> Tensor:
    node = read_shard(tensor, chunk, contents)
    if type(node) is Tensor and stores_its_values(node):
        return node
    kind = node.name if type(node) is Call else "view that torch resolves lazily"
    raise FormatError(
        f"a shard in {tensor.shards[chunk].file!r:.200} is a {kind:.200}, which only torch can "
        "put together",
        "Load it with tensorkeep.distributed.Reader",
    )
