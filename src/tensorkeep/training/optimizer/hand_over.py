"""Gives state to an optimizer's own `load_state_dict`, and undoes the load if that fails."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim import Optimizer

from tensorkeep.errors import MismatchError
from tensorkeep.training.optimizer.param_groups import Group
from tensorkeep.training.optimizer.wrappers import (
    POST_HOOKS,
    PRE_HOOKS,
    Snapshot,
    innermost,
    live_parameters,
)


def load_as_it_is(optimizer: Optimizer, state: Any) -> None:
    """For a layout of the optimizer's own. It gets a copy, since torch keeps what it is given."""
    parameters = {id(parameter): parameter for parameter in live_parameters(optimizer)}
    with _undone_on_failure(optimizer):
        optimizer.load_state_dict(copy.deepcopy(state, parameters))


def load_prepared(optimizer: Optimizer, ready: dict[str, Any]) -> list[str]:
    """`ready` has been cast, and has been through the pre-hooks. Returns the settings it lacked."""
    inner, parameters = innermost(optimizer), live_parameters(optimizer)
    by_position = dict(enumerate(parameters))
    before = list(optimizer.param_groups)
    lacking: list[str] = []

    def key_by_parameter(_: Optimizer, given: dict[str, Any]) -> None:
        # torch casts the state under an index, and takes any other as it is.
        given["state"] = {by_position.get(key, key): value for key, value in given["state"].items()}

    def complete_groups(loaded: Optimizer) -> None:
        for number, (group, was) in enumerate(zip(loaded.param_groups, before, strict=False)):
            absent = [key for key in was if key not in group]
            group.update((key, was[key]) for key in absent)
            lacking.extend(f"{number}.{key}" for key in absent)

    with _undone_on_failure(optimizer) as snapshot, ExitStack() as undo:
        for each in snapshot.optimizers:
            fields = vars(each)
            if PRE_HOOKS in fields and [*map(id, live_parameters(each))] == [*map(id, parameters)]:
                undo.callback(fields.update, {key: fields[key] for key in (PRE_HOOKS, POST_HOOKS)})
                still_to_run = {} if each is inner else fields[PRE_HOOKS]
                fields[PRE_HOOKS] = {**still_to_run, "ours": key_by_parameter}
                fields[POST_HOOKS] = {"ours": complete_groups, **fields[POST_HOOKS]}
        optimizer.load_state_dict(ready)
    return lacking


def try_out(
    optimizer: Optimizer, states: Mapping[Any, Any], groups: list[Group]
) -> tuple[list[Group], Exception | None]:
    """What its `__setstate__` makes of the groups, and its error if any. Nothing is changed."""
    snapshot = Snapshot(optimizer)
    pairs = zip(groups, optimizer.param_groups, strict=True)
    tried = [{**group, "params": list(live["params"])} for group, live in pairs]
    state = defaultdict(dict, {key: copy.copy(value) for key, value in states.items()})
    try:
        optimizer.__setstate__({"state": state, "param_groups": tried})
    except Exception as error:
        return tried, error
    finally:
        snapshot.restore()
    return tried, None


def refusal(optimizer: Optimizer, error: Exception) -> MismatchError:
    kind = type(optimizer).__name__
    if isinstance(error, KeyError):
        return MismatchError(f"this is not the state of {kind}: it lacks {error!s:.200}")
    return MismatchError(f"{kind} does not take this state: {error!s:.400}")


@contextmanager
def _undone_on_failure(optimizer: Optimizer) -> Iterator[Snapshot]:
    snapshot = Snapshot(optimizer)
    try:
        yield snapshot
    except BaseException as error:
        snapshot.restore()
        if isinstance(error, LookupError | ValueError | TypeError | AssertionError):
            raise refusal(optimizer, error) from error
        raise
