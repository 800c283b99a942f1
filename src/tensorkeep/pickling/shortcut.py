"""Reads an ordinary tensor in one step, where its 25 opcodes would take 25.

It leaves the stack and the memo exactly as those opcodes would, and leaves to them anything that
it does not recognise. The pattern admits only integers where the interpreter would check for them.
Storages are resolved, and views checked, in the usual way.
"""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tensorkeep.core.tensors.dtypes import UINT8
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Shape, Tensor
from tensorkeep.core.tree.nodes import Global, Node

TENSOR_FUNCTION = Global("torch._utils", "_rebuild_tensor_v2")
_HOOKS = Global("collections", "OrderedDict")
_MOST_AT_ONCE = 1000

_GET = rb"h.|j...."
_PUT = rb"(?:r(....)|)"  # faster than with a question mark
_INT = rb"(?:K.|M..|J....)"
_TUPLE = rb"(%b\x85|%b{2}\x86|\)|%b{3}\x87|\(%b{0,64}t)" % ((_INT,) * 4)
_TENSOR = re.compile(
    b"".join((
        rb"\(\((%b)(%b)X(.)\0\0\0(\d+)" % (_GET, _GET), _PUT,  # "storage", class, key
        rb"(%b)(%b)t" % (_GET, _INT), _PUT, b"Q", _PUT,  # location, size
        rb"(%b)" % _INT, _TUPLE, _PUT, _TUPLE, _PUT,  # offset, shape, strides
        rb"([\x88\x89])(%b)\)R" % _GET, _PUT, b"t", _PUT, b"R", _PUT,  # requires_grad, hooks
    )),
    re.DOTALL,
)  # fmt: skip
_INTS = re.compile(_INT, re.DOTALL)
_NEXT = re.compile(_PUT + rb"(%b)(?=\()" % _GET, re.DOTALL)


def read_tensors(
    data: bytes,
    position: int,
    stack: list[Node],
    memo: dict[Any, Node],
    persistent: Callable[[Any], Node],
) -> tuple[int, int]:
    """From a MARK, with `TENSOR_FUNCTION` on the stack. Goes on while tensors follow, named or not.

    Returns the number of tensors and the position after them.
    """
    for count in range(_MOST_AT_ONCE):
        match = _TENSOR.match(data, position)
        if match is None:
            return count, position
        (
            tag, kind, key_length, key, key_slot, location, size, id_slot, storage_slot,
            offset, shape, shape_slot, strides, strides_slot, flag, hooks_class, hooks_slot,
            args_slot, tensor_slot,
        ) = match.groups()  # fmt: skip
        tag, kind, location, hooks_class = _slots(tag, kind, location, hooks_class)
        # A GET that follows a PUT of the same slot must see the new value.
        is_plain = key_slot != location and hooks_class not in (
            key_slot, id_slot, storage_slot, shape_slot, strides_slot,
        )  # fmt: skip
        if not is_plain or key_length[0] != len(key) or memo.get(hooks_class) != _HOOKS:
            return count, position
        size, offset, shape, strides = _numbers(size, offset, shape, strides)
        identity = (memo[tag], memo[kind], key := key.decode(), memo[location], size)
        if not isinstance(storage := persistent(identity), Storage):
            raise TypeError("a tensor's storage is not one")
        stack[-1] = tensor = Tensor.on(storage, storage.dtype or UINT8, shape, strides, offset)
        tensor.requires_grad = flag == b"\x88"
        if key_slot or id_slot or storage_slot or shape_slot or strides_slot:
            memo[key_slot] = key
            memo[id_slot] = identity
            memo[storage_slot] = storage
            memo[shape_slot] = shape
            memo[strides_slot] = strides
        if hooks_slot or args_slot:
            hooks: OrderedDict[int, Node] = OrderedDict()
            memo[hooks_slot] = hooks
            memo[args_slot] = (storage, offset, shape, strides, tensor.requires_grad, hooks)
        memo[tensor_slot] = tensor

        position = name_end = match.end()
        if is_named := data[position : position + 1] == b"X":
            name_end += 5 + int.from_bytes(data[position + 1 : position + 5], "little")
        following = _NEXT.match(data, name_end) if count < _MOST_AT_ONCE - 1 else None
        if following is None:
            break
        name_slot, function = following.groups()
        function = _slots(function)[0]
        name = data[position + 5 : name_end]
        if memo.get(function) is not TENSOR_FUNCTION or name_slot == function or not name.isascii():
            break
        if is_named:
            stack.append(name.decode())
        memo[name_slot] = stack[-1]
        stack.append(TENSOR_FUNCTION)
        position = following.end()
    return count + 1, position


@lru_cache(maxsize=256)
def _slots(*gets: bytes) -> list[bytes]:
    return [get[1:].ljust(4, b"\0") for get in gets]


@lru_cache(maxsize=4096)
def _numbers(
    size: bytes, offset: bytes, shape: bytes, strides: bytes
) -> tuple[int, int, Shape, Shape]:
    return _int(size), _int(offset), _ints(shape), _ints(strides)


def _int(raw: bytes) -> int:
    return int.from_bytes(raw[1:], "little", signed=len(raw) == 5)


def _ints(raw: bytes) -> Shape:
    return tuple(map(_int, _INTS.findall(raw, raw[0] == ord("("), len(raw) - 1)))
