"""`transform`: every tensor of a checkpoint through the user's function, one at a time."""

from __future__ import annotations

import copy
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from tensorkeep.api.lazy import LazyTensor, lazy_node
from tensorkeep.api.named_tensors import dense_tensor
from tensorkeep.api.open_file import OpenFile
from tensorkeep.core.progress import Meter, Progress, reporting
from tensorkeep.core.report import Line, count_text, listed, size_text
from tensorkeep.core.tensors.views import AnyTensor, Tensor, emptied
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Node, expect_dict, is_tensor
from tensorkeep.core.tree.paths import GONE, Visit, edit, tensors_by_path, walk
from tensorkeep.errors import UsageError
from tensorkeep.files.places import Place, StorageOptions, is_remote, path_of, resolve
from tensorkeep.files.sources import StreamSource
from tensorkeep.files.stored import StoredRange
from tensorkeep.pickling.numpy_arrays import TYPE_CODES
from tensorkeep.tools.rewrite import Rewrite, RewriteReport
from tensorkeep.tools.transforms.embeddings import config_changes
from tensorkeep.values.stream import same_values

Function = Callable[[str, LazyTensor], object]


@dataclass(frozen=True, repr=False)
class TransformReport(RewriteReport):
    source: str
    file_bytes: int
    changed: list[str]
    added: list[str]
    dropped: list[str]

    def _lines(self) -> Iterator[str | Line]:
        facts = f"{self.format}, {size_text(self.file_bytes)}"
        did = "Would transform" if self.dry_run else "Transformed"
        yield Line(f"{did} {self.source} into {self.files[-1]} ({facts})", "heading")
        for verb in ("changed", "added", "dropped"):
            paths = getattr(self, verb)
            yield from listed(f"{verb.title()} {count_text(len(paths), 'tensor')}", paths)
        yield from super()._lines()


