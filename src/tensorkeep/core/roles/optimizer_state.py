"""What the state of an optimizer looks like, in a live dict or in a tree."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache

from tensorkeep.core.tree.nodes import Call

_LONGEST_NAME = 300  # that is worth a regular expression's time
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


def is_optimizer_state(state: object) -> bool:
    """Whether it has `state` and `param_groups`, as `Optimizer.state_dict()` does."""
    if not isinstance(state, Mapping):
        return False
    per_parameter, groups = state.get("state"), state.get("param_groups")
    # A tree has a call where the optimizer itself was pickled, with its defaultdict.
    is_pickled = type(per_parameter) is Call and per_parameter.name == "collections.defaultdict"
    return (
        (is_pickled or isinstance(per_parameter, Mapping))
        and isinstance(groups, list | tuple)
        and all(isinstance(group, Mapping) and "params" in group for group in groups)
    )


@lru_cache(maxsize=1024)
def suggests_optimizer(name: str) -> bool:
    """A reason for caution, and never enough to drop anything: `camera_optimizer` is learned."""
    return _OPTIMIZER.fullmatch(name[:_LONGEST_NAME]) is not None


@lru_cache(maxsize=1024)
def suggests_master_weights(name: str) -> bool:
    return _MASTER.fullmatch(name[:_LONGEST_NAME]) is not None


@lru_cache(maxsize=1024)
def is_moment(name: str) -> bool:
    return _MOMENT.fullmatch(name) is not None


def may_name_weights(name: str) -> bool:
    return _WEIGHTS.search(name[:_LONGEST_NAME]) is not None


def is_statistic(name: str) -> bool:
    """Whether this part of a parameter's state is known to be no version of the parameter."""
    return not may_name_weights(name) and _STATISTIC.search(name[:_LONGEST_NAME]) is not None
