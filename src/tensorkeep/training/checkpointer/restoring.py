"""Puts the objects of a checkpoint back: all of them, or none.

Models and optimizers are too large to keep a copy of, but they can be checked beforehand. Any other
object can only be tried. So those are loaded first, and put back if anything refuses.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer, lr_scheduler

from tensorkeep.core.tree.nodes import Node
from tensorkeep.core.tree.prefixes import ModelNames
from tensorkeep.errors import MismatchError, TensorkeepError, listing
from tensorkeep.formats.document import Document
from tensorkeep.training import OWN_KEY
from tensorkeep.training.checkpointer.devices import Relocation, random_state, set_random_state
from tensorkeep.training.checkpointer.state import (
    BaseParameters,
    Digests,
    References,
    Referent,
    compare_base,
    is_stateful_loader,
    live_objects,
    models_of,
    unwrap_loader,
)
from tensorkeep.training.live import (
    Items,
    Keys,
    OptimizerBackup,
    items_and_attributes,
    live_parameters,
    read,
    replace_at,
    value_at,
    walk_state,
)
from tensorkeep.training.load_into import ModelLoading
from tensorkeep.training.model_state import SavedState
from tensorkeep.training.optimizer_restore import OptimizerLoading
from tensorkeep.training.ranks import Ranks
from tensorkeep.training.reports import LoadReport, OptimizerReport

# These say nothing of whether a state fits, so they are raised as they are.
_PASSED_ON = (TensorkeepError, OSError, MemoryError, torch.OutOfMemoryError, Warning)


class Restoring:
    """One restore. `saved` holds parts of the tree of `document`, by the names of the objects."""

    def __init__(
        self,
        objects: Mapping[str, Any],
        saved: Mapping[str, Node],
        document: Document,
        allow: Any,
        relocation: Relocation,
        *,
        strict: bool,
    ) -> None:
        self._objects = {name: obj for name, obj in objects.items() if name in saved}
        self._saved = saved
        self._document = document
        self._allow = allow
        self._relocation = relocation
        self._strict = strict
        self._loadings: dict[str, ModelLoading | OptimizerLoading] = {}
        self._references: Mapping[str, References] = {}
        self._live = live_objects(objects)
        self.absent = [name for name in objects if name not in saved]
        self.left_out = [name for name in saved if name not in objects]
        self.reports: dict[str, LoadReport | OptimizerReport] = {}
        self.base: dict[str, BaseParameters] = {}  # frozen parameters that are as recorded
        self.warnings: list[str] = []

    def run(
        self, ranks: Ranks, frozen: Mapping[str, Digests], references: Mapping[str, References]
    ) -> None:
        """`frozen` and `references` are from the checkpoint's notes, by the objects' names."""
        self._references = references
        with ExitStack() as undo:
            undo.callback(set_random_state, random_state(self._objects))
            with ranks.all_or_none():
                self._check_models(frozen, undo)
                self._check_optimizers(undo)
            others = [name for name in self._objects if name not in self._loadings]
            with ranks.all_or_none():
                for name in others:
                    undo.callback(_Backup(self._objects[name], self._live.values()).put_back)
                    self._load(name)
                for name in filter(self._can_only_be_tried, self._loadings):
                    undo.callback(_Backup(self._objects[name], self._live.values()).put_back)
                    self._apply(name)
            with ranks.all_or_none():
                for name in [name for name in self._loadings if name not in self.reports]:
                    self._apply(name)
                for name in filter(self._must_come_last, others):
                    self._load(name)
            undo.pop_all()

    def _check_models(self, frozen: Mapping[str, Digests], undo: ExitStack) -> None:
        for name, model in self._objects.items():
            state = self._saved[name]
            if not isinstance(model, Module) or not _has_names_for_keys(state):
                continue
            with _refusals_of(name):
                self.base[name], others = compare_base(model, frozen.get(name, {}), self._strict)
                if others:
                    self.warnings.append(
                        f"{name!r} was saved on another base: its frozen {listing(others)} had "
                        "other values"
                    )
                optional = [*self.base[name], *others]
                saved = SavedState(model, self._allow)
                loading = ModelLoading(saved, strict=self._strict, optional=optional)
                undo.callback(loading.undo)
                loading.check(state, "", self._document)
            self._loadings[name] = loading

    def _check_optimizers(self, undo: ExitStack) -> None:
        for name, optimizer in self._objects.items():
            if not isinstance(optimizer, Optimizer):
                continue
            models = models_of(optimizer, self._objects)
            loading = OptimizerLoading(optimizer, models, strict=self._strict, allow=self._allow)
            with _refusals_of(name):
                loading.check(self._saved[name], self._document)
            for group in optimizer.param_groups:  # which a scheduler may set as it is loaded
                undo.callback(group.update, dict(group))
            if loading.ignored_names:
                self.warnings.append(
                    f"the {type(optimizer).__name__} was saved with its model, but none of its "
                    "parameters is in a model given to restore(), so they were matched by "
                    "position. Pass the model that it trains, and build the optimizer after any "
                    "copy of that model"
                )
            self._loadings[name] = loading

    def _can_only_be_tried(self, name: str) -> bool:
        """Whether it is an optimizer with a load of its own, and need not wait for its model."""
        loading = self._loadings[name]
        if not isinstance(loading, OptimizerLoading) or not loading.can_refuse_late:
            return False
        parameters = live_parameters(self._objects[name])
        return not any(is_lazy(each) or each.is_meta for each in parameters)

    def _apply(self, name: str) -> None:
        with _refusals_of(name):
            self.reports[name] = self._loadings[name].apply()

    def _load(self, name: str) -> None:
        obj, saved = self._objects[name], self._saved[name]
        device = self._relocation.map_location(saved)
        state = read(saved, self._document, self._allow, device=device, weights_only=True)
        with _refusals_of(name):
            if isinstance(obj, torch.Generator):
                obj.set_state(state)
            elif is_stateful_loader(obj):
                _restore_loader(obj, state)
            else:
                if type(obj).__module__ == lr_scheduler.__name__:
                    _check_scheduler(obj, state)
                obj.load_state_dict(self._reconnected(name, state))

    def _reconnected(self, name: str, state: Any) -> Any:
        """`state`, with the live objects where the file has copies of them."""
        root, references = [state], self._references.get(name, [])
        referents = self._referents({referent for _, referent in references})
        originals = {}  # by the id of each copy, which is kept so that its id stays its own
        for keys, referent in references:
            if referent in referents:
                # The object may have left that part out of its pickle.
                with suppress(LookupError, TypeError):
                    copied = value_at(root, (0, *keys))
                    replace_at(root, (0, *keys), referents[referent])
                    originals[id(copied)] = referents[referent], copied
        for _, optimizer in _optimizers_in(root) if originals else ():
            # One that only this state holds has the live parameters now, so its state must follow.
            for key in [key for key in optimizer.state if id(key) in originals]:
                optimizer.state[originals[id(key)][0]] = optimizer.state.pop(key)
        _reconnect_schedulers(self._objects[name], root, self._live.values(), bool(references))
        return root[0]

    def _referents(self, noted: set[Referent]) -> dict[Referent, Any]:
        """The live object for each of `noted` that is among those given to `restore`."""
        found = {referent: self._live[referent] for referent in noted if referent in self._live}
        for name in {name for name, _ in noted - found.keys() if (name, "") in self._live}:
            # The model may have gained or lost a wrapper.
            parts = [part for owner, part in noted if owner == name and part]
            respell = ModelNames(part for owner, part in self._live if owner == name).align(parts)
            for part in parts:
                if (name, respell(part)) not in self._live:
                    raise MismatchError(f"it holds {part!r} of {name!r}, which is not there now")
                found[name, part] = self._live[name, respell(part)]
        return found

    def _must_come_last(self, name: str) -> bool:
        """Whether it is a generator, or holds a model or optimizer that it may read or set."""
        obj = self._objects[name]
        held = set(map(id, _attributes(obj).values()))
        holds_one = any(id(self._objects[each]) in held for each in self._loadings)
        return holds_one or name in self._references or isinstance(obj, torch.Generator)


class _Backup:
    """An object's attributes, and a copy of its state for whatever a load changes in place."""

    def __init__(self, obj: Any, live: Iterable[Any]) -> None:
        if is_stateful_loader(obj):
            obj = unwrap_loader(obj)
        self._obj = obj
        self._attributes = dict(_attributes(obj))
        held = (obj, *self._attributes.values())
        self._optimizers = [OptimizerBackup(each) for each in held if isinstance(each, Optimizer)]
        self._state: Any = None
        if isinstance(obj, torch.Generator):
            self._state = obj.get_state()
        elif is_stateful_loader(obj):  # which would start its workers if asked for its state
            self._state = obj.generator and obj.generator.get_state()
        else:
            with suppress(Exception):  # some objects have no state until they are loaded
                state = obj.state_dict()
                kept = [*live, *(each for _, each in _optimizers_in(state))]
                self._state = copy.deepcopy(state, {id(each): each for each in kept})

    def put_back(self) -> None:
        _attributes(self._obj).clear()
        _attributes(self._obj).update(self._attributes)
        self._put_back_optimizers()
        if self._state is not None:
            self._load_state()
            self._put_back_optimizers()  # torch's load casts their state to the parameters' dtype

    def _put_back_optimizers(self) -> None:
        for snapshot in self._optimizers:
            snapshot.restore()

    def _load_state(self) -> None:
        obj = self._obj
        if isinstance(obj, torch.Generator) or is_stateful_loader(obj):
            getattr(obj, "generator", obj).set_state(self._state)
            return
        with suppress(Exception):  # the first refusal is the one to report
            obj.load_state_dict(self._state)


