"""Matches saved names to a model's, through the wrappers that either may have been in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import product

# What DDP, torch.compile, FSDP, activation checkpointing and Fabric put around a module.
_WRAPPERS = frozenset(
    {
        *("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"),
        *("_forward_module", "_original_module"),
    }
)
# What training code calls the model that it holds. Inside a model, these are real layers.
_HOLDERS = frozenset({"model", "base_model", "net"})
_MOST_WRAPPERS = 6


class NameAlignment:
    """Spells a saved name as the model would. `holders` are more names that a model goes by."""

    def __init__(
        self, saved: Collection[str], live: Collection[str], holders: Iterable[str] = ()
    ) -> None:
        self._live = set(live)
        self._by_bare_name: dict[str, str] = {}
        self.removed = self.added = ""
        best = self.score(saved)
        if best == len(saved):
            return
        outer = _WRAPPERS | _HOLDERS | set(holders)
        choice = (self._by_bare_name, self.removed, self.added)
        counts = Counter(map(_bare, self._live))
        by_bare_name = {_bare(name): name for name in self._live if counts[_bare(name)] == 1}
        # The plainest reading wins a tie, since a real layer may be called "module" too.
        readings = product(({}, by_bare_name), _prefixes(saved, outer), _prefixes(live, outer))
        for reading in readings:
            self._by_bare_name, self.removed, self.added = reading
            if (score := self.score(saved)) > best:
                best, choice = score, reading
        self._by_bare_name, self.removed, self.added = choice

    def __call__(self, name: str) -> str:
        if name.startswith(self.removed):
            name = self.added + name[len(self.removed) :]
        if name in self._live or not self._by_bare_name:
            return name
        return self._by_bare_name.get(_bare(name), name)

    def score(self, saved: Iterable[str]) -> int:
        """How many of the model's names are met."""
        return len(self._live.intersection(map(self, saved)))

    def renames(self, saved: Iterable[str]) -> dict[str, str]:
        """Each name's new spelling. No two get the same: those that would, keep their own."""
        new = {name: self(name) for name in saved}
        while clashes := {name for name, count in Counter(new.values()).items() if count > 1}:
            new = {old: old if name in clashes else name for old, name in new.items()}
        return new


def _bare(name: str) -> str:
    *modules, last = name.split(".")
    return ".".join([*(step for step in modules if step not in _WRAPPERS), last])


def _prefixes(names: Iterable[str], outer: Collection[str]) -> list[str]:
    found = Counter({"": 1})
    for name in names:
        prefix = ""
        for step in name.split(".", _MOST_WRAPPERS)[:-1]:
            if step not in outer:
                break
            prefix += f"{step}."
            found[prefix] += 1
    return sorted({"", *dict(found.most_common(_MOST_WRAPPERS))}, key=lambda p: (len(p), p))
