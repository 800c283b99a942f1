"""An archive that holds one checkpoint stands for it."""

from __future__ import annotations

from contextlib import ExitStack

from tensorkeep.formats import wrong_files
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.search import Failure, find_checkpoints
from tensorkeep.interop.archives.folder import ArchiveFolder


def only_checkpoint(archive: ArchiveFolder, options: ReadOptions) -> Document:
    """The one checkpoint of an archive. Settings and numpy's files count only if they are alone."""
    if archive.contents.damage and not options.salvage:
        raise archive.contents.damage
    with ExitStack() as others:
        candidates, paths = _candidates(archive, options, others)
        if not candidates:
            raise archive.contents.damage or wrong_files.no_checkpoint(archive.contents)
        if len(candidates) > 1:
            raise wrong_files.several_checkpoints(archive.name, paths)
        ((chosen, document),) = candidates.items()
        if not isinstance(document, Document):
            raise document
        others.pop_all()
    document.folder = archive.name
    document.passed_over = [path for path in paths if path != chosen]
    return document


def _candidates(
    archive: ArchiveFolder, options: ReadOptions, cleanup: ExitStack
) -> tuple[dict[str, Document | Failure], list[str]]:
    """Up to two that the archive may stand for, left open, and the paths of all checkpoints."""
    best: dict[str, Document | Failure] = {}
    best_rank, paths = 0, []
    for found in find_checkpoints(archive, options):
        if not (result := found.document or found.error) or result is archive.contents.damage:
            continue
        paths.append(found.path + "/" * found.is_folder)
        if (rank := _rank(found.document)) > best_rank:
            cleanup.close()
            best, best_rank = {}, rank
        if rank == best_rank and len(best) < 2:
            best[paths[-1]] = result
            if found.document:
                cleanup.callback(found.document.close)
                found.document = None  # so that the search leaves it open
    return best, sorted(paths)


def _rank(document: Document | None) -> int:
    """2 for tensors or an unreadable file, 1 for numpy arrays alone, and 0 for neither."""
    if document is None or document.table.bare:
        return 2
    return max((1 if view.array else 2 for view in document.table.views), default=0)
