"""What each tensor of a checkpoint is for: a weight, optimizer state, scratch, or none of them.

An optimizer's statistics must be told from the weights that may be stored among them. `state` and
`param_groups` show where the state of each parameter is. Without them, as in flat keys or where
only the moments were saved, the evidence is in which paths occur together.

The weights of quantized layers are set apart too, since their kernels need each in its own dtype.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from math import prod
from typing import Any, Literal, NamedTuple, get_args

from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import AnyTensor
from tensorkeep.core.tree.children import WRAPPER_SUBCLASS, is_module, is_packed
from tensorkeep.core.tree.keys import OWN_KEY, is_optimizer_state
from tensorkeep.core.tree.nodes import ATOMS, Call, Global, Node, expect_dict, is_array, is_tensor
from tensorkeep.core.tree.paths import Visit, walk_with
from tensorkeep.core.tree.scratch import Scratch, is_lua_module

# In order of precedence, for what is used in several ways.
Use = Literal[
    "weight",  # a parameter or buffer, and any tensor that is not known to be something else
    "uncertain",  # in or beside an optimizer, but perhaps weights, such as master weights
    "optimizer",
    "other",  # the state of a random number generator or a scheduler
    "array",  # a numpy array that is no model's, in a checkpoint that has weights
    "attribute",  # in a module, but neither registered nor known to be scratch
    "gradient",
    "scratch",
]
USES: tuple[Use, ...] = get_args(Use)

_NEAR_OPTIMIZER = ("optimizer", "uncertain")
_RANDOM_KEY = re.compile(r"(^|[._])(rng|random|manual_seed|cuda)([._]|$)", re.IGNORECASE)
_GENERATORS = {("uint8", (5056,)), ("uint32", (624,))}  # torch's and numpy's, under any name
_SCHEDULES = (("base_lrs", "last_epoch"), ("scale", "_growth_tracker"))
_LUA_GRADIENTS = ("gradWeight", "gradBias")
# As torch, Keras, Flax and Caffe2 name a layer's matrix and its bias.
_MATRIX = re.compile(r"(^|[._/])(weight|kernel|embeddings?|w\d*)(_\w+|:0)?$|/weights(:0)?$", re.I)
_BIAS = re.compile(r"(^|[./])bias(es)?(:0)?$")
_MODEL = re.compile(r"(.*[._])?(model|state_dict|params)|(model_)?weights|blobs|variables")
_DEEPEST_LAYER = 16
_COUNTER = re.compile(
    r"(^|_)(steps?|epochs?|iters?|iterations?|counts?|counter|updates|seen|tracked)$|^(n|num)_"
)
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
_DEEPEST_PART = 8  # steps below its layer; a key of endless dots must not take quadratic time
_WEIGHT = re.compile(r"weight|^(W_q|qdata|trellis|Qidxs)$")
_SCALE = re.compile(r"scale|zero|absmax|amax|quant|code|offset|alpha|^(lut|s)$", re.IGNORECASE)
# These are spared even alone, since their weight may be in another shard.
_ONLY_IN_QUANTIZED_LAYERS = re.compile(
    r"\w*(weight|input|output)_(global_)?scale(_inv|_2|_ub)?|[qkv]_scale|kv_scale|SCB"
    r"|scale_(weight|input)|\w*zero_points?|(nested_)?(absmax|quant_map)|_?amax"
)
# bitsandbytes can pack its codes into floating-point words, so only these parts give them away.
_PARTS_OF_A_WEIGHT = ("absmax", "quant_map", "quant_state")


class Used(NamedTuple):
    """A tensor or bare storage under one of its paths."""

    visit: Visit
    use: Use
    place: Visit  # the optimizer or attribute that it is part of, or else `visit`


def classify(root: Node) -> list[Used]:
    """Every tensor and bare storage under each of its paths, in the order of `walk`."""
    scratch = Scratch(root)
    found: list[Used] = []
    flat_states: dict[str, None] = {}
    for visit, branch in walk_with(root, _branch):
        if "param_groups." in (visit.child.name or ""):
            flat_states[visit.path.rpartition("param_groups.")[0] + "state."] = None
        if is_tensor(visit.value) or isinstance(visit.value, Storage):
            use, place = branch or ("weight", visit)
            if holder := scratch.place_of(visit):
                use, place = "scratch", holder
            elif use not in _NEAR_OPTIMIZER and is_tensor(visit.value) and visit.value.parameter:
                use, place = "weight", visit
            elif use in ("weight", "uncertain") and _is_random_state(visit):
                use, place = "other", visit
            found.append(Used(visit, use, place))
    return _with_data_arrays(_with_verdicts(found, list(flat_states)))


def optimizer_fields(node: Node) -> dict[Any, Node]:
    """The dict with `state` and `param_groups`, of a state dict or of a whole optimizer."""
    fields = node.state if type(node) is Call else node
    return expect_dict(fields) if isinstance(fields, dict) and is_optimizer_state(fields) else {}


def _with_verdicts(found: list[Used], flat_states: list[str]) -> list[Used]:
    """Settles which of the tensors in and around optimizers are their state."""
    state, others = [], []
    for visit, use, place in found:
        if not is_tensor(visit.value) or visit.value.parameter or visit.child.role == "buffer":
            continue
        if use == "optimizer":
            state.append(_state_tensor(visit, place))
        elif use in ("weight", "uncertain"):
            others.append(visit)
    judged = [*_judge_state(state), *_judge_by_paths(others, flat_states)]
    verdicts: dict[int, Use] = {id(visit): verdict for visit, verdict in judged}
    settled = []
    for visit, use, place in found:
        if use == "weight" and id(visit) in verdicts:
            place = _outermost(visit)
        elif use in _NEAR_OPTIMIZER:
            use = "optimizer" if _is_hyperparameter(visit, place) else "uncertain"
        settled.append(Used(visit, verdicts.get(id(visit), use), place))
    return settled


def _with_data_arrays(found: list[Used]) -> list[Used]:
    """Marks arrays that are data. In a file of arrays alone, they count as weights."""
    of_models, weights = ArrayWeights(), [each.visit for each in found if each.use == "weight"]
    data = {id(visit) for visit in weights if is_array(visit.value) and visit not in of_models}
    if len(data) in (0, len(weights)):
        return found
    return [each._replace(use="array") if id(each.visit) in data else each for each in found]


def _branch(visit: Visit, outer: tuple[Use, Visit] | None) -> tuple[Use, Visit] | None:
    """The use of all that lies below `visit`, and where that branch begins."""
    if type(visit.child.value) in ATOMS:
        return None
    child, holder = visit.child, visit.parent.value if visit.parent else None
    if is_module(visit.value) or is_lua_module(visit.value):
        return None
    if outer and outer[0] == "optimizer":
        return outer
    if child.role in ("parameter", "buffer") or _are_constants(visit) or is_packed(child):
        return None
    if visit.parent and child.name == "state" and optimizer_fields(holder):
        return "optimizer", visit.parent
    if optimizer_fields(visit.value):
        return "uncertain", visit
    if _is_schedule(visit):
        return "other", visit
    if child.name in _LUA_GRADIENTS and is_lua_module(holder):
        return "gradient", visit
    if child.name in ("grad", "_grad") and is_tensor(holder):
        return "gradient", visit
    if child.role == "attribute" and is_module(holder):
        return "attribute", visit
    return _by_name(visit, outer)


def _by_name(visit: Visit, outer: tuple[Use, Visit] | None) -> tuple[Use, Visit] | None:
    """An optimizer's name makes a branch uncertain, and so kept, unless it holds a model."""
    name, is_uncertain = visit.child.name or "", outer is not None and outer[0] == "uncertain"
    if _suggests_master_weights(name) and not is_tensor(visit.value):
        return outer or ("uncertain", visit)
    if is_uncertain or (outer is None and suggests_optimizer(name)):
        return None if _is_model(visit.value) else outer or ("uncertain", visit)
    return outer


