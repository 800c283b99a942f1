"""`patch`: routes `torch.save` and `torch.load` here, for code that cannot be changed."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from tensorkeep.api.load import load
from tensorkeep.api.save import AS_STOCK, save
from tensorkeep.errors import UnsafeError
from tensorkeep.frameworks import require_supported_torch
from tensorkeep.frameworks.gate import StockCaller

_lock = threading.Lock()
_active: list[Patch] = []
_originals: list[tuple[Any, str, Any]] = []


def patch() -> Patch:
    """Route `torch.save` and `torch.load` through tensorkeep, from now until it is undone.

    Names that were imported earlier, by `from torch import save`, stay stock's.
    """
    return Patch()


class Patch:
    """Call `undo`, or use it in a `with` block. Stock is back when all patches are undone."""

    def __init__(self) -> None:
        import torch

        require_supported_torch()
        with _lock:
            if not _active:
                as_stock = functools.partial(save, target=AS_STOCK)
                for name, ours in (("save", as_stock), ("load", load_for_stock_caller)):
                    routed = _routed(ours, getattr(torch.serialization, name))
                    for module in (torch, torch.serialization):
                        _originals.append((module, name, getattr(module, name)))
                        setattr(module, name, routed)
            _active.append(self)

    def undo(self) -> None:
        with _lock:
            if self in _active:
                _active.remove(self)
            while _originals and not _active:
                setattr(*_originals.pop())

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def load_for_stock_caller(*args: Any, weights_only: bool | None = None, **options: Any) -> Any:
    try:
        return load(*args, weights_only=StockCaller(weights_only), **options)  # type: ignore[arg-type]
    except UnsafeError as error:
        if weights_only is False:
            raise
        # Callers look for stock's words to tell a refusal from a damaged file.
        cause = f"Weights only load failed: {error.cause}"
        raise type(error)(cause, error.advice, file=error.file, paths=error.paths) from None


def _routed(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)  # some libraries inspect the signature
    def routed(*args: Any, **kwargs: Any) -> Any:
        return ours(*args, **kwargs)

    vars(routed)["tensorkeep_replaces"] = stock  # how rare modes reach stock without recursing
    return routed
