"""`load` and `loads`."""

from __future__ import annotations

import importlib.util
import io
import pickle
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal

from tensorkeep.api.trust import Trust
from tensorkeep.core.compaction.apply import narrow
from tensorkeep.core.gc import collector_paused
from tensorkeep.core.progress import Progress
from tensorkeep.core.tree.nodes import Table
from tensorkeep.core.tree.selection import Patterns, select
from tensorkeep.errors import ProgramError, UsageError
from tensorkeep.files.places import Place, StorageOptions, is_remote, open_source, path_of
from tensorkeep.formats.detect import open_document
from tensorkeep.formats.document import Document, ReadOptions

if TYPE_CHECKING:
    from tensorkeep.frameworks.numpy import NumpyMaterializer
    from tensorkeep.frameworks.torch.map_location import MapLocation
    from tensorkeep.frameworks.torch.materialize import TorchMaterializer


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
    trust = Trust(weights_only, allow, pickle_module)
    _check_arguments(f, framework, map_location, mmap, pickle_load_args)
    byteorder, needs_stock = "little", pickle_module not in (None, pickle)
    if framework == "torch":
        from tensorkeep.frameworks.torch import stock

        mmap = stock.maps_by_default() if mmap is None else mmap
        byteorder = stock.default_byteorder()
        needs_stock = needs_stock or stock.skips_data() or stock.makes_fake_tensors()

    def load_with_stock() -> Any:
        if only or framework != "torch":
            raise UsageError("only stock torch can load this, which has no only= or framework=")
        place: Any = path_of(f) or f
        if is_remote(f):
            with closing(open_source(f, storage_options)) as source:
                place = io.BytesIO(source.read(0, source.size))
        mapped = bool(mmap) and isinstance(place, str)
        options = {"weights_only": not trust.complete, "mmap": mapped, **pickle_load_args}
        allowed = trust.permissions().pairs()
        return stock.load(place, map_location, pickle_module, allowed, **options)

    if needs_stock:
        return load_with_stock()
    options = ReadOptions(
        pickle_load_args.get("encoding"), byteorder, storage_options=storage_options
    )
    try:
        document = open_document(f, options)
    except ProgramError:
        if not trust.complete:
            raise
        return load_with_stock()
    with document:
        # A caller of torch.load who trusts a TorchScript file expects a module that runs.
        wants_script = trust.for_stock_caller and document.format == "torchscript"
        if not (trust.complete and (document.reading.side_effects or wants_script)):
            with collector_paused():
                tree, table = document.tree, document.table
                if only:
                    tree = select(tree, only=only).tree
                    tree = tree if mmap else narrow(tree)
                    table = Table.of(tree)
                maker = _materializer(document, trust, framework, map_location)
                trust.refuse_foreign(maker, table, document.reading.side_effects)
                maker.read(table, verify=verify, mapped=bool(mmap), progress=progress)
                return trust.make(maker, tree, document.name, python=document.python)
        document.sources[0].consumed(0)
    return load_with_stock()


def loads(data: bytes | bytearray | memoryview, **options: Any) -> Any:
    """As `load`, from the bytes of a file."""
    return load(io.BytesIO(data), **options)


def _check_arguments(
    f: Place, framework: str, map_location: object, mmap: bool | None, rest: dict[str, Any]
) -> None:
    for name in rest.keys() - {"encoding", "errors", "fix_imports", "buffers"}:
        raise TypeError(f"load() got an unexpected keyword argument {name!r}")
    if mmap and path_of(f) is None:
        raise UsageError("f must be a file path in order to use the mmap argument")
    if framework not in ("torch", "numpy"):
        raise UsageError(f"framework is 'torch' or 'numpy', not {framework!r}")
    if framework == "numpy" and map_location not in (None, "cpu"):
        raise UsageError("numpy arrays are always on the CPU, so leave map_location out")
    if framework == "torch" and not importlib.util.find_spec("torch"):
        raise ModuleNotFoundError(
            "torch is not installed. Install it, or pass framework='numpy'", name="torch"
        )


def _materializer(
    document: Document, trust: Trust, framework: str, map_location: MapLocation
) -> TorchMaterializer | NumpyMaterializer:
    permissions, budget = trust.permissions(python=document.python), document.reading.budget
    if framework == "numpy":
        from tensorkeep.frameworks.numpy import NumpyMaterializer

        permissions.forget_torch()
        return NumpyMaterializer(permissions, budget)
    from tensorkeep.frameworks.torch.materialize import TorchMaterializer

    return TorchMaterializer(permissions, budget, map_location)
