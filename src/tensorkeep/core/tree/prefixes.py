"""Matches saved names to a model's, through the wrappers that either may have been in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse, product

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


class ModelNames:
    """A model's names. `holders` are more names that the model goes by."""

    def __init__(self, names: Iterable[str], holders: Iterable[str] = ()) -> None:
        self._names = frozenset(names)
        self._outer = _WRAPPERS | _HOLDERS | set(holders)

    def align(self, saved: Collection[str]) -> Alignment:
        """The way to respell `saved` that meets the most of the model's names."""
        unchanged = Alignment(self._names, {}, "", "")
        if unchanged.score(saved) == len(saved):
            return unchanged
        # The first, which is the plainest, wins a tie, since a real layer may be called "module".
        ways = product(({}, self._by_bare_name), _prefixes(saved, self._outer), self._prefixes)
        return max((Alignment(self._names, *way) for way in ways), key=lambda way: way.score(saved))

    @cached_property
    def _by_bare_name(self) -> dict[str, str]:
        counts = Counter(map(_bare, self._names))
        return {_bare(name): name for name in self._names if counts[_bare(name)] == 1}

    @cached_property
    def _prefixes(self) -> list[str]:
        return _prefixes(sorted(self._names), self._outer)


@dataclass(frozen=True)
class Alignment:
    """Spells a saved name as the model would."""

    live: frozenset[str]
    by_bare_name: Mapping[str, str]  # live names by their spelling without wrappers
    removed: str  # a prefix
    added: str

    def __call__(self, name: str) -> str:
        if name.startswith(self.removed):
            name = self.added + name[len(self.removed) :]
        if name in self.live or not self.by_bare_name:
            return name
        return self.by_bare_name.get(_bare(name), name)

    def score(self, saved: Iterable[str]) -> int:
        """How many of the model's names it matches."""
        return len(self.live.intersection(map(self, saved)))

    def renames(self, saved: Iterable[str]) -> dict[str, str]:
        """Each name's new spelling. No two get the same: those that would, keep their own."""
        new = {name: self(name) for name in saved}
        while clashes := {name for name, count in Counter(new.values()).items() if count > 1}:
            new = {old: old if name in clashes else name for old, name in new.items()}
        return new

    def matches(self, saved: Collection[str]) -> dict[str, str]:
        """The new spelling of each name that matches the model's only when respelled."""
        new = self.renames(name for name in saved if name not in self.live)
        return {old: name for old, name in new.items() if name in self.live and name not in saved}


def align(saved: Collection[str], reference: Collection[str]) -> Alignment:
    """For two files, neither of which says what its model calls its backbone, such as "bert".

    Where no name is met without it, that is the one prefix that makes half of them meet, or more.
    """
    plain = ModelNames(reference).align(saved)
    if plain.score(saved):
        return plain
    inner = (
        filterfalse((_WRAPPERS | _HOLDERS).__contains__, name.split(".")[:-1])
        for name in (*saved, *reference)
    )
    holders = Counter(next(steps, "") for steps in inner).most_common(_MOST_WRAPPERS)
    ways = [ModelNames(reference, [holder]).align(saved) for holder, _ in holders]
    scores = [way.score(saved) for way in ways]
    top = max(scores, default=0)
    is_clear = scores.count(top) == 1 and 2 * top >= min(len(saved), len(reference)) > 0
    return ways[scores.index(top)] if is_clear else plain


def unwrapper(names: Collection[str]) -> Callable[[str], str]:
    """Spells these names without wrappers. A real layer may be called "module", but not all are."""
    private = _WRAPPERS - {"module"}
    is_parallel = all(_bare(name, private).startswith("module.") for name in names)
    return lambda name: _bare(name, private).removeprefix("module." * is_parallel)


def _bare(name: str, wrappers: frozenset[str] = _WRAPPERS) -> str:
    *modules, last = name.split(".")
    return ".".join([*(step for step in modules if step not in wrappers), last])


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
