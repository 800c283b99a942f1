"""What one checkpoint of a step holds and records, by its structure or by all of its values."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorkeep.analysis.classify import Used, classify, may_name_weights, suggests_optimizer
from tensorkeep.analysis.statistics import Statistics, count_non_finite, measure
from tensorkeep.core.tensors.views import Shape, Tensor
from tensorkeep.core.tree.children import is_module
from tensorkeep.core.tree.keys import is_optimizer_state
from tensorkeep.core.tree.nodes import ATOMS, Node, Table, is_tensor
from tensorkeep.files.sources import Source
from tensorkeep.formats.document import Document, is_delta
from tensorkeep.formats.json_header import read_json
from tensorkeep.runs import layouts
from tensorkeep.runs.header import Header
from tensorkeep.sharded.step_words import EPOCH_KEYS, STEP_KEYS
from tensorkeep.values.stream import Array, Values

_RECORD_HEAD = 4 << 10
_DEEPEST = 3  # containers around a state dict
_AnyDict = Mapping[Any, Any]


@dataclass
class Contents:
    shapes: frozenset[Shape] = frozenset()  # of what may be weights
    is_model: bool = False  # whether those are named as a model's are
    has_optimizer: bool = False
    can_lose_optimizer: bool = False
    step: int | None = None
    epoch: int | None = None
    counter: Node = None  # of the optimizer's steps, perhaps as a tensor
    header: Header | None = None
    layout: layouts.Layout | None = None  # if it shows one
    settings: str = ""  # that tell it from other runs
    best: list[str] = field(default_factory=list)  # the names of steps
    metrics: list[str] = field(default_factory=list)  # by which they were chosen

    @classmethod
    def of(cls, document: Document, path: str) -> Contents:
        """No tensor is read."""
        tree, found = document.tree, cls()
        # One tensor without a name is data, such as predictions.
        if is_tensor(tree) or is_delta(tree):
            return found
        branches = list(_branches(tree))
        found.is_model = any(map(_is_model, branches))
        state = found._note_optimizer(tree, list(filter(is_optimizer_state, branches)), path)
        found.can_lose_optimizer |= document.has_unused_optimizer
        found.has_optimizer |= found.can_lose_optimizer
        weights = (view for view in document.table.views if view not in state)
        found.shapes = frozenset(view.shape for view in weights if _may_be_weight(view))
        if found.shapes and isinstance(tree, Mapping):
            found._note_records(document.record or tree)
        return found

    @classmethod
    def of_record(cls, source: Source) -> Contents:
        """A Trainer's. Only its ends are read, as it holds the whole log. Its keys are sorted."""
        head, log, _ = source.peek(0, _RECORD_HEAD).partition(b',\n  "log_history": [')
        is_whole = source.peek(max(source.size - 3, 0), 3) == b"\n}\n"
        if log and is_whole and b'"global_step"' in head:
            record = json.loads(head + b"}")
        else:
            record = read_json(source, 0, source.size, "JSON")
        best = _last_names([record.get("best_model_checkpoint")])
        return cls(step=_integer_at(record, STEP_KEYS), best=best)

    def optimizer_step(self) -> int | None:
        count: object = self.counter
        if type(count) is Tensor and not count.shape and not count.is_meta:
            count = Values(count).read(0, 1).item()
        return int(count) if isinstance(count, int | float) and 0 <= count < 1e18 else None

    def _note_optimizer(self, tree: Node, optimizers: list[Any], path: str) -> set[Node]:
        """Gives its tensors. Classifying is slow, so only a file without the usual dicts is."""
        if optimizers:
            entries = [entry for each in optimizers for entry in _entries(each["state"])]
            self.can_lose_optimizer = any(map(_holds_statistics, entries))
            self.has_optimizer = any(map(_needs_no_state, optimizers))
            self.counter = next((entry["step"] for entry in entries if "step" in entry), None)
            return set(Table.of([each["state"] for each in optimizers]).views)
        if isinstance(tree, dict) and self.is_model and all(map(_is_layer_key, tree)):
            return set()
        used = [each for each in classify(tree) if _has_values(each.visit.value)]
        if state := [each for each in used if each.use == "optimizer"]:
            self.can_lose_optimizer = any(_may_be_weight(each.visit.value) for each in state)
            counters = (each.visit for each in state if each.visit.path.endswith(".step"))
            self.counter = next((visit.value for visit in counters), None)
        elif suggests_optimizer(posixpath.basename(path).partition(".")[0]) and not self.is_model:
            # In a form of its own, which we cannot take apart.
            state = [each for each in used if not may_name_weights(each.visit.child.name or "")]
            self.has_optimizer = bool(state)
        return {each.visit.value for each in state}

    def _note_records(self, tree: _AnyDict) -> None:
        self.step = _integer_at(tree, STEP_KEYS)
        self.epoch = _integer_at(tree, EPOCH_KEYS)
        if header := Header.of(tree):  # its other entries are the user's, whatever their names
            self.header, self.layout = header, layouts.CHECKPOINTER
            self.step, self.epoch = header.step, None
            self.has_optimizer &= not header.dropped
        elif layouts.LIGHTNING_KEY in tree:
            self.layout = layouts.LIGHTNING
            if isinstance(settings := tree.get("hyper_parameters"), Mapping):
                self.settings = str([each for each in settings.items() if type(each[1]) in ATOMS])
            for state in _entries(tree.get("callbacks")):
                kept = state.get("best_k_models")
                paths = [state.get("best_model_path"), *(kept if isinstance(kept, Mapping) else ())]
                if isinstance(metric := state.get("monitor"), str):
                    self.best += _last_names(paths)
                    self.metrics.append(metric)


