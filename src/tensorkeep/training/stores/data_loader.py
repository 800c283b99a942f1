"""Makes torchdata's `StatefulDataLoader` resume without disturbing the random numbers.

Its `load_state_dict` only keeps the state, and the next `iter()` starts from there. That start
draws a seed, which the saved run drew before the save. Starting the loader during the restore
would be too early, since a sampler may be told its epoch afterwards. So the start is wrapped, once.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from tensorkeep.training import OWN_KEY
from tensorkeep.training.stores.devices import random_state, set_random_state


def is_stateful_loader(obj: object) -> bool:
    return isinstance(obj, DataLoader) and "next_iter_state" in vars(unwrap_loader(obj))


def plain_loader_faults(objects: Mapping[str, object]) -> Iterator[str]:
    for name, obj in objects.items():
        if isinstance(obj, DataLoader) and not hasattr(unwrap_loader(obj), "state_dict"):
            yield (
                f"{name!r} cannot be restored, since a plain DataLoader does not know its "
                "position. Use torchdata's StatefulDataLoader, or Accelerate's "
                "use_stateful_dataloader=True"
            )


def loader_state(loader: Any) -> dict[str, Any]:
    state: dict[str, Any] = loader.state_dict()
    if loader.generator is None:
        return state
    # The loader records its generator only as it was at the start of the epoch, if at all.
    return {**state, OWN_KEY: {"generator": loader.generator.get_state()}}


def restore_loader(loader: Any, state: dict[str, Any]) -> None:
    loader.load_state_dict({key: value for key, value in state.items() if key != OWN_KEY})
    keeps_generator = OWN_KEY in state and loader.generator is not None
    if keeps_generator:
        loader.generator.set_state(state[OWN_KEY]["generator"])
    inner = unwrap_loader(loader)
    inner._get_iterator = partial(_start_without_drawing, inner, keeps_generator)


def unwrap_loader(loader: Any) -> Any:
    """The loader that does the work, if Accelerate has prepared this one."""
    return getattr(loader, "base_dataloader", loader)


def _start_without_drawing(loader: Any, keeps_generator: bool) -> Any:
    del loader._get_iterator
    before, own = random_state(), loader.generator.get_state() if keeps_generator else None
    iterator = loader._get_iterator()
    set_random_state(before)
    if own is not None:
        loader.generator.set_state(own)
    return iterator
