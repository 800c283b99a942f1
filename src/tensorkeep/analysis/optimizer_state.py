"""Tells an optimizer's statistics from the weights that may be stored among them.

`state` and `param_groups` show where the state of each parameter is. Without them, as in flat keys
or where only the moments were saved, the evidence is in which paths occur together.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple

from tensorkeep.core.tree.paths import Visit

LONGEST_NAME = 300  # characters of a key that patterns look at, so that a huge key costs little
_OPTIMIZER = re.compile(
    r"(?!(\w*_)?(no|without)_optim)"
    r"(\w*_)?(optim|optimi[sz]ers?|optim(izer)?_?states?|opt_state)(_\w*|\d+|[gd])?",
    re.IGNORECASE,
)
_MASTER = re.compile(
    r"(\w*_)?(master|main|fp32)_(\w*_)?(params?|parameters|weights?|groups|copy)(_\w*)?"
    r"|master|fp32_from_\w+"
)
# Names that only optimizers give to the statistics of a gradient.
_MOMENT = re.compile(
    r"(max_)?exp_avg(_sq(_row|_col)?|_var)?|exp_inf|momentum_buffer|square_avg|acc_delta"
    r"|(qmap|absmax)[12]|dfdx"
)
# Within the state of one parameter, more names are enough: these words, and these whole names.
_STATISTIC = re.compile(
    r"(^|_)(exp_avg|exp_inf|momentum|moments?|grads?|gradients?|dfdx|hessian|variance|var|sq|square"
    r"|pre_?cond\w*|projector|projection|steps?|quant_state)\d*(_|\b)"
    r"|^([mv][12]?|[mn]u|[mv]_(avg|max|hat|row|col)\w*|(state|qmap|absmax|max)[12]|unorm_vec|denom"
    r"|sum|acc_delta|accumulator(_\d+)?|prev|mu_product|eta|RMS|GG|Q"
    r"|old_dirs|old_stps|ro|al|d|H_diag)$"
)
_WEIGHTS = re.compile(r"master|param|weight|fp32|float32|copy", re.IGNORECASE)
Verdict = Literal["optimizer", "uncertain"]
# Too common to mean anything, unless both name tensors of one shape.
_PAIRS = (("m", "v"), ("mu", "nu"), ("m1", "m2"), ("first_moment", "second_moment"))
_PARTNERS = {one: other for pair in _PAIRS for one, other in (pair, pair[::-1])}


@lru_cache(maxsize=1024)
def suggests_optimizer(name: str) -> bool:
    """A reason for caution, and never enough to drop anything: `camera_optimizer` is learned."""
    return _OPTIMIZER.fullmatch(name[:LONGEST_NAME]) is not None


@lru_cache(maxsize=1024)
def suggests_master_weights(name: str) -> bool:
    return _MASTER.fullmatch(name[:LONGEST_NAME]) is not None


@lru_cache(maxsize=1024)
def is_moment(name: str) -> bool:
    return _MOMENT.fullmatch(name) is not None


def may_name_weights(name: str) -> bool:
    return _WEIGHTS.search(name[:LONGEST_NAME]) is not None


def is_statistic(name: str) -> bool:
    """Whether this part of a parameter's state is known to be no version of the parameter."""
    return not may_name_weights(name) and _STATISTIC.search(name[:LONGEST_NAME]) is not None


class StateTensor(NamedTuple):
    """A tensor as a named part of the state of one parameter, its owner."""

    visit: Visit
    owner: str
    name: str


def state_tensor(visit: Visit, optimizer: Visit) -> StateTensor:
    """For a tensor below the `state` of `optimizer`."""
    step = visit
    while step.parent and step.depth > optimizer.depth + 3:
        step = step.parent
    if step.parent is None or step.depth < optimizer.depth + 3:
        return StateTensor(visit, visit.path, "")
    return StateTensor(visit, step.parent.path, step.child.name or "")


def judge_state(state: Sequence[StateTensor]) -> Iterator[tuple[Visit, Verdict]]:
    """A part that is not known by name is state only if it is too small to be the parameter."""
    least: dict[str, int] = defaultdict(int)  # elements that each parameter must have
    for visit, owner, name in state:
        if is_moment(name):
            least[owner] = max(least[owner], _elements(visit))
        elif _elements(visit) > 1:
            least[owner] = max(least[owner], 2)
    for visit, owner, name in state:
        is_whole_part = visit.path == f"{owner}.{name}"  # and not one of several blocks
        is_smaller = is_whole_part and 2 * _elements(visit) <= least[owner]
        is_state = is_statistic(name) or (is_smaller and not may_name_weights(name))
        yield visit, "optimizer" if is_state else "uncertain"


