"""What the Checkpointer needs of a way to keep checkpoints. Which ones to keep is not its job."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from tensorkeep.errors import FormatError, UsageError
from tensorkeep.training import OWN_KEY

_VERSION = 1
_T = TypeVar("_T")


@dataclass(frozen=True)
class Header:
    """What a checkpoint says about itself."""

    step: int
    metrics: dict[str, Any]
    serial: int  # counts the saves in its folder, so it orders them even after a step back
    abandoned: tuple[int, ...]  # the serials of the checkpoints that a rollback left behind
    objects: tuple[str, ...]  # the names that hold state; the other names are plain values

    def entries(self) -> dict[str, Any]:
        """As plain data, to stand beside the user's entries."""
        own = {"serial": self.serial, "abandoned": self.abandoned, "objects": self.objects}
        return {"step": self.step, "metrics": self.metrics, OWN_KEY: {"version": _VERSION, **own}}

    @classmethod
    def of(cls, entries: Any) -> Header | None:
        """The reverse of `entries`, or None if a Checkpointer did not write them."""
        own = entries.get(OWN_KEY) if isinstance(entries, dict) else None
        if not isinstance(own, dict) or "serial" not in own:
            return None
        if own.get("version") != _VERSION:
            raise UsageError("a newer tensorkeep wrote this checkpoint", "Upgrade to restore it")
        try:
            abandoned, objects = tuple(map(int, own["abandoned"])), tuple(map(str, own["objects"]))
            step, metrics = int(entries["step"]), dict(entries["metrics"])
            return cls(step, metrics, int(own["serial"]), abandoned, objects)
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise FormatError(f"its step and metrics cannot be read ({error!r})") from None


class CheckpointStore(Protocol):
    """`snapshot`, `restore` and `gather` are called on every rank, from the caller's thread.

    The rest are called on rank 0 alone, from any thread, and so must not talk to other ranks.
    """

    suffix: str  # of its checkpoints' names
    rank: int

    def snapshot(
        self, path: str, header: Header, objects: Mapping[str, Any], values: Mapping[str, Any]
    ) -> Callable[[], None]:
        """Copy the objects' state, the values and the random state, and return what writes them.

        That is called once, on every rank, in the background. When it returns on rank 0, all of
        the checkpoint is durable. Until then, whatever was at `path` is still whole.
        """

    def restore(self, path: str, objects: Mapping[str, Any]) -> dict[str, Any]:
        """Put the objects and the random state back, and return the plain values."""

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value, in order of rank."""

    def header(self, path: str) -> Header | None:
        """None if a Checkpointer did not write it. A `TensorkeepError` if it is damaged."""

    def verify(self, path: str) -> None:
        """Read all of it, and raise a `TensorkeepError` if it is damaged."""

    def delete(self, path: str) -> None: ...

    def close(self) -> None:
        """Free the snapshot's buffers. The store may still be used afterwards."""
