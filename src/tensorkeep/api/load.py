"""`load` and `loads`."""

from __future__ import annotations

import importlib.util
import io
import os
import pickle
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal

from tensorkeep.api.realize import realize
from tensorkeep.core.gc import paused_for
from tensorkeep.core.progress import Progress, reporting
from tensorkeep.errors import ProgramError, UsageError
from tensorkeep.files.places import Place, StorageOptions, is_remote, path_of, resolve
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.opening import open_document, open_source
from tensorkeep.formats.single_piece import warn_of_piece
from tensorkeep.frameworks.gate import Trust

if TYPE_CHECKING:
    from tensorkeep.core.tree.nodes import Node
    from tensorkeep.core.tree.selection import Patterns
    from tensorkeep.frameworks.torch.materialize import MapLocation


def load(
    f: Place,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    framework: Literal["torch", "numpy"] = "torch",
    only: Patterns = (),
    allow: Any = (),
    verify: bool = True,
    progress: Progress = False,
    storage_options: StorageOptions = None,
    **pickle_load_args: Any,
) -> Any:
    """Load a checkpoint of any format, with the arguments of `torch.load`.

    Args:
        f: A path, a URL or a binary file object.
        weights_only: What becomes of a class that is neither ordinary data nor allowed. Left
            out, it is an inert `Opaque`. With True it is an error. With False it is run.
        mmap: Map the file where its bytes can be used as they are. Those are not verified.
        framework: "numpy" gives arrays, and needs no torch.
        only: Shell patterns over the paths to load. The other tensors are not read.
        allow: Classes and functions that the file may use.
        verify: Check tensors against the file's checksums, where it has any.
        progress: True for a line on stderr, or a function of (bytes done, bytes in all).
        storage_options: For fsspec, if `f` is a URL.
    """
    f = resolve(f, storage_options)
    trust = Trust(weights_only, allow, pickle_module)
    _check_arguments(f, framework, map_location, mmap, pickle_load_args)
    byteorder, needs_stock = None, pickle_module not in (None, pickle)
    if framework == "torch":
        from tensorkeep.frameworks.torch import stock

        mmap = stock.maps_by_default() if mmap is None else mmap
        byteorder = stock.default_byteorder
        needs_stock = needs_stock or stock.skips_data() or stock.makes_fake_tensors()

    encoding = pickle_load_args.get("encoding")
    options = ReadOptions(encoding, byteorder, not mmap, trusted=trust.runs_everything and not only)
    if not needs_stock and (document := _open_unless_it_must_run(f, options, trust)):
        with document, paused_for(document.file_bytes), reporting(progress):
            if document.piece_note and not trust.for_stock_caller:
                warn_of_piece(document)
            if verify and not only:
                document.verify_files()
            return realize(
                _selected(document.tree, only, verify, mmap) if only else document.tree,
                trust,
                document,
                framework=framework,
                map_location=map_location,
                verify=verify,
                mapped=bool(mmap),
                last_use=True,
            )
    if only or framework != "torch":
        raise UsageError("only stock torch can load this, which has no only= or framework=")
    place = _for_stock(f)
    mapped = bool(mmap) and isinstance(place, str)
    return trust.load_with_stock(place, map_location, mmap=mapped, **pickle_load_args)


def loads(data: bytes | bytearray | memoryview, **options: Any) -> Any:
    """As `load`, from the bytes of a file."""
    return load(io.BytesIO(data), **options)


def _check_arguments(
    f: Place, framework: str, map_location: object, mmap: bool | None, rest: dict[str, Any]
) -> None:
    for name in rest and rest.keys() - {"encoding", "errors", "fix_imports", "buffers"}:
        raise TypeError(f"load() got an unexpected keyword argument {name!r}")
    if mmap and path_of(f) is None:
        raise UsageError("f must be a file path in order to use the mmap argument")
    if framework not in ("torch", "numpy"):
        raise UsageError(f"framework is 'torch' or 'numpy', not {framework!r}")
    if framework == "numpy" and map_location not in (None, "cpu"):
        raise UsageError("numpy arrays are always on the CPU, so leave map_location out")
    if framework == "torch" and not (sys.modules.get("torch") or importlib.util.find_spec("torch")):
        raise ModuleNotFoundError(
            "torch is not installed. Install it, or pass framework='numpy'", name="torch"
        )


def _selected(tree: Node, only: Patterns, verify: bool, mmap: bool | None) -> Node:
    from tensorkeep.core.compaction import narrow
    from tensorkeep.core.tree.selection import select

    tree = select(tree, only=only).tree
    return tree if mmap else narrow(tree, verify=verify)


def _open_unless_it_must_run(f: Place, options: ReadOptions, trust: Trust) -> Document | None:
    """None for a trusted file that does more than describe objects, which is left to stock."""
    try:
        document = open_document(f, options)
    except ProgramError:
        if trust.runs_everything:
            return None
        raise
    if trust.leaves_to_stock(document.reading.side_effects, document.format.holds_code):
        with document:
            document.sources[0].consumed(0)
        return None
    return document


def _for_stock(f: Place) -> Any:
    if (path := path_of(f)) is None or (not is_remote(f) and os.path.exists(path)):
        return path or f
    with closing(open_source(f)) as source:
        return io.BytesIO(source.read(0, source.size))
