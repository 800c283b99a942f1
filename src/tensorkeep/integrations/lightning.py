"""Lightning's checkpoints through tensorkeep: `Trainer(plugins=[CheckpointIO()])`."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from tensorkeep.api.patch import load_for_stock_caller
from tensorkeep.api.save import AS_STOCK, save
from tensorkeep.files import places
from tensorkeep.files.places import Path, StorageOptions

__all__ = ["CheckpointIO"]


def _interfaces() -> tuple[type, ...]:
    """`lightning` and `pytorch_lightning` each have their own, and check plug-ins against it."""
    homes = {
        "lightning": "lightning.fabric.plugins",
        "lightning_fabric": "lightning_fabric.plugins",
    }
    found = [home for package, home in homes.items() if importlib.util.find_spec(package)]
    if not found:
        raise ModuleNotFoundError(
            "Lightning is not installed. Install it with: pip install 'tensorkeep[lightning]'",
            name="lightning",
        )
    return tuple(importlib.import_module(home).CheckpointIO for home in found)


if TYPE_CHECKING:
    _Interface = object
else:
    _Interface, *_others = _interfaces()


class CheckpointIO(_Interface):
    """Saves and loads the checkpoints of a Lightning `Trainer` or `Fabric`.

    Args:
        allow: Classes that checkpoints may hold, such as those of hyperparameters. Any other
            is an error, as it is with Lightning's own plug-in.
        durable: Whether to wait for the disk. Lightning deletes the previous checkpoint as soon
            as a save returns, so without this a power cut can take both.
        storage_options: For fsspec, if checkpoints are at URLs.
    """

    def __init__(
        self, *, allow: Any = (), durable: bool = True, storage_options: StorageOptions = None
    ) -> None:
        super().__init__()
        self._allow = allow
        self._durable = durable
        self._storage_options = dict(storage_options or {})

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Path, storage_options: StorageOptions = None
    ) -> None:
        options = {**self._storage_options, **(storage_options or {})}
        path = places.resolve(path, options)
        places.make_folder(places.sibling(path, "") or ".")
        save(checkpoint, path, durable=self._durable, target=AS_STOCK)

    def load_checkpoint(
        self, path: Path, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> Any:
        return load_for_stock_caller(
            path,
            map_location,
            weights_only=weights_only,
            allow=self._allow,
            storage_options=self._storage_options,
        )

    def remove_checkpoint(self, path: Path) -> None:
        places.remove(places.resolve(path, self._storage_options), folder=True)


if not TYPE_CHECKING:
    for _other in _others:
        _other.register(CheckpointIO)