def judge_by_paths(
    visits: Sequence[Visit], flat_states: Sequence[str]
) -> Iterator[tuple[Visit, Verdict]]:
    """For tensors outside any `state`. Those with no sign of an optimizer get no verdict.

    `flat_states` are the beginnings of paths, such as "opt.state.", that `param_groups` is beside.
    """
    paths = _Paths(visits, tuple(flat_states))
    state = []
    for visit in visits:
        steps = visit.path.split(".")
        owner, name = ".".join(steps[:-1]), steps[-1]
        if any(map(is_moment, steps)):
            verdict: Verdict = "optimizer" if paths.confirm(visit, steps) else "uncertain"
            yield visit, verdict
            if verdict == "optimizer" and is_moment(name):
                state.append(StateTensor(visit, owner, name))
        elif paths.is_in_state(visit, steps) or paths.is_beside_moments(owner, name):
            is_master = any(map(suggests_master_weights, steps))
            state.append(StateTensor(visit, owner, "master" if is_master else name))
        elif paths.has_partner(visit, steps):
            is_named = any(map(suggests_optimizer, steps[:-1]))
            yield visit, "optimizer" if is_named else "uncertain"
    yield from judge_state(state)


class _Paths:
    def __init__(self, visits: Sequence[Visit], flat_states: tuple[str, ...]) -> None:
        self._flat_states = flat_states
        self._visits = {visit.path: visit for visit in visits}
        self._moments: dict[str, set[str]] = defaultdict(set)  # by the path that leads to them
        self._entries: set[str] = set()  # those of these paths that are the state of a parameter
        for visit in visits:
            steps = visit.path.split(".")
            if (at := _moment_at(steps)) is not None:
                self._moments[".".join(steps[:at])].add(steps[at])
        for visit in visits:
            owner, _, name = visit.path.rpartition(".")
            if is_moment(name) and self.confirm(visit, visit.path.split(".")):
                self._entries.add(owner)

    def confirm(self, visit: Visit, steps: list[str]) -> bool:
        """Whether more than its name says that it is a moment. A layer may have an `exp_avg`."""
        at = _moment_at(steps) or 0
        before, owner = steps[:at], ".".join(steps[:at])
        if _is_in_state_dict(visit) or any(map(suggests_master_weights, steps[at:])):
            return False
        if "state" in before or any(map(suggests_optimizer, before)):
            return True
        is_flat_in_layer = at == len(steps) - 1 and "." in (visit.child.name or "")
        if is_flat_in_layer:
            return before[-1] in ("weight", "bias") or f"{owner}.step" in self._visits
        is_numbered = at > 0 and before[-1].isdigit() and visit.child.name == steps[at]
        return is_numbered or len(self._moments[owner]) > 1

    def is_in_state(self, visit: Visit, steps: list[str]) -> bool:
        """As in "optimizer.state.fc.weight.sum"."""
        if "state" not in steps[:-2] or _is_in_state_dict(visit):
            return False
        at = steps.index("state")
        is_named = at > 0 and suggests_optimizer(steps[at - 1])
        return is_named or visit.path.startswith(self._flat_states)

    def is_beside_moments(self, owner: str, name: str) -> bool:
        return bool(owner) and owner in self._entries and name not in ("weight", "bias")

    def has_partner(self, visit: Visit, steps: list[str]) -> bool:
        if _is_in_state_dict(visit):
            return False
        for at, step in enumerate(steps):
            if partner := _PARTNERS.get(step):
                other = self._visits.get(".".join([*steps[:at], partner, *steps[at + 1 :]]))
                return other is not None and other.tensor.shape == visit.tensor.shape
        return False


def _moment_at(steps: list[str]) -> int | None:
    return next((at for at, step in enumerate(steps) if is_moment(step)), None)


def _is_in_state_dict(visit: Visit) -> bool:
    return hasattr(visit.child.holder, "_metadata")


def _elements(visit: Visit) -> int:
    return prod(visit.tensor.shape)