def _is_model(node: Node) -> bool:
    entries = node.items() if isinstance(node, dict) else ()
    return hasattr(node, "_metadata") or any(
        type(key) is str and key.endswith(("weight", "bias")) and is_tensor(value)
        for key, value in entries
    )


def _is_hyperparameter(visit: Visit, optimizer: Visit) -> bool:
    """A single number in one of its groups, as a learning rate can be."""
    is_number = is_tensor(visit.value) and not (visit.value.shape or visit.value.parameter)
    group = visit.parent
    groups = group.parent if group else None
    return bool(
        is_number and groups and groups.parent is optimizer and groups.child.name == "param_groups"
    )


def _outermost(visit: Visit) -> Visit:
    while visit.parent and visit.depth > 1:
        visit = visit.parent
    return visit


def _are_constants(visit: Visit) -> bool:
    """Whether these are a TorchScript module's constants, where freezing puts weights."""
    holder = visit.parent.value if visit.parent else None
    is_scripted = type(holder) is Call and holder.name.startswith("__torch__")
    return is_scripted and visit.child.name == "CONSTANTS"


def _is_schedule(visit: Visit) -> bool:
    """The state of a learning-rate scheduler, or of a gradient scaler."""
    fields = visit.value if visit.parent and isinstance(visit.value, dict) else {}
    return any(all(key in fields for key in keys) for keys in _SCHEDULES)