def non_finite_paths(document: Document) -> tuple[list[str], list[str]]:
    """Read every byte. Gives the tensors that hold a NaN, and the weights with infinities."""
    document.verify_files()
    used = _trained(classify(document.tree))
    counts = measure((each.visit.tensor for each in used), _non_finite)
    spare = (storage for each in document.unused for storage in each.storages)
    measured = {view.storage for tensor in counts for view in tensor.views()}
    for storage in {*document.table.by_storage(), *document.extras.values(), *spare} - measured:
        storage.verify()
    found = [(each, counts.get(each.visit.tensor, Statistics())) for each in used]
    infinite = [each.visit.path for each, count in found if count.infs and each.use == "weight"]
    return [each.visit.path for each, count in found if count.nans], infinite


def _trained(used: list[Used]) -> list[Used]:
    """A scalar is usually a metric. So is whatever lies beside a model with a name of that kind."""
    floats = (each for each in used if _may_be_weight(each.visit.value))
    return [
        each
        for each in floats
        if each.use in ("weight", "optimizer", "uncertain")
        if _is_layer_key(each.visit.child.name)
        or not layouts.BYPRODUCT.search(each.visit.path.partition(".")[0])
    ]


def _non_finite(values: Array) -> Statistics:
    nans, infs = count_non_finite(values)
    return Statistics(nans=nans, infs=infs)


def _branches(node: Node, depth: int = _DEEPEST) -> Iterator[Node]:
    """The containers and objects near the top of a tree."""
    yield node
    if depth and isinstance(node, Mapping | list | tuple) and not is_optimizer_state(node):
        for item in node.values() if isinstance(node, Mapping) else node:
            if type(item) is not Tensor and type(item) not in ATOMS:
                yield from _branches(item, depth - 1)


def _entries(node: Node) -> list[_AnyDict]:
    values = node.values() if isinstance(node, Mapping) else ()
    return [value for value in values if isinstance(value, Mapping)]


def _is_model(node: Node) -> bool:
    return any(map(_is_layer_key, node)) if isinstance(node, dict) else is_module(node)


def _is_layer_key(key: object) -> bool:
    return type(key) is str and key.endswith(("weight", "bias"))


def _has_values(node: Node) -> bool:
    """Dropping a tensor from a list leaves an empty one."""
    return is_tensor(node) and 0 not in node.shape


def _may_be_weight(node: Node) -> bool:
    return is_tensor(node) and bool(node.shape) and node.dtype.kind not in ("int", "bool")


def _holds_statistics(entry: _AnyDict) -> bool:
    """Master weights may be all that is left of a parameter's state."""
    parts = [value for key, value in entry.items() if not may_name_weights(str(key))]
    return any(map(_has_values, Table.of(parts).views))


def _needs_no_state(optimizer: _AnyDict) -> bool:
    """Plain SGD has none. Any other optimizer without state has had it dropped."""
    groups = optimizer["param_groups"]
    return all("nesterov" in group and group.get("momentum") == 0 for group in groups)


def _integer_at(record: _AnyDict, keys: Iterable[str]) -> int | None:
    return next((record[key] for key in keys if type(record.get(key)) is int), None)


def _last_names(paths: Iterable[object]) -> list[str]:
    """The run may have moved, or have come from Windows."""
    texts = (path.rstrip("/\\") for path in paths if isinstance(path, str) and path)
    return [re.split(r"[/\\]", text)[-1] for text in texts]