def _optimizers_in(state: Any) -> list[tuple[Keys, Optimizer]]:
    def items(value: Any) -> Items | None:
        return None if isinstance(value, Optimizer | Module) else items_and_attributes(value)

    reached = walk_state(state, items, once=True)
    return [(keys, value) for keys, value in reached if isinstance(value, Optimizer)]


def _reconnect_schedulers(obj: Any, root: list[Any], live: Iterable[Any], is_noted: bool) -> None:
    """No scheduler may be left with a copy of an optimizer.

    If the checkpoint does not say whose copy it is, the only one that fits `obj.optimizer` is that.
    """
    known, own = set(map(id, live)), getattr(obj, "optimizer", None)
    copies = [(keys, each) for keys, each in _optimizers_in(root) if id(each) not in known]
    is_own = not is_noted and all(e is copies[0][1] and _is_alike(e, own) for _, e in copies)
    for keys, _ in copies:
        holders = (obj, value_at(root, keys[:-2]))
        if not any(isinstance(holder, lr_scheduler.LRScheduler) for holder in holders):
            continue
        if not is_own:
            raise MismatchError(
                "its state holds a copy of an optimizer, which would be driven in place of yours",
                "Pass that optimizer to both save() and restore()",
            )
        replace_at(root, keys, own)


