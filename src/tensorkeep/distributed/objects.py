"""Sends objects over a process group, with their tensor table moved as tensors.

A message is a header of two sizes, then the table's description and the payload in one piece, then
each entry of the table. Its sizes are negative if the sender could not split its object.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tensorkeep.api.split import join, split
from tensorkeep.errors import UnsavableError, UsageError

Group = dist.ProcessGroup | None
_Move = Callable[[torch.Tensor], Any]  # starts one transfer, and returns what to wait for


def send_object(obj: object, dst: int, group: Group = None) -> None:
    """Send `obj` to the global rank `dst`, which calls `receive_object`."""
    _send(obj, _Wire(group), partial(dist.isend, dst=dst, group=group))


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


class _Wire:
    """Knows the devices that a group can move tensors between."""

    def __init__(self, group: Group) -> None:
        if dist.get_rank(group) < 0:
            raise UsageError(f"rank {dist.get_rank()} is not in the group that it was given")
        pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
        # Gloo lists accelerators too, but sends and receives only from the CPU.
        self._kinds = [kind for kind, backend in pairs if kind == "cpu" or backend != "gloo"]
        self.control = "cpu" if "cpu" in self._kinds or not self._kinds else self._kinds[0]

    def carrier(self, kind: str) -> str:
        """The kind of device that carries tensors of this kind. With no index, the current one."""
        return kind if kind in self._kinds else self.control

    def header(self, sizes: tuple[int, int] = (0, 0)) -> torch.Tensor:
        return torch.tensor(sizes, dtype=torch.int64, device=self.control)


def _send(obj: object, wire: _Wire, move: _Move) -> None:
    try:
        payload, tensors = split(obj)
        entries = [(tensor.nbytes, tensor.device.type) for tensor in tensors]
        carried = [t.to(wire.carrier(t.device.type)).view(torch.uint8) for t in tensors if len(t)]
    except Exception:
        _move_all(move, [wire.header((-1, -1))])  # or the receivers would wait until they time out
        raise
    description = json.dumps(entries).encode()
    text = torch.frombuffer(bytearray(description + payload), dtype=torch.uint8).to(wire.control)
    _move_all(move, [wire.header((len(description), len(payload))), text, *carried])


def _receive(
    header: torch.Tensor, sender: int, wire: _Wire, move: _Move, device: torch.device | str | None
) -> tuple[bytes, list[torch.Tensor]]:
    """Takes the whole message before anything can be refused, so that the group stays in step."""
    described, rest = header.tolist()
    if described < 0:
        raise UnsavableError(f"rank {sender} could not send its object", "Its own error says why")
    text = torch.empty(described + rest, dtype=torch.uint8, device=wire.control)
    _move_all(move, [text])
    data = text.cpu().numpy().tobytes()
    entries = json.loads(data[:described])
    tensors = [torch.empty(n, dtype=torch.uint8, device=wire.carrier(kind)) for n, kind in entries]
    _move_all(move, filter(len, tensors))
    placed = [t.to(device or kind) for t, (_, kind) in zip(tensors, entries, strict=True)]
    return data[described:], placed


def _move_all(move: _Move, tensors: Iterable[torch.Tensor]) -> None:
    """All are under way before the first is awaited, so many small ones cost one round trip."""
    for transfer in [move(tensor) for tensor in tensors]:
        transfer.wait()
