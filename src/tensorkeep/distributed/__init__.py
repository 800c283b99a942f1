"""What plugs into `torch.distributed`. Each name is imported when it is first used."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tensorkeep.frameworks import require_supported_torch

if TYPE_CHECKING:
    from tensorkeep.distributed.objects import broadcast_object, receive_object, send_object
    from tensorkeep.distributed.storage import LoadPlanner, Reader, Writer

__all__ = ["LoadPlanner", "Reader", "Writer", "broadcast_object", "receive_object", "send_object"]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        require_supported_torch()
        module = "objects" if name.endswith("_object") else "storage"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