def _is_alike(optimizer: Optimizer, other: Any) -> bool:
    if type(optimizer) is not type(other):
        return False
    first, second = ([each.shape for each in live_parameters(one)] for one in (optimizer, other))
    return first == second


def _attributes(obj: object) -> dict[str, Any]:
    return getattr(obj, "__dict__", {})


def _has_names_for_keys(state: Node) -> bool:
    return isinstance(state, dict) and all(type(key) is str for key in state)


@contextmanager
def _refusals_of(name: str) -> Iterator[None]:
    """Turn whatever an object raises as it is loaded into a `MismatchError` that names it."""
    try:
        yield
    except MismatchError as error:
        cause = f"{name!r} cannot be restored: {error.cause}"
        raise MismatchError(cause, error.advice, paths=error.paths) from None
    except _PASSED_ON:
        raise
    except Exception as error:
        raise MismatchError(f"{name!r} cannot be restored: it raised {error!r:.500}") from error


def _check_scheduler(scheduler: Any, state: Mapping[str, Any]) -> None:
    """torch's schedulers take any state. Its versions add or drop settings, but never both."""
    live, saved = (
        {key for key in keys if not key.startswith("_") and key != "verbose"}
        for keys in (scheduler.state_dict(), state)
    )
    if live - saved and saved - live:
        raise MismatchError(
            f"this is not the state of {type(scheduler).__name__}: it has "
            f"{listing(sorted(saved - live))}, and lacks {listing(sorted(live - saved))}",
            "To change the schedule, leave the scheduler out of restore()",
        )


def _restore_loader(loader: Any, state: dict[str, Any]) -> None:
    """Resume torchdata's `StatefulDataLoader` without disturbing the random numbers.

    Its `load_state_dict` only keeps the state, and the next `iter()` starts from there. That start
    draws a seed, which the saved run drew before the save. Starting the loader now would be too
    early, since a sampler may be told its epoch afterwards. So the start is wrapped, once.
    """
    loader.load_state_dict({key: value for key, value in state.items() if key != OWN_KEY})
    keeps_generator = OWN_KEY in state and loader.generator is not None
    if keeps_generator:
        loader.generator.set_state(state[OWN_KEY]["generator"])
    inner = unwrap_loader(loader)
    inner._get_iterator = partial(_start_without_drawing, inner, keeps_generator)


def _start_without_drawing(loader: Any, keeps_generator: bool) -> Any:
    del loader._get_iterator
    before, own = random_state(), loader.generator.get_state() if keeps_generator else None
    iterator = loader._get_iterator()
    set_random_state(before)
    if own is not None:
        loader.generator.set_state(own)
    return iterator
