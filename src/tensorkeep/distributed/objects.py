"""Sends objects over a process group, with their tensor table moved as tensors.

A message is a header of two sizes, then the table's description and the payload in one piece, then
each entry of the table. Its sizes are negative if the sender could not split its object. What the
group cannot send from where it is, such as the CPU's memory under NCCL, is laid end to end and goes
last, through one buffer of bounded size on a device that it can send from.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import partial
from random import SystemRandom
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from tensorkeep.api.split import join, split
from tensorkeep.core.tree.nodes import Call, Global, Node, Table
from tensorkeep.core.tree.paths import walk
from tensorkeep.errors import UnsavableError, UsageError
from tensorkeep.frameworks.capture import capture

Group = dist.ProcessGroup | None
_Move = Callable[[torch.Tensor], Any]  # starts one transfer, and returns what to wait for
_STAGED = 64 << 20  # bytes in one piece
_RECEIVE_FROM_ANY = ("gloo", "mpi")  # the backends that can
_POLL = 0.005  # seconds
_SHARDED = ("DTensor", "DTensorSpec", "ShardedTensor")  # a subclass's pickle names only the spec


def send_object(obj: object, dst: int, group: Group = None) -> None:
    """Send `obj` to the global rank `dst`, which calls `receive_object`."""
    wire = _Wire(group)
    if wire.needs_notices:
        _Notices(group, dst).add(dist.get_rank(), 1)
    _send(obj, wire, partial(dist.isend, dst=dst, group=group))


def receive_object(
    src: int | None = None,
    group: Group = None,
    *,
    device: torch.device | str | None = None,
    weights_only: bool | None = None,
    allow: Any = (),
) -> Any:
    """The object that the global rank `src` sends, or with None the next that any rank does.

    Args:
        device: Where its tensors go. By default, each goes to this process's current device of
            the kind that it was sent from.
        weights_only, allow: As for `load`.
    """
    wire = _Wire(group)
    if wire.needs_notices:
        notices = _Notices(group, dist.get_rank())
        src = notices.wait_for_sender() if src is None else src
        notices.add(src, -1)
    header = wire.header()
    sender = dist.recv(header, src, group)
    parts = _receive(header, sender, wire, partial(dist.irecv, src=sender, group=group), device)
    return join(*parts, weights_only=weights_only, allow=allow)


def broadcast_object(
    obj: object = None,
    src: int = 0,
    group: Group = None,
    *,
    device: torch.device | str | None = None,
    weights_only: bool | None = None,
    allow: Any = (),
) -> Any:
    """The `obj` of the global rank `src`, which gets its own back. Every rank must call this.

    The other arguments are as for `receive_object`.
    """
    wire, move = _Wire(group), partial(dist.broadcast, src=src, group=group, async_op=True)
    if dist.get_rank() == src:
        _send(obj, wire, move)
        return obj
    header = wire.header()
    _move_all(move, [header])
    return join(*_receive(header, src, wire, move, device), weights_only=weights_only, allow=allow)


def timeout_of(group: Any) -> timedelta:
    """The timeout that a group was made with. torch has no public way to ask."""
    backends = (group._get_backend(device) for device in group._device_types)
    given = [each.options._timeout for each in backends if hasattr(each, "options")]
    return max(given, default=default_pg_timeout)


def holds_sharded_tensor(tree: Node) -> bool:
    """Whether a pickle of it would have one rank's part of a tensor in place of the whole."""
    return any(type(each) is Global and each.name in _SHARDED for each in Table.of(tree).others)


class _Notices:
    """Counts the objects on their way to one rank, in the group's store.

    NCCL can receive only from a given rank, so this is how a receiver learns which.
    """

    def __init__(self, group: Group, receiver: int) -> None:
        self._group = group or dist.distributed_c10d._get_default_group()
        self._store = dist.distributed_c10d._get_process_group_store(self._group)
        self._key = f"tensorkeep/objects/{receiver}"

    def add(self, sender: int, count: int) -> None:
        self._store.add(f"{self._key}/{sender}", count)
        self._store.add(self._key, count)  # the one key that a waiting receiver asks for

    def wait_for_sender(self) -> int:
        timeout, began = timeout_of(self._group), time.monotonic()
        ranks: list[int] = dist.get_process_group_ranks(self._group)
        SystemRandom().shuffle(ranks)  # so that a busy sender cannot shut another out
        while time.monotonic() - began < timeout.total_seconds():
            for rank in ranks if self._store.add(self._key, 0) > 0 else ():
                if self._store.add(f"{self._key}/{rank}", 0) > 0:
                    return rank
            time.sleep(_POLL)
        raise TimeoutError(f"no rank has sent an object within the group's timeout of {timeout}")


class _Wire:
    """Knows the devices that a group can move tensors between."""

    def __init__(self, group: Group) -> None:
        if dist.get_rank(group) < 0:
            raise UsageError(f"rank {dist.get_rank()} is not in the group that it was given")
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        # Gloo lists accelerators too, but sends and receives only from the CPU.
        self._kinds = [kind for kind, name in backends.items() if kind == "cpu" or name != "gloo"]
        self.control = "cpu" if "cpu" in self._kinds or not self._kinds else self._kinds[0]
        self.needs_notices = backends.get(self.control, "gloo") not in _RECEIVE_FROM_ANY

    def carries(self, kind: str) -> bool:
        """Whether it moves tensors of this kind of device as they are."""
        return kind in self._kinds or kind == self.control

    def header(self, sizes: tuple[int, int] = (0, 0)) -> torch.Tensor:
        return torch.tensor(sizes, dtype=torch.int64, device=self.control)


