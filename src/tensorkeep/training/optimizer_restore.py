"""`optimizer_state` and `restore_optimizer`, with the dtype, device and memory of each tensor."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch.nn.parameter import is_lazy
from torch.optim import ASGD, Optimizer

from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.keys import is_optimizer_state
from tensorkeep.distributed.in_place import Saved, copy_all, is_dtensor, is_strided, read_tensor
from tensorkeep.errors import MismatchError, UsageError, listing
from tensorkeep.formats.document import Document
from tensorkeep.training import OWN_KEY
from tensorkeep.training.live import (
    POST_HOOKS,
    PRE_HOOKS,
    SCALAR_KEYS,
    TORCH_KEYS,
    OptimizerBackup,
    Placeholders,
    allowed_for,
    can_have_placeholder,
    duplicate,
    has_own_load,
    inner_tensors,
    innermost,
    is_from_torch,
    is_optimizer,
    live_parameters,
    live_state,
    read,
    runs_own_code_on_load,
    tensors_in,
)
from tensorkeep.training.optimizer_matching import (
    LiveMember,
    Matching,
    Models,
    SavedMember,
    are_named,
    check_settings,
    live_members,
    merge_groups,
    saved_kind,
)
from tensorkeep.training.reports import DtypeChange, OptimizerReport

CastRule = Literal["auto", "keep", "parameter"]
_USAGE = "restore_optimizer takes an optimizer, and then the dict of its state"


def optimizer_state(optimizer: Optimizer, model: Models = None) -> dict[str, Any]:
    """`optimizer.state_dict()`, with each parameter's name, shape and dtype. Stock loads it too.

    `model` gives the names: a module, or a dict of modules if the optimizer trains several.
    """
    if not is_optimizer(optimizer):
        raise UsageError("optimizer_state takes an optimizer, and then its model")
    parameters = [
        {
            "name": member.label if member.names else None,
            "shape": None if is_lazy(member.parameter) else list(member.parameter.shape),
            "dtype": str(member.parameter.dtype).removeprefix("torch."),
        }
        for member in live_members(optimizer, model)
    ]
    record = {"optimizer": type(innermost(optimizer)).__name__, "parameters": parameters}
    state = optimizer.state_dict()
    # One that chains several may return a list, which has no place for the record.
    return {**state, OWN_KEY: record} if isinstance(state, Mapping) else state


def restore_optimizer(
    optimizer: Optimizer,
    state: Mapping[str, Any],
    model: Models = None,
    *,
    strict: bool = True,
    cast: CastRule = "auto",
) -> OptimizerReport:
    """Copy `state` into `optimizer`, or raise `MismatchError` and change nothing.

    State tensors that the optimizer already has are overwritten, as a model's parameters are.

    Args:
        state: From `optimizer_state`, or from the optimizer's own `state_dict()`.
        model: Gives the parameters' names. Where either side has none, they match by position.
        strict: With False, restore the parameters that fit and report the rest.
        cast: "auto" casts floating state only where its parameter's dtype has changed. "keep"
            never casts it, and "parameter" always gives it the parameter's dtype.
    """
    loading = OptimizerLoading(optimizer, model, strict=strict, cast=cast)
    loading.check(state)
    return loading.apply()


class OptimizerLoading:
    """One restore in two steps, so that a caller can check several objects before changing any."""

    def __init__(
        self,
        optimizer: Optimizer,
        model: Models = None,
        *,
        strict: bool = True,
        cast: CastRule = "auto",
        allow: Any = (),
    ) -> None:
        if not is_optimizer(optimizer):
            raise UsageError(_USAGE)
        if cast not in ("auto", "keep", "parameter"):
            raise UsageError(f"cast is 'auto', 'keep' or 'parameter', not {cast!r}")
        self._optimizer, self._inner = optimizer, innermost(optimizer)
        self._model = model
        self._strict = strict
        self._allow = allowed_for((each for _, each in tensors_in(live_state(optimizer))), allow)
        self._placeholders = Placeholders()
        self._converter = StateConverter(self._inner, cast, self._placeholders)
        self._own_layout: _OwnLayout | None = None
        self.ignored_names = False  # whether it was saved with names, yet matched by position
        # Whether its own code may still refuse in `apply`. Then its tensors are not overwritten.
        self.can_refuse_late = runs_own_code_on_load(optimizer)

    def check(self, state: Any, document: Document | None = None) -> None:
        """Raise `MismatchError` unless it fits. `state` is live, or part of `document`'s tree."""
        has_hooks = vars(self._inner).get(PRE_HOOKS)  # which may look at the values
        state = _read_state(state, document, self._allow, None if has_hooks else self._placeholders)
        if self._is_in_own_layout(state):
            self._own_layout = _OwnLayout(self._optimizer, state, self._model)
            return
        self._saved = self._after_pre_hooks(state)
        matching = Matching(self._inner, self._saved, self._model, strict=self._strict)
        self._matching = matching
        matching.check()
        self.ignored_names = matching.matched_by == "position" and are_named(matching.saved)
        for live, old in matching.pairs.items():
            self._converter.check(live, old, matching.states[live])
        self._groups, self._kept = merge_groups(self._inner, self._saved, matching.pairs)
        is_other_kind = saved_kind(self._saved) not in (None, type(self._inner).__name__)
        if is_other_kind or is_from_torch(self._inner):
            check_settings(self._inner, self._groups)
        self._refuse_positional_extras()

    def apply(self) -> OptimizerReport:
        """Call it after the model is loaded, since the state goes where the parameters are."""
        if self._own_layout:
            return self._own_layout.apply()
        matching = self._matching
        groups = [{**group, "params": []} for group in self._groups]
        for member in matching.live:
            groups[member.group]["params"].append(member.position)
        rest = {k: v for k, v in self._saved.items() if k not in ("state", "param_groups")}
        ready = {**copy.deepcopy(rest), "state": self._merged_state(), "param_groups": groups}
        if self.can_refuse_late:
            self._converter.fill()  # new tensors, whose values its code may read
        with _undone_on_failure(self._optimizer) as backup:
            lacking = _load_prepared(self._optimizer, ready, backup.optimizers)
            self._converter.fill()  # its present tensors, once nothing can refuse
        return OptimizerReport(
            matched_by=matching.matched_by,
            restored=tuple(member.label for member in matching.pairs),
            missing=tuple(matching.missing),
            unexpected=tuple(matching.unexpected),
            mismatched=tuple(member.label for member in matching.misfits),
            casts=tuple(self._converter.casts),
            kept=(*self._kept, *lacking),
        )

    def _is_in_own_layout(self, state: Any) -> bool:
        if is_optimizer_state(state) or not has_own_load(self._optimizer):
            return False
        # Pre-hooks that turn another layout into torch's come first, unless it is a wrapper's.
        has_hooks = vars(self._inner).get(PRE_HOOKS)
        return not (has_hooks and is_optimizer_state(self._optimizer.state_dict()))

    def _after_pre_hooks(self, state: Any) -> dict[str, Any]:
        if not isinstance(state, Mapping):
            raise UsageError(_USAGE)
        saved = dict(state)
        for hook in vars(self._inner).get(PRE_HOOKS, {}).values():
            if (changed := hook(self._optimizer, saved)) is not None:
                saved = changed
        if not is_optimizer_state(saved):
            raise MismatchError(
                f"an optimizer's state has 'state' and 'param_groups', and this has "
                f"{listing(map(str, saved)) or 'nothing'}"
            )
        return dict(saved)

    def _refuse_positional_extras(self) -> None:
        """Only the optimizer's own code knows whether they are in the order of its parameters."""
        extras = [
            str(key)
            for key, value in self._saved.items()
            if key not in ("state", "param_groups", OWN_KEY)
            and not isinstance(value, str | int | float | None)
        ]
        if extras and self._matching.moved and has_own_load(self._optimizer):
            raise MismatchError(
                "the parameters are in another order than when they were saved, and "
                f"{type(self._optimizer).__name__} may keep {listing(extras)} in the old order",
                "Give the optimizer its parameters in the saved order",
            )

    def _merged_state(self) -> dict[Any, Any]:
        """By live position. What belongs to no parameter comes along as it is."""
        saved, live, matching = self._saved["state"], live_state(self._optimizer), self._matching
        parameters = [member.parameter for member in matching.live]
        reusable = None if self.can_refuse_late else FreeTensors(live, saved, parameters)
        merged = {key: copy.deepcopy(saved[key]) for key in matching.unbound}
        for member in matching.live:
            if (old := matching.pairs.get(member)) and old.key in saved:
                merged[member.position] = self._converter.convert(
                    member, old, saved[old.key], reusable
                )
            elif not old and member.parameter in live:
                merged[member.position] = live[member.parameter]
        return merged


