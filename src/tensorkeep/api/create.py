"""`create`: an ordinary file that is written as it is filled."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tensorkeep.api.named_tensors import dense_tensor, named_tensor, safetensors_file
from tensorkeep.core.compaction import compact_with_table, on_storages
from tensorkeep.core.progress import Progress
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node, expect_dict
from tensorkeep.errors import MismatchError, UnsavableError, UsageError, about, printable
from tensorkeep.files.partial import PartialFile
from tensorkeep.files.places import Place, StorageOptions, name_of, resolve
from tensorkeep.formats.opening import writable
from tensorkeep.formats.zip.journal import JournalWriter, Rows
from tensorkeep.formats.zip.writer import ZipFile
from tensorkeep.frameworks.capture import capture, downloading
from tensorkeep.pickling.writer import write_pickle


def create(
    f: Place,
    *,
    durable: bool | None = None,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> CheckpointWriter:
    """Start a checkpoint of a dict, which may grow larger than memory. Use it in a `with` block.

    `f` gets the new file when the block ends, and stays as it was after an exception. Under a
    name that ends in .safetensors it takes only tensors, and is copied into that format at the end.

    Args:
        durable: As for `save`.
        progress: For the copy at the end, if there is one.
    """
    return CheckpointWriter(writable(resolve(f, storage_options)), durable, progress)


class CheckpointWriter:
    """A dict that is written as it is filled. Use it from one thread."""

    def __init__(self, f: Place, durable: bool | None, progress: Progress) -> None:
        self._name, self._progress = name_of(f), progress
        self._is_safetensors = self._name.endswith(".safetensors")
        self._owner = os.getpid()
        self._entries: dict[Any, Node | Rows] = {}
        self._failure: BaseException | None = None  # that left an entry half written
        with ExitStack() as on_failure:
            self._file = on_failure.enter_context(PartialFile(f, durable))
            self._journal = on_failure.enter_context(JournalWriter(self._file.sink))
            self._resources: ExitStack | None = on_failure.pop_all()

    def __setitem__(self, key: str | int, value: object) -> None:
        """Write whatever `save` takes. It may be changed or freed as soon as this returns."""
        with about(self._name):
            self._check(key)
            value = named_tensor(key, value) if self._is_safetensors else value
            tree, table = compact_with_table(capture({key: value}))
            note = write_pickle(tree, table)
            with self._writing(), downloading(note.storages) as storages:
                written = self._journal.add_entry(note.data, storages)
            moved = on_storages(tree, table, dict(zip(note.storages, written, strict=True)))
            self._entries[key] = expect_dict(moved)[key]

    def append(self, key: str | int, rows: object) -> None:
        """Add a tensor's or an array's rows to the tensor `key`, which the first call makes."""
        with about(self._name):
            self._check(key)
            new = _as_rows(key, rows)
            new = named_tensor(key, new) if self._is_safetensors else new
            grown = self._entries.get(key, Rows(new.dtype, new.shape[1:]))
            if type(grown) is not Rows:
                cause = f"{key!r} was set whole, so it cannot grow"
                raise UsageError(cause, "Append all of its rows", paths=[str(key)])
            if (grown.dtype, grown.shape) != (new.dtype, new.shape[1:]):
                raise MismatchError(
                    f"{key!r} has rows of {grown.dtype}{list(grown.shape)}, and these are of "
                    f"{new.dtype}{list(new.shape[1:])}",
                    "Cast or reshape them. The first dimension counts the rows",
                    paths=[str(key)],
                )
            storage = new.row_major()
            with self._writing(), downloading([storage]) as (fetched,):
                self._journal.add_rows(key, grown, fetched)
            grown.count += new.shape[0]
            self._entries[key] = grown

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def close(self) -> None:
        """Finish the file, and put it in its place. A forked child leaves that to its parent."""
        if self._owner != os.getpid():
            return
        if self._failure:
            cause = "nothing was saved, as an earlier write failed"
            raise UsageError(cause, file=self._name) from self._failure
        resources, self._resources = self._resources, None
        if resources is None:
            return
        with resources, about(self._name):
            entries = self._entries.items()
            tree = {k: v.tensor() if isinstance(v, Rows) else v for k, v in entries}
            pickled = write_pickle(tree)
            if self._journal.finish(pickled) and not self._is_safetensors:
                self._file.commit()
            else:
                # Rows of several tensors lie interleaved, and a .pt file has each in one piece.
                self._journal.read_from(self._file.read_back())
                file = safetensors_file(tree) if self._is_safetensors else ZipFile(pickled)
                self._file.commit_other(file.write)

    def __enter__(self) -> CheckpointWriter:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if failure is None:
            self.close()
        else:
            self._abandon(failure)

    def __repr__(self) -> str:
        return f"<CheckpointWriter {printable(self._name)}>"

    def _check(self, key: object) -> None:
        if self._resources is None:
            raise UsageError("it is closed, or an earlier write failed") from self._failure
        if self._owner != os.getpid():
            raise UsageError("a forked process cannot write to it", "Send the rows to its parent")
        if type(key) not in (str, int):
            raise UsageError(f"a key is text or an integer, not {key!r:.80}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as failure:
            self._failure = failure
            self._abandon(failure)
            raise

    def _abandon(self, failure: BaseException) -> None:
        resources, self._resources = self._resources, None
        if resources:
            resources.__exit__(type(failure), failure, None)


def _as_rows(key: object, rows: Any) -> Tensor:
    if not ((node := dense_tensor(rows)) and node.shape):
        raise UnsavableError(
            f"the rows for {key!r} are not a dense tensor or array with a first dimension",
            "To add a single row, pass row[None]",
            paths=[str(key)],
        )
    return node