def _is_random_state(visit: Visit) -> bool:
    dtype = visit.value.dtype.name if is_tensor(visit.value) else None
    if is_tensor(visit.value) and (dtype, visit.value.shape) in _GENERATORS:
        return True
    # torch keeps bytes and numpy words, and a Checkpointer keeps Python's numbers as int64.
    fits = dtype in ("uint8", "uint32") or (dtype == "int64" and visit.path.startswith(OWN_KEY))
    return fits and _RANDOM_KEY.search(visit.path[-LONGEST_NAME:]) is not None


class ArrayWeights:
    """The visits of arrays that lie beside a layer's matrix or bias, or in a model's branch."""

    def __init__(self) -> None:
        self._has_layer: dict[int, bool] = {}

    def __contains__(self, visit: Visit) -> bool:
        holder = visit.child.holder
        if visit.child.role not in ("entry", "item") or "_extra_state" in visit.path:
            return False
        if id(holder) not in self._has_layer:
            entries = holder.items() if isinstance(holder, dict) else ()
            self._has_layer[id(holder)] = any(_is_of_layer(*entry) for entry in entries)
        return self._has_layer[id(holder)] or _is_in_model(visit)


def _is_of_layer(key: Node, value: Node) -> bool:
    if type(key) is not str or not is_tensor(value):
        return False
    key = key[-LONGEST_NAME:]
    return bool(_BIAS.search(key) or (len(value.shape) > 1 and _MATRIX.search(key)))


def _is_in_model(visit: Visit) -> bool:
    """Whether only dicts, lists and tuples lie between it and a key that names a model."""
    branch = visit.parent
    while branch and visit.depth - branch.depth <= _DEEPEST_LAYER:
        if not isinstance(branch.value, dict | list | tuple):
            return False
        if _MODEL.fullmatch((branch.child.name or "")[-LONGEST_NAME:]):
            return True
        branch = branch.parent
    return False


class Counters:
    """The visits of tensors that count steps or the like, and so are never cast or averaged."""

    def __init__(self) -> None:
        self._state_dicts: dict[int, bool] = {}

    def __contains__(self, visit: Visit) -> bool:
        tensor, holder = visit.tensor, visit.child.holder
        is_single = tensor.layout != "nested" and prod(tensor.shape) == 1
        if not is_single or tensor.parameter or visit.child.role == "parameter":
            return False
        if _COUNTER.search(visit.path.rpartition(".")[2]):
            return True
        if tensor.shape or not isinstance(holder, dict):
            return not tensor.shape and visit.parent is not None
        if id(holder) not in self._state_dicts:
            has_weights = any(is_tensor(value) and value.shape for value in holder.values())
            only_tensors = all(is_tensor(value) or value is None for value in holder.values())
            is_state_dict = hasattr(holder, "_metadata") or (has_weights and only_tensors)
            self._state_dicts[id(holder)] = is_state_dict
        return visit.child.role != "buffer" and not self._state_dicts[id(holder)]