class _OwnLayout:
    """State in a layout that only its optimizer knows, as wrappers such as Lookahead save it.

    The optimizer goes by position, so recorded parameters have to be where they were.
    """

    def __init__(self, optimizer: Optimizer, state: Any, model: Models) -> None:
        self._optimizer = optimizer
        self._labels = [member.label for member in live_members(optimizer, model)]
        self._state = state
        if isinstance(state, Mapping) and OWN_KEY in state:
            self._state = {key: value for key, value in state.items() if key != OWN_KEY}
            self._check(state[OWN_KEY], model)

    def apply(self) -> OptimizerReport:
        # It gets a copy, since torch keeps the tensors that it is given.
        parameters = {id(each): each for each in live_parameters(self._optimizer)}
        with _undone_on_failure(self._optimizer):
            self._optimizer.load_state_dict(copy.deepcopy(self._state, parameters))
        return OptimizerReport("position", tuple(self._labels), (), (), (), (), ())

    def _check(self, record: Mapping[str, Any], model: Models) -> None:
        count, kind = len(record["parameters"]), type(self._optimizer).__name__
        advice = f"{kind} has a layout of its own, which can only be restored whole and in order"
        if count != len(self._labels):
            cause = f"it has state for {count:,} parameters, and {kind} has {len(self._labels):,}"
            raise MismatchError(cause, advice)
        positions = iter(range(count))
        groups = [
            {"params": [next(positions) for _ in group["params"]]}
            for group in self._optimizer.param_groups
        ]
        outline = {"state": {}, "param_groups": groups, OWN_KEY: record}
        matching = Matching(self._optimizer, outline, model, strict=True)
        faults = matching.faults() or [
            f"{live.label!r} was saved at position {old.position}, and is now at {live.position}"
            for live, old in matching.moved.items()
        ]
        if faults:
            raise MismatchError("; ".join(faults[:8]), advice)


