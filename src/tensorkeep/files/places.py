"""Turns what callers pass as `f` into a source to read or a sink to write.

A public function calls `resolve` once, and from then on a URL carries its `storage_options`.
Everything here treats paths and URLs alike. fsspec is imported only when a URL needs it.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import IO, TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote

from tensorkeep.errors import UsageError
from tensorkeep.files import system, urls
from tensorkeep.files.access import ANYONE
from tensorkeep.files.folders import Folder
from tensorkeep.files.sinks import Sink, StreamSink
from tensorkeep.files.sources import Source, open_local, open_stream
from tensorkeep.files.versions import ABSENT, Version, local_version

if TYPE_CHECKING:
    from tensorkeep.remote.store import Store

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Place = Path | IO[bytes]
StorageOptions = Mapping[str, Any] | None  # for fsspec
_Given = TypeVar("_Given")
_PATHS = (bytes, os.PathLike)


def resolve(place: _Given, options: StorageOptions) -> _Given | str:
    """A path as text, or a URL with its options, which are the only ones that its store gets."""
    if (path := path_of(place)) is None:
        return place
    if not urls.is_url(path) or (isinstance(path, urls.Url) and options is None):
        return path
    return urls.with_options(path, dict(options or {}))


def path_of(place: object) -> str | None:
    """The path or URL that `place` is, if it is one. A `file://` URL becomes its path."""
    if isinstance(place, str):
        path = place
    elif not isinstance(place, _PATHS):
        return None
    elif isinstance(place, bytes) and b"\0" in place:
        raise UsageError("these bytes are no path", "For the bytes of a file, use tensorkeep.loads")
    else:
        path = os.fsdecode(place)
    if not path.startswith("file://"):
        return path
    from urllib.request import url2pathname

    # fsspec takes what follows as it is, while `pathlib.Path.as_uri` escapes it.
    path = path.removeprefix("file://")
    return path if unquote(path) == path and os.name != "nt" else url2pathname(path)


def is_remote(place: object) -> bool:
    return urls.is_url(path_of(place) or "")


def name_of(place: Place | Source | Folder) -> str:
    """What to call `place` in a message. It has no credentials, so it is not for opening."""
    name = path_of(place) or getattr(place, "name", None)
    if not isinstance(name, str):
        return f"<{type(place).__name__}>"
    return urls.shown(name) if urls.is_url(name) else name


def base_name(place: Path) -> str:
    """The last name in `place`."""
    path = _text(place)
    return urls.split(path)[1] if urls.is_url(path) else os.path.basename(os.path.normpath(path))


def child(folder: Path, name: str) -> str:
    path = _text(folder)
    return urls.join(path, name) if urls.is_url(path) else os.path.join(path, name)


def sibling(place: Path, name: str) -> str:
    """The place of `name` in the folder that `place` is in."""
    path = _text(place)
    return child(urls.split(path)[0] if urls.is_url(path) else os.path.dirname(path), name)


def parent(place: Path) -> str:
    path = _text(place)
    return (
        urls.split(path)[0] if urls.is_url(path) else os.path.dirname(os.path.normpath(path)) or "."
    )


def absolute(place: Path) -> str:
    """So that a later change of the working directory does not move it."""
    return path if urls.is_url(path := _text(place)) else os.path.abspath(path)


def exists(place: Path) -> bool:
    """Whether there is a file or a folder. A store that cannot say raises."""
    path = _text(place)
    return _store(path).exists() if urls.is_url(path) else os.path.exists(path)


def same_file(a: Place, b: Place) -> bool:
    """Whether writing to one would change the other, through links and open files too."""
    paths = [path_of(a) or "", path_of(b) or ""]
    if all(map(urls.is_url, paths)):
        return _store(paths[0]).is_same(_store(paths[1]))
    if any(map(urls.is_url, paths)):
        return False
    try:
        return a is b or os.path.samestat(_stat(a), _stat(b))
    except (OSError, AttributeError, ValueError):  # not there yet, or only in memory
        return all(paths) and os.path.realpath(paths[0]) == os.path.realpath(paths[1])


def make_folder(place: Path) -> None:
    """Make a folder and its parents, where there are such things: an object store has none."""
    if urls.is_url(path := _text(place)):
        _store(path).make_folder()
    else:
        system.make_durable_folders(path)


def version_of(place: Path) -> Version | None:
    """What is there now, to expect of a later write or removal. Take it before you read.

    None for a store that will not say, since the job may only write.
    """
    if urls.is_url(path := _text(place)):
        with suppress(PermissionError):
            return _store(path).version()
        return None
    version = local_version(path)
    time.sleep(version.seconds_to_settle)
    return version


def remove(
    place: Path,
    *,
    folder: bool = False,
    expected: Version | None = None,
) -> bool:
    """Delete a file, or with `folder` a folder and all in it, and say whether it is gone.

    With `expected`, it stays if it has changed since, or if a process has it open for writing.
    """
    if not urls.is_url(path := _text(place)):
        if not folder and os.path.isdir(path) and not os.path.islink(path):
            raise IsADirectoryError(errno.EISDIR, "It is a folder, not a file", path)
        from tensorkeep.files import commit

        return commit.remove(path, expected)
    store = _store(path)
    if expected is not None and store.version() not in (expected, ABSENT):
        return False
    with suppress(FileNotFoundError):
        store.remove(folder=folder)
    return True


def open_folder(place: Place | Source) -> Folder | None:
    """The folder that `place` names, if it is one."""
    if (path := path_of(place)) is None:
        return None
    if urls.is_url(path):
        return _store(path).as_folder()
    return Folder(path) if os.path.isdir(path) else None


def folder_of(source: Source) -> Folder | None:
    """The folder that a file is in, if it was opened by name."""
    return source.folder or (Folder(os.path.dirname(source.path)) if source.path else None)


def open_source(place: Place | Source) -> Source:
    if isinstance(place, Source):
        return place
    if (path := path_of(place)) is not None:
        return _store(path).open() if urls.is_url(path) else open_local(path)
    if not hasattr(place, "read"):
        raise AttributeError(f"expected a path or a file object with `read`, not {type(place)}")
    return open_stream(place, name_of(place))  # type: ignore[arg-type]


def open_sink(
    place: Place,
    *,
    durable: bool | None = None,
    expected: Version | None = None,
    widest_mode: int = ANYONE,
    replaces: Sequence[str] = (),
    size: int | None = None,
) -> AbstractContextManager[Sink]:
    """A sink whose content takes effect when the `with` block ends without an error.

    Knowing the `size` makes a small file quicker.
    """
    if (path := path_of(place)) is not None:
        if urls.is_url(path):
            return _store(path).write(expected)
        from tensorkeep.files.commit import Terms, write_path

        return write_path(path, Terms(durable, expected, widest_mode, replaces), size)
    if not hasattr(place, "write"):
        raise AttributeError(f"expected a path or a file object with `write`, not {type(place)}")
    return StreamSink(place, durable=bool(durable))  # type: ignore[arg-type]


def _text(place: Path) -> str:
    return path_of(place) or os.fsdecode(place)


def _stat(place: Any) -> os.stat_result:
    return os.stat(path_of(place) or place.fileno())


def _store(url: str) -> Store:
    from tensorkeep.remote import connect

    # With no options in place of lost ones, a write could go to another server.
    assert isinstance(url, urls.Url), "a URL must be resolved, and be extended only by `child`"
    return connect(str(url), url.options)
