"""The order of a module's children, which is the order in which a `Sequential` runs them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkeep.core.tree.nodes import Node
from tensorkeep.core.tree.paths import walk

_MOST_SHOWN = 6


def other_order(a: Sequence[object], b: Sequence[object]) -> tuple[str, str] | None:
    """The children that both have, from where their orders part. None if they never do."""
    if a == b:
        return None
    shared = set(a) & set(b)
    left, right = ([name for name in side if name in shared] for side in (a, b))
    if left == right:
        return None
    start = next(at for at, name in enumerate(left) if name != right[at])
    return _from(left, start), _from(right, start)


def state_dict_order_notes(a: Node, b: Node) -> Iterator[str]:
    """A state dict lists the modules that it came from. It loads in any order, hence a note."""
    others = _listed_modules(b)
    for path, modules in _listed_modules(a).items():
        if words := other_order(modules, others.get(path, ())):
            which = f"the state dicts at {path!r}" if path else "the state dicts"
            yield f"{which} come from modules in another order: {words[0]} -> {words[1]}"


def _listed_modules(root: Node) -> dict[str, list[object]]:
    found = ((visit.path, getattr(visit.value, "_metadata", None)) for visit in walk(root))
    return {path: list(listed) for path, listed in found if isinstance(listed, dict)}


def _from(names: list[object], start: int) -> str:
    shown = [str(name)[:80] for name in names[start : start + _MOST_SHOWN]]
    more = start + _MOST_SHOWN < len(names)
    return ", ".join(["..."] * bool(start) + shown + ["..."] * more)