def _load_prepared(
    optimizer: Optimizer, ready: dict[str, Any], nested: list[Optimizer]
) -> list[str]:
    """Call `load_state_dict` without torch's casts, and return the settings that `ready` lacked.

    `ready` has been through the pre-hooks. `nested` is the optimizer and those inside it.
    """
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

    with ExitStack() as undo:
        for each in nested:
            fields = vars(each)
            if PRE_HOOKS in fields and [*map(id, live_parameters(each))] == [*map(id, parameters)]:
                undo.callback(fields.update, {key: fields[key] for key in (PRE_HOOKS, POST_HOOKS)})
                still_to_run = {} if each is inner else fields[PRE_HOOKS]
                fields[PRE_HOOKS] = {**still_to_run, "tensorkeep": key_by_parameter}
                fields[POST_HOOKS] = {"tensorkeep": complete_groups, **fields[POST_HOOKS]}
        optimizer.load_state_dict(ready)
    return lacking


@contextmanager
def _undone_on_failure(optimizer: Optimizer) -> Iterator[OptimizerBackup]:
    backup = OptimizerBackup(optimizer, values=has_own_load(optimizer))
    try:
        yield backup
    except BaseException as error:
        backup.restore()
        kind = type(optimizer).__name__
        if isinstance(error, KeyError):
            cause = f"this is not the state of {kind}: it lacks {error!s:.200}"
            raise MismatchError(cause) from error
        if isinstance(error, LookupError | ValueError | TypeError | AssertionError):
            raise MismatchError(f"{kind} does not take this state: {error!s:.400}") from error
        raise


def _read_state(
    state: Any, document: Document | None, allow: Any, placeholders: Placeholders | None
) -> Any:
    """`state` as live objects. With `placeholders`, its large tensors stay in their file.

    It is part of the tree of `document`, or else live except for its parameters' tensors.
    """
    nodes = _tensor_nodes(state, scalars=not document) if placeholders or not document else []
    if nodes:
        entries = {key: copy.copy(value) for key, value in state["state"].items()}
        for key, name, _ in nodes:
            entries[key][name] = None
        state = {**state, "state": entries}
    if document:
        state = read(state, document, allow, weights_only=True)
    made: dict[Tensor, torch.Tensor] = {}
    for key, name, node in nodes:
        if node not in made:
            made[node] = (
                placeholders.make(node) if placeholders and node.shape else read_tensor(node)
            )
        state["state"][key][name] = made[node]
    return state


