"""The objects of a checkpoint: getting the state of each, and putting it back."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer, lr_scheduler

from tensorkeep.errors import MismatchError, TensorkeepWarning, listing
from tensorkeep.formats.document import Document
from tensorkeep.training.live.copy import read
from tensorkeep.training.model.load_into import Loading
from tensorkeep.training.optimizer.matching import Models, are_named, saved_slots
from tensorkeep.training.optimizer.restore import (
    is_optimizer_state,
    optimizer_state,
    restore_optimizer,
)


def has_state(obj: object) -> bool:
    has_method = callable(getattr(obj, "state_dict", None)) and not isinstance(obj, type)
    return has_method or isinstance(obj, torch.Generator)


def states_of(objects: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _state_of(obj, objects) for name, obj in objects.items()}


def restore_objects(
    objects: Mapping[str, Any],
    saved: Mapping[str, Any],
    document: Document | None = None,
    allow: Any = (),
) -> None:
    """`saved` holds parts of the tree of `document`, or without one, live states."""
    # An optimizer's state goes where its parameters are, and a scheduler may set its optimizer.
    for name in sorted(objects, key=lambda name: _restore_order(objects[name])):
        try:
            _restore(objects[name], saved[name], objects, document, allow)
        except MismatchError as error:
            cause = f"{name!r} cannot be restored: {error.cause}"
            raise MismatchError(cause, error.advice, paths=error.paths) from None


def usable_device() -> str | None:
    """Where saved tensors go that nothing is a template for: where they were, if they can."""
    return None if torch.accelerator.is_available() else "cpu"


def _restore_order(obj: object) -> int:
    return 0 if isinstance(obj, Module) else 1 if isinstance(obj, Optimizer) else 2


def _state_of(obj: Any, objects: Mapping[str, Any]) -> Any:
    if isinstance(obj, Optimizer):
        return optimizer_state(obj, _models_of(obj, objects))
    return obj.get_state() if isinstance(obj, torch.Generator) else obj.state_dict()


def _restore(
    obj: Any, state: Any, objects: Mapping[str, Any], document: Document | None, allow: Any
) -> None:
    if isinstance(obj, Module) and isinstance(state, dict) and all(type(k) is str for k in state):
        Loading(obj, allow=allow).run(state, "", document)
        return
    if document:
        device = "cpu" if isinstance(obj, Optimizer) else usable_device()
        state = read(state, document, allow, device=device, weights_only=True)
    if isinstance(obj, Optimizer) and is_optimizer_state(state):
        report = restore_optimizer(obj, state, _models_of(obj, objects))
        if report.matched_by == "position" and are_named(saved_slots(state)):
            warnings.warn(
                f"the {type(obj).__name__} was saved with its model, but none of its parameters is "
                "in a model given to restore(), so they were matched by position. Pass the model "
                "that it trains, and build the optimizer after any copy of that model",
                TensorkeepWarning,
                stacklevel=2,
            )
    elif isinstance(obj, torch.Generator):
        obj.set_state(state)
    else:
        if type(obj).__module__ == lr_scheduler.__name__:
            _check_scheduler(obj, state)
        obj.load_state_dict(state)


def _check_scheduler(scheduler: Any, state: Mapping[str, Any]) -> None:
    """torch's take any state at all. Between its versions a setting comes or goes, but not both."""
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


def _models_of(optimizer: Optimizer, objects: Mapping[str, Any]) -> Models:
    """The modules that it trains. Only if there are several do their names go into the names."""
    unclaimed = {id(each) for group in optimizer.param_groups for each in group["params"]}
    models = {}
    for name in sorted(name for name, obj in objects.items() if isinstance(obj, Module)):
        if own := unclaimed.intersection(map(id, objects[name].parameters())):
            models[name] = objects[name]
            unclaimed -= own
    return models if len(models) > 1 else next(iter(models.values()), None)
