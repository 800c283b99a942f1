"""What the destination of `convert` stands for: a format, and one file or a set of shards."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from tensorkeep.core.progress import Progress
from tensorkeep.errors import UsageError, listing
from tensorkeep.files import places
from tensorkeep.files.places import Place, StorageOptions
from tensorkeep.tools.write.destination import Destination, meter_for
from tensorkeep.tools.write.draft import Draft
from tensorkeep.tools.write.shards import Shard, ShardSet

_FORMATS = {
    ".safetensors": "safetensors",
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".tar"), "pt"),
}
_NAMES_IN_A_FOLDER = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}


class Target:
    def __init__(self, dst: Place, to: str | None, sharded: bool, options: StorageOptions) -> None:
        if to is not None and to not in _NAMES_IN_A_FOLDER:
            raise UsageError(f"the format to convert to is 'pt' or 'safetensors', not {to!r}")
        self._file = Destination(dst, options)
        self._options = options
        path, named = places.path_of(dst), _FORMATS.get(self._file.suffix)
        is_folder = path is not None and bool(
            path.endswith(("/", os.sep))
            or (sharded and not named)
            or places.open_folder(path, options)
        )
        if not is_folder and named and to and to != named:
            raise UsageError(
                f"loaders go by this name, and would not expect {to}", file=self._file.name
            )
        self.format = to or ("safetensors" if is_folder else named or "")
        if not self.format:
            raise UsageError(
                "the name does not say which format to write",
                "End it in .pt or .safetensors, or in / for a folder, or give --to",
                file=self._file.name,
            )
        self._folder: str | None = None
        if path is not None and is_folder:
            self._folder, self._name = path, _NAMES_IN_A_FOLDER[self.format]
        elif sharded and path is not None and not self._file.wrapper:
            self._folder, self._name = places.sibling(path, "") or ".", places.base_name(path)
        elif sharded:
            raise UsageError(
                "shards need a path or URL, and cannot be compressed", file=self._file.name
            )

    def require_free(self, src: Place, force: bool) -> None:
        if self._folder is None:
            place = self._file.place
            if places.path_of(place) is None and places.same_file(src, place):
                raise UsageError("a file object cannot be both the source and the destination")
            self._file.require_free(force)
        elif not force and (old := ShardSet(self._folder, self._name, self._options).existing()):
            raise UsageError(
                f"it already holds {listing(old, 3)}",
                "Choose another place, or use --force",
                file=places.name_of(self._folder),
            )

    def notes(self) -> Iterator[str]:
        if self._folder is not None and self._name == _NAMES_IN_A_FOLDER["pt"]:
            rival = ShardSet(self._folder, _NAMES_IN_A_FOLDER["safetensors"], self._options)
            if found := rival.existing():
                yield f"The folder also holds {found[0]!r}, which loaders will read instead"

    def write(
        self, drafts: Sequence[Draft], progress: Progress, last_use: Callable[[], None]
    ) -> tuple[list[str], int]:
        """Return the names of the new files, and their size. Several drafts hold flat tensors."""
        meter = meter_for(drafts, progress)
        if self._folder is None:
            size = self._file.write(drafts[0], meter, wrapper=self._file.wrapper, last_use=last_use)
            return [self._file.name], size

        def write(draft: Draft, path: str) -> None:
            # An index must not reach the disk before its shards, nor an old shard go before them.
            done = last_use if draft is drafts[-1] else None
            Destination(path, self._options).write(draft, meter, durable=True, last_use=done)

        shards = [Shard(_sizes(draft, len(drafts)), partial(write, draft)) for draft in drafts]
        with _made(self._folder, self._options):
            names = ShardSet(self._folder, self._name, self._options).replace(shards)
        files = [places.name_of(places.child(self._folder, name)) for name in names]
        return files, sum(draft.file.size for draft in drafts)


def _sizes(draft: Draft, count: int) -> dict[str, int]:
    return {name: tensor.nbytes for name, tensor in draft.expected.items()} if count > 1 else {}


@contextmanager
def _made(folder: str, options: StorageOptions) -> Iterator[None]:
    """Make `folder`. After a failure, take away what was made and is still empty."""
    missing, path = [], os.path.abspath(folder)
    while not places.is_remote(folder) and not os.path.exists(path):
        missing.append(path)
        path = os.path.dirname(path)
    try:
        places.make_folder(folder, options)
        yield
    except BaseException:
        for path in missing:
            with suppress(OSError):
                os.rmdir(path)
        raise