@lru_cache(maxsize=1024)
def suggests_optimizer(name: str) -> bool:
    """A reason for caution, and never enough to drop anything: `camera_optimizer` is learned."""
    return _OPTIMIZER.fullmatch(name[:LONGEST_NAME]) is not None


@lru_cache(maxsize=1024)
def _suggests_master_weights(name: str) -> bool:
    return _MASTER.fullmatch(name[:LONGEST_NAME]) is not None


@lru_cache(maxsize=1024)
def _is_moment(name: str) -> bool:
    return _MOMENT.fullmatch(name) is not None


def may_name_weights(name: str) -> bool:
    return _WEIGHTS.search(name[:LONGEST_NAME]) is not None


def _is_statistic(name: str) -> bool:
    """Whether this part of a parameter's state is known to be no version of the parameter."""
    return not may_name_weights(name) and _STATISTIC.search(name[:LONGEST_NAME]) is not None


class _StateTensor(NamedTuple):
    """A tensor as a named part of the state of one parameter, its owner."""

    visit: Visit
    owner: str
    name: str


def _state_tensor(visit: Visit, optimizer: Visit) -> _StateTensor:
    """For a tensor below the `state` of `optimizer`."""
    step = visit
    while step.parent and step.depth > optimizer.depth + 3:
        step = step.parent
    if step.parent is None or step.depth < optimizer.depth + 3:
        return _StateTensor(visit, visit.path, "")
    return _StateTensor(visit, step.parent.path, step.child.name or "")


def _judge_state(state: Sequence[_StateTensor]) -> Iterator[tuple[Visit, Verdict]]:
    """A part that is not known by name is state only if it is too small to be the parameter."""
    least: dict[str, int] = defaultdict(int)  # elements that each parameter must have
    for visit, owner, name in state:
        if _is_moment(name):
            least[owner] = max(least[owner], _elements(visit))
        elif _elements(visit) > 1:
            least[owner] = max(least[owner], 2)
    for visit, owner, name in state:
        is_whole_part = visit.path == f"{owner}.{name}"  # and not one of several blocks
        is_smaller = is_whole_part and 2 * _elements(visit) <= least[owner]
        is_state = _is_statistic(name) or (is_smaller and not may_name_weights(name))
        yield visit, "optimizer" if is_state else "uncertain"


