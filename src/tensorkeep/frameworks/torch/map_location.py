"""`map_location`, with stock's meaning."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import serialization

from tensorkeep.errors import UsageError

MapLocation = Callable[[Any, str], Any] | torch.device | str | dict[str, str] | None


def has_custom_packages() -> bool:
    """Whether `register_package` has put anything ahead of the CPU's own handling."""
    _, tagger, _ = serialization._package_registry[0]
    return tagger is not serialization._cpu_tag


class Placer:
    def __init__(self, map_location: MapLocation) -> None:
        if isinstance(map_location, bytes):
            map_location = map_location.decode()
        if not (
            isinstance(map_location, str | dict | torch.device | None) or callable(map_location)
        ):
            raise TypeError(
                f"map_location takes a device, a dict or a function, not {map_location!r:.80}"
            )
        self._given = map_location
        self._needs_storages = callable(map_location) or has_custom_packages()

    def target(self, location: str) -> str | None:
        """Where a storage saved from `location` goes, or None if only `place` can tell."""
        return None if self._needs_storages else self._mapped(location)

    def device(self, location: str) -> torch.device | None:
        """As `target`, with its index filled in. It raises if this machine lacks the device."""
        if self._needs_storages:
            return None
        return self.place(torch.UntypedStorage(0, device="cpu"), location).device

    def place(self, storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
        placed = self._given(storage, location) if callable(self._given) else None
        if placed is None:
            with _explaining(target := self._mapped(location)):
                target = "cpu" if target.startswith("cpu:") else target
                placed = serialization.default_restore_location(storage, target)
        return placed._untyped_storage if isinstance(placed, torch.TypedStorage) else placed

    def move(self, tensor: torch.Tensor, location: str) -> torch.Tensor:
        """For the tensors of devices that have no storages."""
        with _explaining(target := self._mapped(location)):
            return tensor.to(target)

    @contextmanager
    def told_to_torch(self) -> Iterator[None]:
        """Wrapper subclasses, such as DTensor, look for `map_location` there."""
        shared = serialization._serialization_tls
        before, shared.map_location = shared.map_location, self._given
        try:
            yield
        finally:
            shared.map_location = before

    def _mapped(self, location: str) -> str:
        if isinstance(self._given, dict):
            return str(self._given.get(location, location))
        return location if self._given is None or callable(self._given) else str(self._given)


@contextmanager
def _explaining(target: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, AssertionError, ImportError) as error:
        raise UsageError(
            f"its tensors belong on {target!r:.80}, which this machine cannot use",
            "Pass map_location='cpu' or another device. torch says: "
            f"{str(error).split('. ')[0]:.200}",
        ) from error
