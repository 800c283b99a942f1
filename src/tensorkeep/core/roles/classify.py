"""What each tensor of a checkpoint is for: a weight, optimizer state, scratch, or none of them."""

from __future__ import annotations

import re
from collections import OrderedDict
from typing import Literal, NamedTuple, get_args

from tensorkeep.core.roles.scratch import Scratch, is_lua_module
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tree.nn_modules import is_packed
from tensorkeep.core.tree.nodes import ATOMS, Call, Node, is_tensor
from tensorkeep.core.tree.paths import Visit, is_module, walk
from tensorkeep.core.tree.selection import Selection, select

# In order of precedence, for what is used in several ways.
Use = Literal[
    "weight",  # a parameter or buffer, and any tensor that is not known to be something else
    "optimizer",
    "other",  # the state of a random number generator or a scheduler
    "attribute",  # in a module, but neither registered nor known to be scratch
    "gradient",
    "scratch",
]
USES: tuple[Use, ...] = get_args(Use)

_OPTIMIZER = (
    r"(?!(\w*_)?(no|without)_optim)"
    r"(\w*_)?(optim|optimi[sz]ers?|optim(izer)?_?states?|opt_state)(_\w*|\d+|[gd])?"
)
_MOMENTS = "state|exp_avg|exp_avg_sq|momentum_buffer|square_avg"
_OPTIMIZER_KEY = re.compile(_OPTIMIZER, re.IGNORECASE)
_FLAT_OPTIMIZER_KEY = re.compile(
    rf"(^|\.){_OPTIMIZER}\.(.*\.)?({_MOMENTS})(\.|$)|(^|\.)state\..*\.(exp_avg|exp_avg_sq)$",
    re.IGNORECASE,
)
_RANDOM_KEY = re.compile(r"(^|[._])(rng|random|random_states?)([._]|$)", re.IGNORECASE)
_SCHEDULES = (("base_lrs", "last_epoch"), ("scale", "_growth_tracker"))
_LONGEST_KEY = 300  # that is worth a regular expression's time
_LUA_GRADIENTS = ("gradWeight", "gradBias")


class Used(NamedTuple):
    """A tensor or bare storage under one of its paths."""

    visit: Visit
    use: Use
    place: Visit  # the optimizer or attribute that it is part of, or else `visit`


def classify(root: Node) -> list[Used]:
    """Every tensor and bare storage under each of its paths, in the order of `walk`."""
    scratch = Scratch(root)
    found: list[Used] = []
    inherited: list[tuple[Use, Visit] | None] = []
    for visit in walk(root):
        if type(visit.value) in ATOMS:
            continue
        del inherited[visit.depth :]
        branch = _branch(visit, inherited[-1] if inherited else None)
        inherited.append(branch)
        if is_tensor(visit.value) or isinstance(visit.value, Storage):
            use, place = branch or ("weight", visit)
            if holder := scratch.place_of(visit):
                use, place = "scratch", holder
            elif is_tensor(visit.value) and visit.value.parameter:
                use, place = "weight", visit
            elif use == "weight" and _is_random_state(visit):
                use = "other"
            found.append(Used(visit, use, place))
    return found


def without_optimizer(root: Node) -> Selection:
    """The tree without its optimizers, by the rules of `select`."""
    places = [used.place for used in classify(root) if used.use == "optimizer"]
    # The root cannot go, so a file that is all optimizer loses its state.
    paths = {place.path if place.parent else "state" for place in places}
    return select(root, also_drop=lambda visit: visit.path in paths)


def _branch(visit: Visit, outer: tuple[Use, Visit] | None) -> tuple[Use, Visit] | None:
    """The use of all that lies below `visit`, and where that branch begins."""
    child, holder = visit.child, visit.parent.value if visit.parent else None
    if is_module(visit.value) or is_lua_module(visit.value):
        return None
    if outer and outer[0] == "optimizer":
        return outer
    if child.role in ("parameter", "buffer") or _are_constants(visit) or is_packed(child):
        return None
    if _is_optimizer(visit):
        return "optimizer", visit
    if _is_schedule(visit):
        return "other", visit
    if child.name in _LUA_GRADIENTS and is_lua_module(holder):
        return "gradient", visit
    if child.name in ("grad", "_grad") and is_tensor(holder):
        return "gradient", visit
    if child.role == "attribute" and is_module(holder):
        return "attribute", visit
    return outer


def _are_constants(visit: Visit) -> bool:
    """Of a TorchScript module's code, which is where freezing puts the weights."""
    holder = visit.parent.value if visit.parent else None
    is_scripted = type(holder) is Call and holder.name.startswith("__torch__")
    return is_scripted and visit.child.name == "CONSTANTS"


def _is_optimizer(visit: Visit) -> bool:
    value = visit.value
    if is_tensor(value):
        return _FLAT_OPTIMIZER_KEY.search(visit.path[-_LONGEST_KEY:]) is not None
    fields = value.state if type(value) is Call else value
    if isinstance(fields, dict) and "param_groups" in fields and "state" in fields:
        return True
    if type(value) is OrderedDict and "_metadata" in vars(value):
        return False  # the state dict of a module, whatever its key
    if not _OPTIMIZER_KEY.fullmatch((visit.child.name or "")[:_LONGEST_KEY]):
        return False
    keys = value if isinstance(value, dict) else ()
    return not any(type(key) is str and key.endswith(("weight", "bias")) for key in keys)


def _is_schedule(visit: Visit) -> bool:
    """The state of a learning-rate scheduler, or of a gradient scaler."""
    fields = visit.value if visit.parent and isinstance(visit.value, dict) else {}
    return any(all(key in fields for key in keys) for keys in _SCHEDULES)


def _is_random_state(visit: Visit) -> bool:
    is_bytes = is_tensor(visit.value) and visit.value.dtype.name == "uint8"
    return is_bytes and _RANDOM_KEY.search(visit.path[-_LONGEST_KEY:]) is not None