def _judge_by_paths(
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
        if any(map(_is_moment, steps)):
            verdict: Verdict = "optimizer" if paths.confirm(visit, steps) else "uncertain"
            yield visit, verdict
            if verdict == "optimizer" and _is_moment(name):
                state.append(_StateTensor(visit, owner, name))
        elif paths.is_in_state(visit, steps) or paths.is_beside_moments(owner, name):
            is_master = any(map(_suggests_master_weights, steps))
            state.append(_StateTensor(visit, owner, "master" if is_master else name))
        elif paths.has_partner(visit, steps):
            is_named = any(map(suggests_optimizer, steps[:-1]))
            yield visit, "optimizer" if is_named else "uncertain"
    yield from _judge_state(state)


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
            if _is_moment(name) and self.confirm(visit, visit.path.split(".")):
                self._entries.add(owner)

    def confirm(self, visit: Visit, steps: list[str]) -> bool:
        """Whether more than its name says that it is a moment. A layer may have an `exp_avg`."""
        at = _moment_at(steps) or 0
        before, owner = steps[:at], ".".join(steps[:at])
        if _is_in_state_dict(visit) or any(map(_suggests_master_weights, steps[at:])):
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
    return next((at for at, step in enumerate(steps) if _is_moment(step)), None)


def _is_in_state_dict(visit: Visit) -> bool:
    return hasattr(visit.child.holder, "_metadata")


def _elements(visit: Visit) -> int:
    return prod(visit.tensor.shape)


class QuantizedLayers:
    """A layer is quantized if its weight is stored as integers or in eight bits or fewer."""

    def __init__(self, visits: Sequence[Visit]) -> None:
        self._codes: set[str] = set()  # the paths of the stored weights
        self._layers: set[str] = set()  # in which such a tensor is the weight
        self._suspects: set[str] = set()  # in which it may as well be a mask or an image
        self._torch_layers: set[str] = set()  # whose kernels take the bias only in float32
        for visit in visits:
            if is_tensor(visit.value):
                self._learn(visit)

    def is_codes(self, visit: Visit) -> bool:
        """Whether it is the stored weight of such a layer."""
        return _outer_path(visit) in self._codes

    def layer_of(self, visit: Visit) -> str | None:
        """The path of the quantized layer that needs this tensor as it is, if one does."""
        path = _outer_path(visit)
        layer, _, name = path.rpartition(".")
        name = name[:LONGEST_NAME]
        for branch in islice(_branches(path), _DEEPEST_PART):
            owner, _, step = branch.rpartition(".")
            if branch in self._codes or (owner in self._layers and "quant" in step.lower()):
                return owner
        if layer in self._torch_layers and (name in ("scale", "bias") or name.isdigit()):
            return layer
        is_plain = name.endswith(("weight", "bias"))
        is_part = (
            (layer in self._layers and not is_plain)
            or (layer in self._suspects and _SCALE.search(name))
            or _ONLY_IN_QUANTIZED_LAYERS.fullmatch(name)
        )
        return layer if is_part else None

    def _learn(self, visit: Visit) -> None:
        tensor, path = visit.tensor, _outer_path(visit)
        layer, _, name = path.rpartition(".")
        if name == "zero_point" or (tensor.dtype.kind == "quantized" and name.isdigit()):
            self._torch_layers.add(layer)
        for part in _PARTS_OF_A_WEIGHT:
            weight, found, _ = f"{path}.".partition(f".{part}.")
            if found and "weight" in weight.rpartition(".")[2]:
                self._codes.add(weight)
        # Deeper inside a subclass are such things as the ranks of a DTensor's mesh.
        is_data = path == visit.path or (visit.parent and _is_subclass(visit.parent.value))
        if not (is_data and _may_be_codes(tensor)):
            return
        is_narrow_float = tensor.dtype.kind == "float"
        if is_narrow_float or path != visit.path:
            self._codes.add(path)
        if layer.rpartition(".")[2] == "weight":  # which was flattened into its parts
            self._codes.add(layer)
        if _WEIGHT.search(name[:LONGEST_NAME]) and tensor.shape:
            self._codes.add(path)
            self._layers.add(layer)
        if is_narrow_float or len(tensor.shape) > 1:
            self._suspects.add(layer)


def _may_be_codes(tensor: AnyTensor) -> bool:
    kind, size = tensor.dtype.kind, tensor.dtype.itemsize
    return (
        kind in ("quantized", "bits")
        or (kind == "float" and size == 1)
        or (kind == "int" and size < 8)
    )


def _outer_path(visit: Visit) -> str:
    """A subclass that wraps tensors, as those of torchao do, is one tensor with one path."""
    path, step = visit.path, visit.parent
    while step:
        path = step.path if _is_subclass(step.value) else path
        step = step.parent
    return path


def _is_subclass(node: Node) -> bool:
    if type(node) is not Call or type(node.callee) is not Global:
        return False
    return node.how == "subclass" or node.callee == WRAPPER_SUBCLASS


def _branches(path: str) -> Iterator[str]:
    yield path
    while "." in path:
        path = path.rpartition(".")[0]
        yield path