class _Relay:
    """Moves flat byte tensors that the group cannot carry, in pieces that both ends cut alike."""

    def __init__(self, wire: _Wire, move: _Move, size: int) -> None:
        self._move = move
        self._buffer = torch.empty(min(size, _STAGED), dtype=torch.uint8, device=wire.control)

    def send(self, tensors: Iterable[torch.Tensor]) -> None:
        for parts, piece in self._pieces(tensors):
            if len(parts) > 1 and all(part.is_cpu for part in parts):
                parts = [torch.cat(parts)]  # one wait for the device, and not one for each
            for part, place in zip(parts, piece.split([*map(len, parts)]), strict=True):
                place.copy_(part)
            self._move(piece).wait()

    def receive(self, tensors: Iterable[torch.Tensor]) -> None:
        for parts, piece in self._pieces(tensors):
            self._move(piece).wait()
            arrived = piece.cpu() if len(parts) > 1 else piece
            for part, values in zip(parts, arrived.split([*map(len, parts)]), strict=True):
                part.copy_(values)

    def _pieces(
        self, tensors: Iterable[torch.Tensor]
    ) -> Iterator[tuple[list[torch.Tensor], torch.Tensor]]:
        """The parts of `tensors` that make up each piece, and its place in the buffer."""
        parts, used = [], 0
        for rest in tensors:
            while len(rest):
                part = rest[: _STAGED - used]
                parts.append(part)
                rest, used = rest[len(part) :], used + len(part)
                if used == _STAGED:
                    yield parts, self._buffer
                    parts, used = [], 0
        if parts:
            yield parts, self._buffer[:used]


def _send(obj: object, wire: _Wire, move: _Move) -> None:
    try:
        payload, tensors = split(obj)
        if any(name.encode() in payload for name in _SHARDED):
            _refuse_sharded_tensors(obj)
        description = json.dumps([(t.nbytes, t.device.type) for t in tensors]).encode()
        text = torch.frombuffer(bytearray(description + payload), dtype=torch.uint8)
        flat = [tensor.view(torch.uint8) for tensor in tensors if len(tensor)]
        carried = [tensor for tensor in flat if wire.carries(tensor.device.type)]
        staged = [tensor for tensor in flat if not wire.carries(tensor.device.type)]
        staging = _Relay(wire, move, max(len(text), sum(map(len, staged))))
    except Exception:
        _move_all(move, [wire.header((-1, -1))])  # or the receivers would wait until they time out
        raise
    header = wire.header((len(description), len(payload)))
    if wire.carries("cpu"):
        _move_all(move, [header, text, *carried])
    else:
        _move_all(move, [header])
        staging.send([text])
        _move_all(move, carried)
    staging.send(staged)


def _refuse_sharded_tensors(obj: object) -> None:
    """The receiver would take the sender's shard for its own."""
    if holds_sharded_tensor(tree := capture(obj)):
        calls = (visit for visit in walk(tree) if type(visit.value) is Call)
        path = next((visit.path for visit in calls if holds_sharded_tensor(visit.value)), "")
        raise UnsavableError(
            f"{repr(path) if path else 'the object'} cannot be sent, since it holds a sharded "
            "tensor, of which this rank has only its own part",
            "Gather it on all ranks first, with full_tensor() or with get_model_state_dict(model, "
            "options=StateDictOptions(full_state_dict=True))",
        )


def _receive(
    header: torch.Tensor, sender: int, wire: _Wire, move: _Move, device: torch.device | str | None
) -> tuple[bytes, list[torch.Tensor]]:
    """Takes the whole message before anything can be refused, so that the group stays in step."""
    described, rest = header.tolist()
    if described < 0:
        raise UnsavableError(f"rank {sender} could not send its object", "Its own error says why")
    text = torch.empty(described + rest, dtype=torch.uint8, device="cpu")
    if wire.carries("cpu"):
        _move_all(move, [text])
    else:
        _Relay(wire, move, len(text)).receive([text])
    data = text.numpy().tobytes()
    entries = json.loads(data[:described])
    tensors = []
    carried: list[torch.Tensor] = []
    staged: list[torch.Tensor] = []
    for size, kind in entries:
        is_carried = wire.carries(kind)
        tensors.append(torch.empty(size, dtype=torch.uint8, device=kind if is_carried else "cpu"))
        (carried if is_carried else staged).append(tensors[-1])
    _move_all(move, filter(len, carried))
    _Relay(wire, move, sum(map(len, staged))).receive(staged)
    placed = [t.to(device or kind) for t, (_, kind) in zip(tensors, entries, strict=True)]
    return data[described:], placed


def _move_all(move: _Move, tensors: Iterable[torch.Tensor]) -> None:
    """Start all transfers before waiting for any, so that small ones share a round trip."""
    for transfer in [move(tensor) for tensor in tensors]:
        transfer.wait()
