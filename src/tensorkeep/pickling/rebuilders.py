"""Tensors that a library rebuilds through a function of its own, as fastai does.

Such a function is given either torch's function with its arguments, or a storage with an offset, a
shape and strides. Either becomes a tensor node in a `Call` whose `how` is "rebuilt". Its arguments
are the tensor, the places that it was taken from, and all the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Call, Global, Node, is_tensor
from tensorkeep.pickling.torch_reading import MAKERS, rebuild

_FUNCTIONS = {name: maker for name, maker in MAKERS.items() if name.name.startswith("_rebuild_")}
_MOST_ARGUMENTS = 16
_VIEW = 4  # arguments: storage, offset, shape and strides


def as_rebuilt(callee: Node, args: tuple[Node, ...]) -> Call | None:
    """None unless the arguments describe exactly one tensor."""
    if not 2 <= len(args) <= _MOST_ARGUMENTS:
        return None
    starts = [at for at, argument in enumerate(args) if _starts_a_tensor(argument)]
    if len(starts) != 1:
        return None
    with suppress(TypeError, ValueError, LookupError, AttributeError):
        (at,) = starts
        tensor, places = _from_view(args, at) if type(args[at]) is not Global else _called(args, at)
        if is_tensor(tensor):
            others = (argument for at, argument in enumerate(args) if at not in places)
            return Call(callee, "rebuilt", (tensor, places, *others))
    return None


def original_arguments(
    rebuilt: Sequence[Any], function: Any, its_arguments: tuple[Any, ...]
) -> tuple[Any, ...]:
    """The arguments for the library's function, given how torch would rebuild the tensor."""
    _, places, *arguments = rebuilt
    taken = its_arguments[:_VIEW] if takes_a_view(rebuilt) else (function, its_arguments)
    for at, argument in zip(places, taken, strict=True):
        arguments.insert(at, argument)
    return tuple(arguments)


def takes_a_view(rebuilt: Sequence[Any]) -> bool:
    return len(rebuilt[1]) == _VIEW


def _starts_a_tensor(argument: Node) -> bool:
    return argument in _FUNCTIONS if type(argument) is Global else isinstance(argument, Storage)


def _called(args: tuple[Node, ...], at: int) -> tuple[Node, tuple[int, ...]]:
    (later,) = (place for place in range(at + 1, len(args)) if type(args[place]) is tuple)
    return _FUNCTIONS[args[at]](*args[later]), (at, later)


def _from_view(args: tuple[Node, ...], at: int) -> tuple[Tensor | None, tuple[int, ...]]:
    """Nothing names these arguments, so they count only if they make a sound tensor."""
    tensor = _FUNCTIONS[rebuild("tensor_v2")](*args[at : at + _VIEW])
    is_sound = args[at].dtype and not tensor.is_meta and not tensor.fault()
    return tensor if is_sound else None, tuple(range(at, at + _VIEW))
