"""`save` and `dumps`."""

from __future__ import annotations

import io
import pickle
import sys
from typing import TYPE_CHECKING, Any, Literal

from tensorkeep.core.compaction import compact_with_table, zero_unreached
from tensorkeep.core.gc import collector_paused
from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.tree.nodes import Node, PlainData
from tensorkeep.errors import UsageError, about
from tensorkeep.files.places import Place, StorageOptions, name_of, open_sink, resolve
from tensorkeep.files.urls import Url
from tensorkeep.formats.zip.writer import ZipFile
from tensorkeep.frameworks.capture import capture, downloading
from tensorkeep.pickling.writer import Pickled, write_pickle

if TYPE_CHECKING:
    from tensorkeep.core.tree.selection import Patterns

AS_STOCK: Any = "torch.save"  # the target of callers of `torch.save`, which never looks at the name


def save(
    obj: object,
    f: Place,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    compact: bool = True,
    drop: Patterns = (),
    drop_scratch: bool = False,
    arrays: Literal["pickle", "records"] = "pickle",
    durable: bool | None = None,
    target: Literal["torch", "libtorch"] = "torch",
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> None:
    """Save `obj` as `torch.save` does, in a file that stock torch opens.

    Args:
        f: A path or URL, which is replaced atomically, or a binary file object. A name that
            ends in .safetensors gets that format, as `torch.load` expects of it.
        compact: Write only the bytes that the tensors reach. Sharing is kept either way.
        drop: Shell patterns over the paths to leave out. `obj` itself is not changed.
        drop_scratch: Also empty the work buffers that modules keep between calls.
        arrays: "records" stores large numpy arrays as tensors are stored: at their own size, and
            readable in part. Stock then needs `weights_only=False`.
        durable: Whether to wait for the disk. By default, only when a file is replaced.
        target: "libtorch" writes a file that `torch::pickle_load` reads, or refuses.
        progress: True for a line on stderr, or a function of (bytes done, bytes in all).
        storage_options: For fsspec, if `f` is a URL.
    """
    protocol = pickle.DEFAULT_PROTOCOL if pickle_protocol is None else pickle_protocol
    protocol = pickle.HIGHEST_PROTOCOL if protocol < 0 else protocol
    if protocol > pickle.HIGHEST_PROTOCOL:
        raise UsageError(f"pickle_protocol must be at most {pickle.HIGHEST_PROTOCOL}")
    if target not in ("torch", "libtorch", AS_STOCK):
        raise UsageError(f"target is 'torch' or 'libtorch', not {target!r}")
    if arrays not in ("pickle", "records"):
        raise UsageError(f"arrays is 'pickle' or 'records', not {arrays!r}")
    is_ours = pickle_module is pickle and protocol >= 2 and _use_new_zipfile_serialization
    f, alignment = resolve(f, storage_options), 64
    if isinstance(f, Url):
        from tensorkeep.formats.opening import writable

        writable(f)
    with about(name := name_of(f)):
        if name.endswith(".safetensors") and target != AS_STOCK:
            if target == "libtorch" or not _use_new_zipfile_serialization:
                raise UsageError(
                    "the name asks for safetensors, and the options for another format"
                )
            from tensorkeep.api.named_tensors import safetensors_file

            named = safetensors_file(obj, drop)
            with (
                downloading(named.storages) as named.storages,
                reporting(progress),
                open_sink(f, durable=durable, size=named.size) as sink,
            ):
                named.write(sink)
            return
        if sys.modules.get("torch") or not is_ours:
            from tensorkeep.frameworks.torch import stock

            alignment = stock.alignment()
            if not is_ours or stock.skips_data():
                if drop or drop_scratch or target == "libtorch" or arrays != "pickle":
                    raise UsageError(
                        "drop=, drop_scratch=, arrays= and target= need the zip format, the "
                        "standard pickle module and protocol 2 or later"
                    )
                options = (_use_new_zipfile_serialization, _disable_byteorder_record)
                with open_sink(f, durable=durable) as sink:
                    stock.save(obj, sink, pickle_module, protocol, *options)
                return
        with collector_paused():
            plain = PlainData()
            tree = capture(obj, protocol=protocol, array_records=arrays == "records", shared=plain)
            tree = _edited(tree, drop, drop_scratch, target)
            if (drop or drop_scratch) and not compact:  # or dropped bytes could stay in a storage
                tree = zero_unreached(tree)
            tree, table = compact_with_table(tree, plain) if compact else (tree, None)
            pickled = write_pickle(tree, table, protocol=2 if target == "libtorch" else protocol)
            with downloading(pickled.storages) as storages:
                file = ZipFile(
                    Pickled(pickled.data, storages),
                    alignment=alignment,
                    byteorder_record=not _disable_byteorder_record,
                )
                with reporting(progress), open_sink(f, durable=durable, size=file.size) as sink:
                    file.write(sink)
            # Before the collector is back, or it would walk them all.
            del tree, plain, table, pickled, storages, file


def dumps(obj: object, **options: Any) -> bytes:
    """The bytes of the file that `save` would write, given the same options."""
    buffer = io.BytesIO()
    save(obj, buffer, **options)
    return buffer.getvalue()


def _edited(tree: Node, drop: Patterns, drop_scratch: bool, target: str) -> Node:
    if drop != ():
        from tensorkeep.core.tree.selection import select

        tree = select(tree, drop=drop).tree
    if drop_scratch:
        from tensorkeep.core.tree.scratch import without_scratch

        tree = without_scratch(tree).tree
    if target == "libtorch":
        from tensorkeep.pickling.libtorch import for_libtorch

        tree = for_libtorch(tree)
    return tree