def _tensor_nodes(state: Any, *, scalars: bool) -> list[tuple[Any, Any, Tensor]]:
    """The plain tensors directly in a parameter's state. Scalars are best read all at once."""
    if not (is_optimizer_state(state) and isinstance(state["state"], dict)):
        return []
    listed = {key for group in state["param_groups"] for key in group["params"]}
    return [
        (key, name, value)
        for key, entries in state["state"].items()
        if key in listed and isinstance(entries, dict)
        for name, value in entries.items()
        if can_have_placeholder(value) and not (value.attributes or value.parameter)
        if scalars or value.shape
    ]


class StateConverter:
    """Gives saved state the form that live parameters need, and lists the casts."""

    def __init__(self, optimizer: Optimizer, rule: CastRule, placeholders: Placeholders) -> None:
        self.casts: list[DtypeChange] = []
        self._optimizer = optimizer
        self._rule = rule
        self._placeholders = placeholders
        self._made: dict[int, Any] = {}  # a memo for `deepcopy`
        self._copies: list[tuple[torch.Tensor, Saved]] = []

    def check(self, live: LiveMember, saved: SavedMember, state: Any) -> None:
        """Raise now if a cast is going to need the caller's choice."""
        for key, tensor in tensors_in(state):
            self._dtype(live, saved, key, tensor)

    @torch.no_grad()
    def convert(
        self, live: LiveMember, saved: SavedMember, state: Any, reusable: FreeTensors | None
    ) -> Any:
        """The parameter's new state, whose tensors get their values in `fill`."""
        free = reusable.of(live.parameter, state) if reusable else {}
        # Another library's parameters may share state, such as a count of steps. torch's never do.
        made = {} if is_from_torch(self._optimizer) else self._made
        for key, tensor in tensors_in(state):
            dtype = self._dtype(live, saved, key, tensor)
            if dtype != tensor.dtype:
                self.casts.append(DtypeChange.of(f"{live.label}.{key}", tensor.dtype, dtype))
            if id(tensor) not in made:
                made[id(tensor)] = self._place(live, key, tensor, dtype, free.get(key))
        # With the tensors in its memo, this keeps every container and other value just as it is.
        return copy.deepcopy(state, made)

    def fill(self) -> None:
        """All at once, which lets reads and transfers be batched."""
        copies, self._copies = self._copies, []
        copy_all(copies)

    def _place(
        self,
        live: LiveMember,
        key: str,
        tensor: torch.Tensor,
        dtype: torch.dtype,
        free: torch.Tensor | None,
    ) -> torch.Tensor:
        device = self._device(live, key, tensor)
        if free is not None and free.device != device:
            free = None
        source = self._placeholders.source(tensor)
        if isinstance(source, Tensor):
            tensor = torch.empty_strided(source.shape, source.strides, device="meta")
        if is_dtensor(tensor) or (type(tensor) is torch.Tensor and is_strided(tensor)):
            template = _template_for(key, tensor, live.parameter)
            if free is None or not _can_hold(free, template, dtype):
                free = torch.empty_like(template, dtype=dtype, device=device)
            self._copies.append((free, source))
            return free
        made = duplicate(tensor, device)
        return made if made.dtype == dtype else made.to(dtype)

    def _device(self, live: LiveMember, key: str, tensor: torch.Tensor) -> torch.device:
        group = self._optimizer.param_groups[live.group]
        on_device = group.get("fused") or group.get("capturable")
        if key != "step" or on_device or isinstance(self._optimizer, ASGD):
            return live.parameter.device
        on_cpu = tensor.is_cpu or is_from_torch(self._optimizer)
        return torch.device("cpu") if on_cpu else live.parameter.device

    def _dtype(
        self, live: LiveMember, saved: SavedMember, key: str, state: torch.Tensor
    ) -> torch.dtype:
        own, wanted = state.dtype, live.parameter.dtype
        if key == "step":  # which fused kernels take to be float32
            return torch.float32 if self._optimizer.param_groups[live.group].get("fused") else own
        if (
            self._rule == "keep"
            or own == wanted
            or not _follows_parameter_dtype(key, state, live.parameter)
        ):
            return own
        if self._rule == "parameter":
            return wanted
        if (before := saved.recorded.get("dtype")) is not None:
            return wanted if str(own) == f"torch.{before}" else own
        return self._unrecorded_dtype(live, key, own)

    def _unrecorded_dtype(self, live: LiveMember, key: str, own: torch.dtype) -> torch.dtype:
        """A stock dict does not say whether the parameter's dtype has changed since."""
        wanted, stock = live.parameter.dtype, is_from_torch(self._optimizer)
        if stock and key.partition(".")[0] in TORCH_KEYS:
            return wanted
        current = dict(tensors_in(live_state(self._optimizer).get(live.parameter))).get(key)
        if current is not None and current.dtype == own:
            return own
        if torch.promote_types(own, wanted) == wanted:
            return wanted
        if stock:  # the program has put it there, as it does with master weights
            return own
        raise MismatchError(
            f"{key} of {live.label!r} is {own} and the parameter is {wanted}",
            f"The saved state does not say whether {type(self._optimizer).__name__} means it to "
            "be more precise. Pass cast='keep' to leave it so, or cast='parameter' to round it",
        )


