"""torch's serialization settings, and the rare modes of saving that only stock itself can serve."""

from __future__ import annotations

import io
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import serialization

from tensorkeep.core.tree.nodes import Inert
from tensorkeep.errors import UsageError
from tensorkeep.files.sinks import Sink
from tensorkeep.frameworks.stand_ins import StandIn


def _setting(name: str, default: Any) -> Any:
    """The settings came with torch 2.7, and whoever has changed one has imported them."""
    return getattr(sys.modules.get("torch.utils.serialization.config"), name, default)


def alignment() -> int:
    return int(_setting("save.storage_alignment", 64))


def maps_by_default() -> bool:
    return bool(_setting("load.mmap", False))


def default_byteorder() -> str:
    chosen = serialization.get_default_load_endianness()
    name = chosen.name.lower() if chosen else "little"
    return sys.byteorder if name == "native" else name


def skips_data() -> bool:
    """Inside `torch.serialization.skip_data`."""
    return bool(serialization._serialization_tls.skip_data)


def makes_fake_tensors() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def has_custom_packages() -> bool:
    """Whether `register_package` has put anything ahead of the CPU's own handling."""
    _, tagger, _ = serialization._package_registry[0]
    return tagger is not serialization._cpu_tag


def save(obj: object, sink: Sink, pickle_module: Any, *args: Any) -> None:
    stock_save: Any = getattr(serialization.save, "tensorkeep_replaces", serialization.save)
    stock_save(obj, _SinkFile(sink), _with_guarded_pickler(pickle_module), *args)


def _with_guarded_pickler(pickle_module: Any) -> Any:
    """Any pickler but ours would save our stand-ins, and not what they stand for."""

    class Pickler(pickle_module.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            if issubclass(type(obj), Inert | StandIn):
                raise UsageError(
                    f"{obj!r} needs the zip format, the standard pickle module and protocol 2 or "
                    "later",
                    "Save with the defaults",
                )
            return getattr(super(), "reducer_override", lambda _: NotImplemented)(obj)

    return SimpleNamespace(**vars(pickle_module) | {"Pickler": Pickler})


class _SinkFile(io.RawIOBase):
    """What stock writes to: a sink, in which it may skip ahead."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write(self, data: Any) -> int:
        self._sink.write(raw := memoryview(data).cast("B"))
        return len(raw)

    def seek(self, gap: int, whence: int = 0) -> int:
        if whence != io.SEEK_CUR or gap < 0:
            raise io.UnsupportedOperation("seek")
        self._sink.skip(gap)
        return 0
