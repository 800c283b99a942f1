"""Reads a model as Hugging Face lays it out: shards with an index, or one file in a folder."""

from __future__ import annotations

import errno
import posixpath
import re
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

from tensorkeep.core import limits
from tensorkeep.core.tree.nodes import Node, expect_dict
from tensorkeep.errors import CorruptError, FormatError, about, listing
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import base_name, folder_of
from tensorkeep.files.sources import Source
from tensorkeep.formats.document import Document, ReadFile, ReadOptions, keep_both
from tensorkeep.formats.json_header import read_json
from tensorkeep.pickling.reader import Reading

_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')
_WEIGHT_MAP = re.compile(rb'"weight_map"\s*:')
_SEARCHED = 1 << 20  # for the weight map, which follows metadata of any length

_INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json")
_SHARD = re.compile(r".+-(\d{1,9})-of-(\d{1,9})(\.\w+)?\.(safetensors|bin)")
_USUAL = r"(model|pytorch_model|diffusion_pytorch_model|adapter_model)"
# Folders often hold the same weights twice. As in `from_pretrained`, safetensors comes first.
_RANKS = (
    re.compile(rf"{_USUAL}\.safetensors(\.index\.json)?"),
    re.compile(rf"{_USUAL}\.bin(\.index\.json)?"),
    re.compile(rf"[^.].*\.safetensors|(?!\.){_INDEX.pattern}"),
)

CONFIG = "config.json"
NAMED_WEIGHTS = "transformers_weights"  # in a config: the file to load in place of the usual one
# What a config counts: its keys for that, and where the names of tensors have the number.
_COUNTED = {
    "layer": (("num_hidden_layers", "n_layer"), r"(?:^|\.)(?:layers?|h|blocks?)\.(\d{1,9})\."),
    "expert": (("num_local_experts", "n_routed_experts", "num_experts"), r"\.experts\.(\d{1,9})\."),
}


def matches(head: bytes, source: Source) -> bool:
    """Whether the file is an index of shards."""
    return bool(_JSON_OBJECT.match(head) and _WEIGHT_MAP.search(source.peek(0, _SEARCHED)))


def read_index(source: Source, read_file: ReadFile) -> Document:
    if (folder := folder_of(source)) is None:
        raise FormatError(
            "it is an index of shards, which are other files",
            "Pass the path of the plain index or of its folder, so that they can be found",
        )
    return _read_shards(source, folder, read_file)


def find_sets(folder: Folder, names: list[str]) -> list[list[str]]:
    return [names] if has_model(names) or any(map(_SHARD.fullmatch, names)) else []


def is_model_folder(names: list[str]) -> bool:
    """Whether a library has saved a model there, under the name that it uses."""
    return any(rank.fullmatch(name) for rank in _RANKS[:2] for name in names)


def has_model(names: list[str]) -> bool:
    return bool(_candidates(names))


