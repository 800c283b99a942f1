"""The copies into a model that a dry run has noted: whether they can be made, and making them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from tensorkeep.errors import MismatchError, listing
from tensorkeep.training.live.copy import copy_all, dtype_of, read_tensor, same_values
from tensorkeep.training.live.meta import Allocation, is_strided
from tensorkeep.training.live.subclasses import duplicate, inner_tensors, is_custom
from tensorkeep.training.model.dry_run import Write, parameters_and_buffers


def checked(writes: Iterable[Write]) -> list[Write]:
    """One write for each set of tied tensors, or `MismatchError` if any of them would fail."""
    firsts: dict[object, Write] = {}
    for write in writes:
        _refuse_impossible(write)
        first = firsts.setdefault(tie_key(write.target), write)
        if first is not write and not _agree(first, write):
            raise MismatchError(
                f"{first.name!r} and {write.name!r} are one tensor in the model, but were saved "
                "with different values",
                "Untie them, or drop one of the two keys",
                paths=[first.name, write.name],
            )
    return list(firsts.values())


@torch.no_grad()
def perform(writes: list[Write], model: Module, device: torch.device) -> None:
    """Targets on meta get memory on `device`, with their aliases, once all is read."""
    replaced = [write for write in writes if _takes_saved_class(write)]
    copied = [write for write in writes if not _takes_saved_class(write)]
    allocation = Allocation(device)
    on_meta = {tie_key(write.target) for write in copied if write.target.is_meta}
    aliases = [t for _, t in _every_tensor(model) if tie_key(t) in on_meta] if on_meta else []
    for alias in aliases:
        allocation.real(alias)
    copy_all([(allocation.real(w.target), w.saved) for w in copied if not _is_custom_copy(w)])
    for _, target, saved in filter(_is_custom_copy, copied):
        torch.Tensor.copy_(allocation.real(target), read_tensor(saved))
    allocation.commit()
    for _, target, saved in replaced:
        made = duplicate(read_tensor(saved), device)
        if isinstance(target, Parameter):
            made = Parameter(made, target.requires_grad)
        torch.utils.swap_tensors(target, made)
    _tie_parameters(model, aliases)


def tie_key(tensor: Any) -> object:
    """Equal for tied tensors: one object, or views of the same elements, transposed or not."""
    if not isinstance(tensor, torch.Tensor) or is_lazy(tensor):
        return None
    if not is_strided(tensor):
        return id(tensor)
    dims = tuple(sorted(zip(tensor.stride(), tensor.shape, strict=True)))
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), dims, tensor.dtype


def refuse_meta(model: Module, written: Collection[object]) -> None:
    """`written` has the tie keys of the tensors that are going to get values."""
    left = {n: t for n, t in _every_tensor(model) if t.is_meta and tie_key(t) not in written}
    left = {name: tensor for name, tensor in left.items() if not is_lazy(tensor)}
    if parameters := [name for name in left if isinstance(left[name], Parameter)]:
        raise MismatchError(
            f"it has no values for {listing(parameters)}, which would be left on the meta device",
            "Give those layers real parameters first",
            paths=parameters,
        )
    if left:
        raise MismatchError(
            f"it has no values for {listing(left)}, which would be left on the meta device: no "
            "file holds a buffer that is not persistent",
            "Build the model under `with tensorkeep.meta_parameters():`, which keeps buffers real",
            paths=left,
        )


def _is_custom_copy(write: Write) -> bool:
    return is_custom(write.target) or is_custom(write.saved)


def _takes_saved_class(write: Write) -> bool:
    """A meta tensor has no values to convert to, so it becomes what was saved, as with assign=."""
    return write.target.is_meta and is_custom(write.saved)


def _refuse_impossible(write: Write) -> None:
    name, target, saved = write
    if saved.is_meta:
        cause = f"{name!r} was saved from the meta device, without values"
        raise MismatchError(cause, paths=[name])
    if dtype_of(saved).is_complex and not target.is_complex():
        raise MismatchError(f"{name!r} is complex, and the model's is {target.dtype}", paths=[name])
    if _is_custom_copy(write) and not target.is_meta:
        _try_on_a_copy(write)


@torch.no_grad()
def _try_on_a_copy(write: Write) -> None:
    """Only the subclass knows what it takes, such as which kind of quantization."""
    try:
        trial = duplicate(write.target, write.target.device)
    except Exception:  # it cannot be copied, so the real write has to tell
        return
    value = read_tensor(write.saved)
    try:
        torch.Tensor.copy_(trial, value)
    except Exception as error:
        raise MismatchError(
            f"{write.name!r} was saved as {type(value).__name__}, which the model's "
            f"{type(write.target).__name__} does not take ({type(error).__name__}: {error!s:.200})",
            "Build the model as the one that was saved, with the same quantization if it has any",
            paths=[write.name],
        ) from error


def _agree(first: Write, second: Write) -> bool:
    if not (is_custom(first.saved) or is_custom(second.saved)):
        return same_values(first[1:], second[1:])
    ones, others = (inner_tensors(read_tensor(write.saved)) for write in (first, second))
    if [one.shape for one in ones] != [other.shape for other in others]:
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return all(same_values((a, a), (a, b)) for a, b in zip(ones, others, strict=True))


def _tie_parameters(model: Module, filled: list[torch.Tensor]) -> None:
    """Accelerate's empty models have two Parameters for a tie, which would be stepped twice."""
    candidates = {id(tensor) for tensor in filled}
    firsts: dict[object, Parameter] = {}
    for module in model.modules() if candidates else ():
        for name, parameter in module._parameters.items():
            if parameter is not None and id(parameter) in candidates and is_strided(parameter):
                kind = type(parameter), parameter.requires_grad, parameter.shape, parameter.stride()
                module._parameters[name] = firsts.setdefault((tie_key(parameter), kind), parameter)


def _every_tensor(model: Module) -> list[tuple[str, torch.Tensor]]:
    """With plain attributes, except where a hook recomputes them, as `weight_norm` does."""
    return parameters_and_buffers(model) + [
        (f"{path}.{name}".lstrip("."), value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor) and not module._forward_pre_hooks
    ]
