"""Lightning's checkpoints through tensorkeep: `Trainer(plugins=[CheckpointIO()])`."""

from __future__ import annotations

import importlib
import importlib.util
import signal
import sys
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tensorkeep.api.patch import load_for_stock_caller
from tensorkeep.api.save import AS_STOCK, save
from tensorkeep.errors import TensorkeepWarning, about, printable
from tensorkeep.files import places
from tensorkeep.files.places import Path, StorageOptions
from tensorkeep.formats.zip.writer import ZipFile
from tensorkeep.frameworks.capture import capture
from tensorkeep.runs.run import read_run
from tensorkeep.training.background import Background, Snapshots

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
        durable: Whether to wait for the disk. Without this, a power cut can take both the new
            checkpoint and the one that Lightning deleted for it.
        background: Write while training goes on. A file is then there only after the next save,
            the end of `fit`, or `wait`.
        storage_options: For fsspec, if checkpoints are at URLs.
    """

    def __init__(
        self,
        *,
        allow: Any = (),
        durable: bool = True,
        background: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        self._allow = allow
        self._durable, self._in_background = durable, background
        self._storage_options = dict(storage_options or {})
        self._background, self._snapshots = Background(), Snapshots()
        self._newest: str | None = None
        self._spared: set[str] = set()  # the last sound checkpoint, which Lightning wanted deleted

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Path, storage_options: StorageOptions = None
    ) -> None:
        self.wait()
        options = {**self._storage_options, **(storage_options or {})}
        place = places.absolute(places.resolve(path, options))
        places.make_folder(places.parent(place))
        if not self._in_background:
            save(checkpoint, place, durable=self._durable, target=AS_STOCK)
            self._newest = place
            return
        copied = self._snapshots.begin(capture(checkpoint))

        def write() -> None:
            with about(places.name_of(place)):
                file = ZipFile.of(copied())
                with places.open_sink(place, durable=self._durable) as sink:
                    file.write(sink)
            self._newest = place

        self._background.start(write)

    def load_checkpoint(
        self, path: Path, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> Any:
        self.wait()
        return load_for_stock_caller(
            path,
            map_location,
            weights_only=weights_only,
            allow=self._allow,
            storage_options=self._storage_options,
        )

    def remove_checkpoint(self, path: Path) -> None:
        """It goes only once the newest checkpoint has been read back, and is sound and finite."""
        place = places.absolute(places.resolve(path, self._storage_options))
        before, self._background = self._background, Background()

        def remove() -> None:
            if failure := before.finish():
                raise failure
            self._remove(place)

        if self._in_background:
            self._background.start(remove)
        else:
            remove()

    def _remove(self, place: str) -> None:
        going = {place}
        newest = None if self._newest == place else self._newest
        if newest and _is_sound(newest):
            going, self._spared = {place, *self._spared} - {newest}, set()
        elif newest and _is_sound(place):
            going, self._spared = self._spared - {place}, {place}
            message = f"{places.name_of(place)} is kept, since a later one is damaged or has NaN"
            warnings.warn(printable(message), TensorkeepWarning, stacklevel=1)
        for each in going:
            places.remove(each, folder=True)

    def wait(self) -> None:
        """Return once the last save is done, or raise what went wrong with it."""
        if failure := self._background.finish():
            raise failure

    def teardown(self) -> None:
        stop = sys.exc_info()[1]
        if isinstance(stop, SystemExit) and type(stop).__name__ == "SIGTERMException":
            stop.code = 128 + signal.SIGTERM  # with Lightning's 0, a scheduler sees a finished job
        try:
            self.wait()
        finally:
            self._snapshots.release()


def _is_sound(place: str) -> bool:
    with suppress(FileNotFoundError), read_run(place) as run:
        return all(step.check() for step in run.steps)
    return False


if not TYPE_CHECKING:
    for _other in _others:
        _other.register(CheckpointIO)