def read_folder(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    name = choose(folder, folder.names())
    with ExitStack() as on_failure:
        source = folder.open(name)
        on_failure.callback(source.close)
        with about(source.name):
            is_index = _is_index(source)
            document = _read_shards(source, folder, read_file) if is_index else read_file(source)
        on_failure.pop_all()
    document.folder = folder.name
    return document


def passes_for_model(source: str, new: str) -> bool:
    """Whether one of several numbered shards would get the name of a whole model."""
    shard, name = _SHARD.fullmatch(base_name(source)), base_name(new)
    return bool(shard and int(shard[2]) > 1 and re.fullmatch(rf"{_USUAL}\.\w+", name))


def _is_index(source: Source) -> bool:
    return matches(source.peek(0, 512), source)


def _candidates(names: list[str]) -> list[str]:
    whole = [name for name in names if not _SHARD.fullmatch(name)]
    return next(filter(None, (list(filter(rank.fullmatch, whole)) for rank in _RANKS)), [])


def model_among(names: list[str]) -> str | None:
    """The file that stands for a folder of these, where their names alone tell."""
    found = _candidates(names)
    found = list(filter(_INDEX.fullmatch, found)) or found
    return found[0] if len(found) == 1 else None


def lack_of_index(names: list[str]) -> CorruptError | None:
    """The error for a folder of these files, if they are shards that nothing joins."""
    found = list(filter(_SHARD.fullmatch, names))
    if not found or _candidates(names):
        return None
    return CorruptError(
        f"it holds the shards {listing(found, 3)}, but not their index",
        "Fetch the .index.json file too, or pass one shard",
    )


def is_index_name(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def indexed_name(name: str) -> str:
    """The one file that an index stands for. Any other name stays."""
    return re.sub(r"(\.safetensors|\.bin)\.index(\.\w+)?\.json$", r"\2\1", name)


def read_config(folder: Folder) -> dict[str, Any]:
    """That of the language model in a Hugging Face folder. Empty if there is none to be read."""
    config = _whole_config(folder)
    return text if isinstance(text := config.get("text_config"), dict) else config


def _whole_config(folder: Folder) -> dict[str, Any]:
    with (
        suppress(FileNotFoundError, IsADirectoryError, PermissionError, CorruptError),
        closing(folder.whole().open(CONFIG)) as source,
    ):
        return read_json(source, 0, source.size, CONFIG)
    return {}


def lack_by_config(config: dict[str, Any], keys: Iterable[object]) -> CorruptError | None:
    """The error for shards with these keys, if the config has a layer or an expert more."""
    names = [key for key in keys if type(key) is str and "lora_" not in key]
    for kind, (settings, pattern) in _COUNTED.items():
        count = next((config[key] for key in settings if type(config.get(key)) is int), 0)
        found = {int(number) for name in names for number in re.findall(pattern, name)}
        absent = next(number for number in range(len(found) + 1) if number not in found)
        if found and absent < count:
            return CorruptError(
                f"{kind} {absent} is missing, of the {count:,} that its {CONFIG} counts",
                f"Fetch the files of all ranks and stages, or correct the {CONFIG}",
            )
    return None


def choose(folder: Folder, names: list[str]) -> str:
    """The one file that stands for a folder of these, as its library would choose it."""
    if CONFIG in names and type(named := _whole_config(folder).get(NAMED_WEIGHTS)) is str:
        if named.partition("/")[0] not in names:
            cause = f"its {CONFIG} names the weights {named!r:.200}, which are missing"
            raise CorruptError(cause, "Fetch them, or pass the path of the file you mean")
        return named
    if error := lack_of_index(names):
        raise error
    found = _candidates(names)
    indexes = list(filter(_INDEX.fullmatch, found))
    if len(found) > 1 and len(indexes) == 1:  # the other files may be its shards
        index = folder.open(indexes[0])
        try:
            with about(index.name):
                shards = set(weight_map(index).values())
        finally:
            index.close()
        found = [name for name in found if name in indexes or name not in shards]
    if len(found) == 2 and len(indexes) == 1 and (whole := indexed_name(indexes[0])) in found:
        # A save leaves the other behind. diffusers prefers the index, and transformers does not.
        return indexes[0] if whole.startswith("diffusion_") else whole
    if len(found) > 1:
        raise FormatError(
            f"it holds several checkpoints: {listing(found)}", "Pass the path of the one you mean"
        )
    return found[0]


def weight_map(index: Source) -> dict[str, str]:
    """The name of the shard that holds each key."""
    homes = read_json(index, 0, index.size, "index").get("weight_map")
    if not (homes and isinstance(homes, dict) and all(type(v) is str for v in homes.values())):
        raise CorruptError("its weight_map does not map the names of tensors to those of files")
    limits.check("records", len(homes), "tensors")
    # One file under many spellings must not be read many times.
    plain = {name: posixpath.normpath(name) for name in set(homes.values())}
    return {key: plain[name] for key, name in homes.items()}


def _read_shards(index: Source, folder: Folder, read_file: ReadFile) -> Document:
    homes = weight_map(index)
    shards: dict[str, Document] = {}
    with ExitStack() as on_failure:
        for name in _with_numbered_siblings(dict.fromkeys(sorted(homes.values()))):
            source = _open_shard(folder, name, homes)
            on_failure.callback(source.close)
            with about(source.name):
                if _is_index(source):
                    raise CorruptError("it is named as a shard, but is itself an index")
                shards[name] = on_failure.enter_context(read_file(source))
                if not isinstance(shards[name].tree, dict):
                    raise CorruptError("it is named as a shard, but holds no mapping of tensors")
        document = _joined(index, _joined_tree(homes, shards), shards)
        if error := lack_by_config(read_config(folder), expect_dict(document.tree)):
            raise error
        index.consumed(index.size)
        on_failure.pop_all()
    return document


def _with_numbered_siblings(names: Collection[str]) -> Iterator[str]:
    """An index that lists "model-00001-of-00002" stands for the other file too."""
    yield from names
    series: dict[tuple[str, int, str, int], set[int]] = {}
    for found in filter(None, map(_SHARD.fullmatch, names)):
        before, after = found.string[: found.start(1)], found.string[found.end(1) :]
        series.setdefault((before, len(found[1]), after, int(found[2])), set()).add(int(found[1]))
    for (before, width, after, count), numbers in series.items():
        for number in range(count) if 0 in numbers else range(1, count + 1):
            if (name := f"{before}{number:0{width}}{after}") not in names:
                yield name


def _open_shard(folder: Folder, name: str, homes: dict[str, str]) -> Source:
    try:
        return folder.open(name)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, UnicodeError):
        pass
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
    keys = listing((key for key in homes if homes[key] == name), 3) or "what the index leaves out"
    raise CorruptError(
        f"the shard {name!r:.200}, which holds {keys}, is missing", f"Fetch it into {folder.name!r}"
    )


def _joined_tree(homes: dict[str, str], shards: dict[str, Document]) -> dict[Any, Node]:
    trees = {name: expect_dict(shard.tree) for name, shard in shards.items()}
    if lacking := [key for key, name in homes.items() if key not in trees[name]]:
        name = homes[lacking[0]]
        raise CorruptError(
            f"the index promises {listing(key for key in lacking if homes[key] == name)} in the "
            f"shard {name!r}, which lacks that",
            "They may be of different saves: fetch both again",
        )
    ordered = any(type(shard) is OrderedDict for shard in trees.values())
    tree: dict[Any, Node] = OrderedDict() if ordered else {}
    tree.update((key, trees[name][key]) for key, name in homes.items())
    for name, shard in trees.items():
        for key, value in shard.items():
            if homes.get(key) != name:
                keep_both(tree, key, value, name)
        if type(shard) is OrderedDict:
            _add_attributes(vars(tree), vars(shard), name)
    return tree


def _add_attributes(joined: dict[str, Node], attributes: dict[str, Node], shard: str) -> None:
    """A state dict keeps the versions of its modules in `_metadata`, and each shard has some."""
    for name, value in attributes.items():
        known = joined.get(name)
        if name == "_metadata" and isinstance(known, dict) and isinstance(value, dict):
            joined[name] = OrderedDict([*known.items(), *value.items()])
        else:
            keep_both(joined, name, value, shard)


def _joined(index: Source, tree: Node, shards: dict[str, Document]) -> Document:
    first = next(iter(shards.values()))
    stored = index.stored_size + sum(shard.stored_bytes for shard in shards.values())
    document = Document(first.format, tree, [index], Reading(limits.Budget(stored)))
    document.checksummed, document.structure_bytes, document.codec = True, index.size, first.codec
    for name, shard in shards.items():
        document.absorb(shard, name)
    return document
