"""Fills in `treemap.html`, the page that `explain --html` writes."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorkeep.errors import printable

_MOST_TILES = 20_000
_MOST_ADVICE = 50
_LONGEST_PATH = 400


class Tile(NamedTuple):
    path: str
    category: str
    nbytes: int
    text: str
    file: str = ""  # its path in the folder, if the page is of one


class Advice(NamedTuple):
    title: str
    nbytes: int
    cause: str
    fix: str
    loses: str


def page(
    title: str,
    categories: Mapping[str, str],
    tiles: Sequence[Tile],
    advice: Sequence[Advice],
    notes: Sequence[str],
    all_clear: str,
) -> str:
    """The page's script puts these in as text nodes, so nothing from a file becomes markup."""
    data = {
        "title": printable(title),
        "categories": categories,
        "tiles": [
            (printable(path[:_LONGEST_PATH]), category, nbytes, printable(text), printable(file))
            for path, category, nbytes, text, file in _largest(tiles)
        ],
        "advice": [
            {key: printable(v) if isinstance(v, str) else v for key, v in item._asdict().items()}
            for item in advice[:_MOST_ADVICE]
        ],
        "allClear": all_clear,
        "notes": [printable(note) for note in notes],
    }
    template = Path(__file__).with_suffix(".html").read_text("utf-8")
    return template.replace("__DATA__", json.dumps(data).replace("<", "\\u003c"))


def _largest(tiles: Sequence[Tile]) -> list[Tile]:
    ordered = sorted(tiles, key=lambda tile: -tile.nbytes)
    rest: Counter[tuple[str, str]] = Counter()
    for tile in ordered[_MOST_TILES:]:
        rest[tile.category, tile.file] += tile.nbytes
    merged = [
        Tile("", category, n, "smaller tensors", file) for (category, file), n in rest.items()
    ]
    return ordered[:_MOST_TILES] + merged
