"""`edit`: the same checkpoint with other names, other plain values, fewer parts or more."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from math import prod
from typing import Any, TypeGuard

import numpy as np

from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import Line, count_text, section, size_text
from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree import keys
from tensorkeep.core.tree.children import is_module
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Call, Node, Table, expect_dict, is_tensor
from tensorkeep.core.tree.paths import Visit, tensors_by_path, walk
from tensorkeep.core.tree.paths import edit as edit_tree
from tensorkeep.core.tree.selection import Matcher, Patterns, select, suggestion
from tensorkeep.errors import UsageError, about, listing
from tensorkeep.files import places
from tensorkeep.files.places import Place, StorageOptions, resolve
from tensorkeep.formats.catalog import SAFETENSORS
from tensorkeep.formats.safetensors import METADATA
from tensorkeep.formats.single_piece import lack_of
from tensorkeep.frameworks.capture import capture
from tensorkeep.pickling.numpy_arrays import with_arrays
from tensorkeep.tools.describe import kind_text, tensor_text, value_text
from tensorkeep.tools.rewrite import Dropped, Rewrite, RewriteReport, dropped_lines
from tensorkeep.tools.transforms.renaming import Renamed, Renames, renamed_lines
from tensorkeep.tools.transforms.state_dicts import without_modules
from tensorkeep.values.stream import all_values

IN_METADATA = f"{METADATA}."
Addition = Place | tuple[Place, str]  # a checkpoint, or one with the key of a branch in it


@dataclass(frozen=True)
class Changed:
    path: str
    old: str
    new: str


@dataclass(frozen=True)
class Added:
    path: str
    source: str
    key: str
    tensors: int


@dataclass(frozen=True, repr=False)
class EditReport(RewriteReport):
    source: str
    destination: str | None
    file_bytes: int
    dropped: list[Dropped]
    changed: list[Changed]
    renamed: list[Renamed]
    added: list[Added]

    def _lines(self) -> Iterator[str | Line]:
        into = f" into {self.destination}" if self.destination else ""
        facts = f"{self.format}, {size_text(self.file_bytes)}"
        yield Line(
            f"{'Would edit' if self.dry_run else 'Edited'} {self.source}{into} ({facts})", "heading"
        )
        yield from dropped_lines(self.dropped)
        yield from section("Set", [(c.path, f"{c.old} -> {c.new}") for c in self.changed], "<<")
        yield from renamed_lines(self.renamed)
        for each in self.added:
            branch = f"{each.key!r} of " if each.key else ""
            where = repr(each.path) if each.path else "the top"
            yield f"Added {branch}{each.source} at {where}: {count_text(each.tensors, 'tensor')}"
        yield from super()._lines()


def edit(
    src: Place,
    dst: Place | None = None,
    *,
    rename: Renames | None = None,
    set: Mapping[str, object] | None = None,
    drop: Patterns = (),
    add: Mapping[str, Addition] | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> EditReport:
    """Write `src` to `dst` with these edits, without loading it. Classes and ties are kept.

    `drop`, `set` and `rename` use the paths of `src`, and `add` those of the result. The metadata
    of safetensors has paths such as "__metadata__.title", where `set` also adds entries.

    Args:
        dst: A file, or a folder for a model's folder. Only a dry run can do without it.
        rename: New paths for branches or names. A key may also be a compiled regular expression
            over whole paths, with its replacement.
        set: New plain values, by path or by a shell pattern for several.
        drop: Shell patterns over the paths to leave out.
        add: Checkpoints to put at these paths. `(file, key)` or "file#key" is one branch of one.
        force: Replace `dst` if it exists, even if it is `src`.
    """
    drop = [drop] if isinstance(drop, str) else list(drop)
    if not (rename or set or drop or add):
        raise UsageError("there is nothing to do", "Give --rename, --set, --drop or --add")
    src, dst = resolve(src, storage_options), resolve(dst, storage_options)
    with reporting(progress), Rewrite(src, dst, force=force, dry_run=dry_run) as job:
        job.keep("edit")
        drop, values, in_header = _edit_metadata(job, drop, set or {})
        if drop:
            job.remove("pattern", partial(select, drop=drop))
        job.tree, changed = _set_values(job.tree, values)
        job.rename(rename or {})
        added = [_add(job, *entry, storage_options) for entry in (add or {}).items()]
        return EditReport(
            **vars(job.write()),
            source=job.source.name,
            destination=job.destination,
            file_bytes=job.nbytes,
            dropped=job.dropped,
            changed=in_header + changed,
            renamed=job.renamed,
            added=added,
        )


def _edit_metadata(
    job: Rewrite, drop: list[str], values: Mapping[str, object]
) -> tuple[list[str], Mapping[str, object], list[Changed]]:
    """Makes the edits that are of the metadata. Gives the other edits, and what it has set."""
    if SAFETENSORS not in (job.source.format, *job.formats):
        return drop, values, []
    patterns = [each for each in drop if f"{each}.".startswith(IN_METADATA)]
    new = {path: value for path, value in values.items() if path.startswith(IN_METADATA)}
    if others := [path for path in new if not isinstance(new[path], str)]:
        raise UsageError(f"{listing(others)} can only be set to text", paths=others)
    documents = {job.source, *(part.document for part in job.model.parts)}
    old = {IN_METADATA + key: text for each in documents for key, text in each.metadata.items()}
    gone = list(filter(matcher := Matcher(patterns), old))
    matcher.require_all_used("drop", old)
    job.dropped += [Dropped(path, "pattern", 0, 0) for path in gone]
    for each in documents if gone or new else ():
        lack = lack_of(each)
        each.metadata = {k: v for k, v in each.metadata.items() if IN_METADATA + k not in gone}
        each.metadata |= {path.removeprefix(IN_METADATA): str(new[path]) for path in new}
        if lack and not lack_of(each):
            raise UsageError(f"only its metadata shows that it is one piece ({lack})", "Keep that")
    return (
        [each for each in drop if each not in patterns],
        {path: value for path, value in values.items() if path not in new},
        [Changed(path, f"{old.get(path)!r:.80}", f"{new[path]!r:.80}") for path in new],
    )


def _add(job: Rewrite, path: str, addition: Addition, options: StorageOptions) -> Added:
    place, key = _place_and_key(resolve(addition, options))
    place = resolve(place, options)
    document, format = job.read(place), job.formats[0]
    with about(document.name):
        part = keys.branch(document.tree, key)
    job.tree, unregistered = _graft(job.tree, path, part, flat=not format.holds_trees)
    if unregistered:
        job.notes.append(f"Not added, as no state dict has them: {listing(unregistered)}")
    foreign = Table.of(part).others if document.format.language != format.language else ()
    if foreign and not {*map(id, foreign)}.isdisjoint(map(id, Table.of(job.tree).others)):
        raise UsageError(
            f"its classes would mean something else in {format.title}",
            "Add what `tensorkeep convert` makes of it",
            file=document.name,
        )
    return Added(path, document.name, key, len(tensors_by_path(part)))


def _place_and_key(addition: Addition) -> tuple[Place, str]:
    if isinstance(addition, tuple):
        return addition
    if isinstance(addition, str) and "#" in addition:
        place, _, key = addition.rpartition("#")
        if places.is_remote(addition) or not places.exists(addition):
            return place, key
    return addition, ""


def _set_values(root: Node, values: Mapping[str, object]) -> tuple[Node, list[Changed]]:
    """Each key is a path, or a pattern for several. Only what is there already can be set."""
    visits = [visit for visit in walk(root) if visit.child.name is not None] if values else []
    changes: dict[object, tuple[Visit, Node]] = {}
    matcher, covered = Matcher(values), {pattern: list[Visit]() for pattern in values}
    for visit in visits:
        for pattern in matcher.matching(visit.path):
            covered[pattern].append(visit)
    for pattern, value in values.items():
        found = [visit for visit in covered[pattern] if visit.path == pattern]
        found = found or [visit for visit in covered[pattern] if fnmatchcase(visit.path, pattern)]
        if not found:
            advice = suggestion(pattern, (visit.path for visit in visits))
            raise UsageError(f"there is no value {pattern!r} to set", advice, paths=[pattern])
        changes.update((visit.child.slot, (visit, _like(visit, value))) for visit in found)
    listed = [Changed(v.path, _text(v.value), _text(new)) for v, new in changes.values()]
    return edit_tree(root, changes.values()), listed


def _like(visit: Visit, value: object) -> Node:
    """`value` in the form that the code which loads it expects."""
    old, new = visit.value, with_arrays(capture(value))
    if _is_scalar(old) and isinstance(new, int | float):
        return _scalar(visit.path, old, new)
    if type(old) is Tensor and type(new) is Tensor and old.shape == new.shape:
        form = {name: getattr(old, name) for name in ("parameter", "requires_grad", "array")}
        return replace(new, **form)
    if Table.of(old).by_storage() or visit.child.role == "key":
        raise UsageError(
            f"{visit.path!r} is {_text(old)}, and not a plain value that can become {_text(new)}",
            "To replace it, --drop it and --add another",
            paths=[visit.path],
        )
    return float(new) if type(old) is float and type(new) is int else new


def _is_scalar(node: Node) -> TypeGuard[Tensor]:
    """Optimizers keep their step, and sometimes their learning rate, as such a tensor."""
    if type(node) is not Tensor or node.dtype.kind not in ("float", "int", "bool"):
        return False
    return prod(node.shape) == 1 and not node.is_meta


def _scalar(path: str, old: Tensor, number: float) -> Tensor:
    with np.errstate(all="ignore"):
        made = np.array([number], np.float64 if abs(number) >= 1 << 63 else None)
        made = made.astype(old.dtype.numpy)
    stored = made.tolist()[0]
    if stored != number and not (old.dtype.kind == "float" and 0 < abs(stored) < np.inf):
        cause = f"{path!r} is a {old.dtype} tensor, which cannot hold {number!r}"
        raise UsageError(cause, paths=[path])
    storage = MemoryStorage(made.view(np.uint8).data, old.device)
    return replace(old, storage=storage, offset=0, neg=False)


def _text(node: Node) -> str:
    if _is_scalar(node):
        return f"tensor({all_values(node).item():.9g})"
    return tensor_text(node) if type(node) is Tensor else value_text(node) or kind_text(node)


def _graft(root: Node, path: str, part: Node, *, flat: bool) -> tuple[Node, list[str]]:
    """The tree with `part` at `path`, and the tensors of a module that were left out for that.

    In a state dict, or with `flat` anywhere, a state dict is added as dotted names, which is how
    `load_state_dict` expects it. With an empty `path`, the entries of `part` join those of `root`.
    """
    home = _home(root, path)
    name = path.removeprefix(f"{home.path}." if home.path else "")
    holder = expect_dict(home.value)
    unregistered: list[str] = []
    spreads = flat or not name or _is_state_dict(holder)
    if spreads and is_module(part):
        part, unregistered, _ = without_modules(part)
    added: dict[Any, Node] = {name: part}
    if isinstance(part, dict) and (not name or (spreads and _is_state_dict(part))):
        added = keys.rename(part, keys.Renamer({"": name}))
    elif not name:
        raise UsageError("only a mapping can be added without a path", "Give the path to put it at")
    if flat and (others := [str(key) for key, value in added.items() if not is_tensor(value)]):
        cause = f"{listing(others)} cannot be added to a file that holds only tensors"
        raise UsageError(cause, "Write a .pt file, or add a branch of tensors", paths=others)
    _refuse_clashes(root, [keys.joined(home.path, str(each)) for each in added])
    extended = copy.copy(holder)
    extended.update(added)
    if type(extended) is OrderedDict and (versions := getattr(added, "_metadata", None)):
        own = getattr(holder, "_metadata", {})
        vars(extended)["_metadata"] = OrderedDict({**versions, **own})
    return substitute(root, {id(holder): extended}), unregistered


def _home(root: Node, path: str) -> Visit:
    """The innermost container that `path` leads through, which has to be a mapping."""
    above = [v for v in walk(root) if not v.parent or path.startswith(f"{v.path}.")]
    containers = (visit for visit in above if not is_tensor(visit.value))
    home = max(containers, key=lambda visit: len(visit.path), default=None)
    if home is None or not isinstance(home.value, dict):
        where = repr(home.path) if home and home.path else "the checkpoint"
        raise UsageError(f"{path!r} cannot be added, as {where} is not a mapping", paths=[path])
    return home


def _is_state_dict(mapping: dict[Any, Node]) -> bool:
    """Its values are tensors, some perhaps of a subclass."""
    values = mapping.values()
    are_tensors = all(is_tensor(v) or (type(v) is Call and v.how == "subclass") for v in values)
    return hasattr(mapping, "_metadata") or (bool(mapping) and are_tensors)


def _refuse_clashes(root: Node, paths: list[str]) -> None:
    taken = {visit.path for visit in walk(root)}
    if len(paths) == 1:  # a branch also clashes with the dotted names that go on from it
        taken.update(paths[0] for path in list(taken) if path.startswith(f"{paths[0]}."))
    if clashes := [path for path in paths if path in taken]:
        advice = "Choose another path, or --drop what is there"
        raise UsageError(f"it has {listing(clashes)} already", advice, paths=clashes)