def _follows_parameter_dtype(key: str, state: torch.Tensor, parameter: torch.Tensor) -> bool:
    if (key in SCALAR_KEYS and state.numel() == 1) or (not state.ndim and parameter.ndim):
        return False
    if not (is_strided(state) or state.is_sparse or is_dtensor(state)):
        return False  # a wrapper, such as those around 8-bit state
    pair = (state, parameter)
    is_wide_float = all(each.is_floating_point() and each.element_size() > 1 for each in pair)
    return is_wide_float or all(each.is_complex() for each in pair)


def _template_for(key: str, state: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """The tensor whose strides and shards it gets. Fused kernels need the parameter's."""
    if key == "step" or is_lazy(parameter) or state.shape != parameter.shape:
        return state
    if is_dtensor(parameter):
        return parameter.detach()
    return parameter.detach().as_subclass(torch.Tensor) if is_strided(parameter) else state


def _can_hold(free: torch.Tensor, template: torch.Tensor, dtype: torch.dtype) -> bool:
    if is_dtensor(template):
        return _layout(free) == _layout(template, dtype)
    return _layout(free) == _layout(torch.empty_like(template, dtype=dtype, device="meta"))


class FreeTensors:
    """The state tensors that a restore may overwrite, as nothing else uses their memory."""

    def __init__(
        self, live: Mapping[Any, Any], saved: Mapping[Any, Any], parameters: Iterable[torch.Tensor]
    ) -> None:
        self._live = live
        self._uses = Counter(start for _, each in tensors_in(live) for start in _starts(each))
        self._sources = {start[0] for _, each in tensors_in(saved) for start in _starts(each)}
        others = [each for parameter in parameters for each in (parameter, parameter.grad)]
        self._model = {start[0] for each in others if each is not None for start in _starts(each)}

    def of(self, parameter: torch.Tensor, saved: Any) -> dict[str, torch.Tensor]:
        """By their paths in the parameter's state, of which `saved` is the replacement."""
        sources = dict(tensors_in(saved))
        return {
            path: tensor
            for path, tensor in tensors_in(self._live.get(parameter))
            if path in sources and self._is_free(tensor, sources[path])
        }

    def _is_free(self, tensor: torch.Tensor, source: torch.Tensor) -> bool:
        starts = _starts(tensor)
        if not starts or tensor.requires_grad or tensor.is_inference():
            return False
        if any(self._uses[start] > 1 or start[0] in self._model for start in starts):
            return False
        # A state dict in memory may hold the optimizer's own tensors, perhaps in another order.
        is_its_own_source = starts == _starts(source) and _layout(tensor) == _layout(source)
        return is_its_own_source or self._sources.isdisjoint(storage for storage, _ in starts)


def _layout(tensor: Any, dtype: torch.dtype | None = None) -> object:
    """Equal for two tensors if copying the one's memory into the other's is all that it takes."""
    facts = [type(tensor), tensor.shape, dtype or tensor.dtype]
    if is_dtensor(tensor):
        return [*facts, tensor.device_mesh, tensor.placements]
    return [*facts, tensor.stride()] if is_strided(tensor) else object()


def _starts(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """The storage and the offset of each tensor inside it."""
    parts = [] if is_lazy(tensor) else filter(is_strided, inner_tensors(tensor))
    return [(part.untyped_storage()._cdata, int(part.storage_offset())) for part in parts]