def transform(
    src: Place,
    dst: Place,
    function: Function,
    *,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> TransformReport:
    """Write `src` with each tensor replaced by `function(name, lazy_tensor)`, called once for each.

    It returns a tensor, an array or a lazy tensor, a dict of those by name, or None to drop it.
    Lazy tensors are copied without being decoded. The others wait in a temporary file, so only one
    is in memory at a time. Tied tensors stay tied where their results are equal.

    Args:
        dst: As for `convert`.
        dry_run: Call the function and report the changes, but leave `dst` as it is.
        force: Replace `dst` if it exists, even if it is `src`.
    """
    src, dst = resolve(src, storage_options), resolve(dst, storage_options)
    with reporting(progress), Rewrite(src, dst, force=force, dry_run=dry_run) as job:
        job.keep_or_convert()
        before = tensors_by_path(job.tree)
        results = job.enter_context(_Results(OpenFile(job.source), function, dst))
        job.tree = _transformed(job.tree, results.of)
        after = tensors_by_path(job.tree)
        if before and not after:
            advice = "Return each tensor that is to stay, since None drops it"
            raise UsageError("the function dropped every tensor", advice, file=job.source.name)
        job.change_config(config_changes(job.model.config(), before, after))
        return TransformReport(
            **vars(job.write()),
            source=job.source.name,
            file_bytes=job.nbytes,
            changed=[p for p in after if p in before and after[p].identity != before[p].identity],
            added=[path for path in after if path not in before],
            dropped=[path for path in before if path not in after],
        )


class _Results(ExitStack):
    """Calls the function, and keeps the values that it makes beside the destination."""

    def __init__(self, file: OpenFile, function: Function, dst: Place) -> None:
        super().__init__()
        self._file, self._function = file, function
        path = None if is_remote(dst) else path_of(dst)
        above = Path(path).resolve().parents if path else ()  # /tmp may be in memory
        folder = next((each for each in above if os.access(each, os.W_OK)), None)
        self._spool = self.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._source = StreamSource(self._spool, "<results>")
        self._made: dict[Hashable, list[Tensor]] = defaultdict(list)  # by what each was made of

    def of(self, visit: Visit) -> AnyTensor | dict[str, AnyTensor] | None:
        result = self._function(visit.path, lazy_node(self._file, visit.tensor))
        if isinstance(result, Mapping):
            named = enumerate(result.items())
            return {
                name: self._node(each, visit, at) for at, (name, each) in named if each is not None
            }
        return None if result is None else self._node(result, visit)

    def _node(self, value: object, visit: Visit, position: int = 0) -> AnyTensor:
        old = visit.tensor
        lazy = value._saved_as_() if isinstance(value, LazyTensor) else None
        is_slice_of_parameter = type(lazy) is Tensor and old.parameter and not lazy.parameter
        if is_tensor(lazy) and not is_slice_of_parameter:
            return lazy
        if (new := lazy if type(lazy) is Tensor else dense_tensor(value)) is None:
            raise UsageError(
                f"for {visit.path!r} the function gave a {type(value).__name__}, no dense tensor",
                "Return a tensor, an array, a lazy tensor, a dict of those, or None",
                paths=[visit.path],
            )
        made = self._made[old.identity, position]
        if twin := next((each for each in made if same_values(each, new)), None):
            return twin
        made.append(_like(old, new if new is lazy else self._spooled(new, old)))
        return made[-1]

    def _spooled(self, new: Tensor, old: AnyTensor) -> Tensor:
        start = self._spool.seek(0, os.SEEK_END)
        self._spool.writelines(new.row_major().chunks())
        self._spool.flush()
        self._source.size = start + new.nbytes
        stored = StoredRange(self._source, start, new.nbytes, "cpu" if old.is_meta else old.device)
        return Tensor.contiguous(stored, new.dtype, new.shape)


def _like(old: AnyTensor, new: Tensor) -> Tensor:
    """New values, which load as the old ones did: as a parameter, say, or as an array."""
    is_trained = old.requires_grad and new.dtype.kind in ("float", "complex")
    new = replace(new, parameter=old.parameter, requires_grad=is_trained, attributes=old.attributes)
    if type(old) is Tensor and old.array and (new.dtype is old.dtype or new.dtype in TYPE_CODES):
        new.array = old.array
    return new


def _transformed(root: Node, result_of: Callable[[Visit], Node]) -> Node:
    visits: dict[object, Visit] = {}  # a container that has two paths is still one container
    for visit in walk(root):
        if is_tensor(visit.value) and visit.child.role != "key":
            visits.setdefault(visit.child.slot, visit)
    meter = Meter(sum(visit.tensor.nbytes for visit in visits.values()), "transforming")
    changes, several = [], {}
    for visit in visits.values():
        result, has_name = result_of(visit), isinstance(visit.child.holder, dict)
        if isinstance(result, dict):
            if not has_name or not all(isinstance(name, str) for name in result):
                cause = f"{visit.path!r} can become several only in a dict, and under names of text"
                raise UsageError(cause, paths=[visit.path])
            several[visit.path] = result
        elif result is None:  # a list keeps its length
            changes.append((visit, GONE if has_name else emptied(visit.tensor)))
        elif result is not visit.value:
            changes.append((visit, result))
        meter.advance(visit.tensor.nbytes)
    return _spread(edit(root, changes), several)


def _spread(root: Node, several: dict[str, dict[str, AnyTensor]]) -> Node:
    """Put each dict in the place of the tensor at its path. Its names are paths too."""
    holders: dict[int, dict[object, Node]] = {}
    entries: dict[tuple[int, object], dict[str, AnyTensor]] = {}
    for visit in walk(root):
        if is_tensor(visit.value) and visit.path in several:
            holders[id(visit.child.holder)] = expect_dict(visit.child.holder)
            above = visit.path.removesuffix(visit.child.name or "")
            named = {name.removeprefix(above): each for name, each in several[visit.path].items()}
            entries[id(visit.child.holder), visit.child.key] = named
    for at, old in list(holders.items()):
        holders[at] = new = copy.copy(old)
        new.clear()
        for key, value in old.items():
            for name, each in entries.get((at, key), {key: value}).items():
                if name in new:
                    raise UsageError(f"two entries would be named {name!r}", paths=[str(name)])
                new[name] = each
    return substitute(root, holders)
