"""A model as its library lays it out: which files hold its weights, and which go with them."""

from __future__ import annotations

import copy
import json
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

from tensorkeep.core.tree import keys
from tensorkeep.core.tree.nodes import Node, expect_dict
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.errors import CorruptError, UsageError, about, listing
from tensorkeep.files import places
from tensorkeep.files.folders import Folder, walk
from tensorkeep.files.places import Place
from tensorkeep.formats import shards
from tensorkeep.formats.catalog import SAFETENSORS, Format
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.opening import open_content, open_document
from tensorkeep.formats.shards import CONFIG, NAMED_WEIGHTS
from tensorkeep.formats.wrong_files import likely_checkpoints
from tensorkeep.interop.archive_folder import ArchiveFolder
from tensorkeep.interop.paths import open_place
from tensorkeep.interop.search import only_checkpoint
from tensorkeep.pickling.reader import Reading


class Library(NamedTuple):
    title: str
    safetensors: str  # the stem of its weights' file in that format, which it looks for first
    bin: str
    reads_shards: bool = False
    dtype_keys: tuple[str, ...] = ()  # of its config

    def file_name(self, format: Format, variant: str = "") -> str:
        if format is SAFETENSORS:
            return f"{self.safetensors}{variant}.safetensors"
        return f"{self.bin}{variant}.bin"


# The modules of sentence-transformers use the names of transformers.
TRANSFORMERS = Library("transformers", "model", "pytorch_model", True, ("dtype", "torch_dtype"))
DIFFUSERS = Library("diffusers", "diffusion_pytorch_model", "diffusion_pytorch_model", True)
DIFFUSERS_LORA = Library("diffusers' LoRA", "pytorch_lora_weights", "pytorch_lora_weights")
PEFT = Library("PEFT", "adapter_model", "adapter_model")
_LIBRARIES = (TRANSFORMERS, DIFFUSERS, DIFFUSERS_LORA, PEFT)

PIPELINE, _MODULES, _ADAPTER = "model_index.json", "modules.json", "adapter_config.json"
_CONFIGS = frozenset((CONFIG, PIPELINE, _MODULES, _ADAPTER))
_VERL = "huggingface"  # the subfolder in which it keeps the config and the tokenizer
_TEMPLATES = "additional_chat_templates"
# A run's folder also has logs, results and credentials, so a file comes along only by its name.
_COMPANION = re.compile(
    r"((adapter|generation|(video_)?(pre)?processor|(audio_)?tokenizer|scheduler|open_clip|router"
    r"|sentence_[\w-]+|(hf_)?quant(ize|ization)?)_)?config(_sentence_transformers)?\.json"
    r"|((modular_)?model_index|modules|params|tekken|special_tokens_map|added_tokens|normalizer"
    r"|emoji|byte_maps|word_shape|word_pronunciation|idf|tokenizer(\.[\d.]+)?)\.json"
    r"|chat_template\.(json|jinja)|(\w+_)?vocab([-_]\w+)?\.(json|txt)|(merges|dict)\.txt"
    r"|[^.].*\.(model(\.v\d+)?|spm|tiktoken|codes|tokenizer)"
    r"|(README|LICEN[CS]E|NOTICE|USE_POLICY)([-_]\w+)?(\.md|\.txt)?"
)
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pth?|ckpt|onnx(_data)?|msgpack|h5|gguf)(\.index.*)?")
_VARIANT = re.compile(r"(\w+)(\.[\w.-]+)?\.(?:safetensors|bin)")


@dataclass
class Part:
    """The weights of one folder. A pipeline has a part in each of its subfolders."""

    path: str  # of that folder, from the top
    document: Document
    name: str = ""  # of its file, or of that which its shards stand for
    homes: dict[str, str] = field(default_factory=dict)  # the shard of each tensor

    @classmethod
    def of(cls, path: str, document: Document) -> Part:
        first = document.sources[0]
        name = places.base_name(first.name)
        if shards.is_index_name(name):
            return cls(path, document, shards.indexed_name(name), shards.weight_map(first))
        is_the_model = document.folder and len(document.sources) == 1 and "." in name[1:]
        return cls(path, document, name if is_the_model or library_named(name) else "")


class ModelFolder:
    """A checkpoint with its surroundings. A lone file is one part, without companions."""

    def __init__(
        self,
        parts: list[Part],
        companions: dict[str, bytes] | None = None,
        folder: Folder | None = None,
    ) -> None:
        self.parts, self.folder = parts, folder
        self.originals: dict[str, str] = {}  # the local file that each companion is a copy of
        self._carried: set[str] = set()
        if companions is not None:
            self.companions = companions

    @property
    def is_laid_out(self) -> bool:
        """Whether it is a folder that some library loads."""
        if self.folder is None:
            return bool(self.companions or self.parts[-1].path)
        names = self.folder.names()
        return shards.has_model(names) or not _CONFIGS.isdisjoint(names) or _VERL in names

    @cached_property
    def document(self) -> Document:
        """All its weights, with the path of each subfolder in front of its names."""
        first = self.parts[0].document
        if not self.parts[-1].path:
            return first
        branches: dict[str, Node] = {}
        joined = Document(
            first.format, branches, [], Reading(first.reading.budget), checksummed=True
        )
        joined.folder, joined.archive = self.folder.name if self.folder else None, first.archive
        for part in self.parts:
            if not isinstance(state := part.document.tree, dict):
                raise CorruptError("it holds no state dict", file=part.document.name)
            branches.update((keys.joined(part.path, str(key)), state[key]) for key in state)
            joined.absorb(part.document, part.path)
            joined.notes += part.document.notes
        return joined

    def split(self, tree: Node) -> list[Node]:
        """What each part holds of a tree that is named as `document.tree` is."""
        if not self.parts[-1].path:
            return [tree]
        found = {part.path: copy.copy(expect_dict(part.document.tree)) for part in self.parts}
        for state in found.values():
            state.clear()  # it keeps the versions of its modules
        advice = "To write one part alone, name its subfolder as the source"
        for name, value in keys.entries(tree).items():
            path = next((path for path in found if f"{name}.".startswith(f"{path}.")), "")
            if path not in found:
                raise UsageError(f"{name!r} would be in none of {listing(found)}", advice)
            own = name.removeprefix(f"{path}.") if path else name
            found[path].update(keys.entries(value) if name == path else {own: value})
        if empty := [path or "." for path in found if not found[path]]:
            raise UsageError(f"nothing would be left of {listing(empty)}", advice)
        return list(found.values())

    @cached_property
    def companions(self) -> dict[str, bytes]:
        """The configs, vocabularies and code that go with the weights, by their paths."""
        if (folder := self.folder) is None:
            return {}
        names = folder.names()
        home = _VERL if _VERL in names and _CONFIGS.isdisjoint(names) else ""
        files = _files(folder.child(home) if home else folder)
        found = {name: self._read(home, name) for name in files if _COMPANION.fullmatch(name)}
        for path, below in _subfolders(folder, [_TEMPLATES, *_named_subfolders(folder)]):
            has_part = any(part.path == path for part in self.parts)
            for name in _files(below):
                # A module of sentence-transformers may save anything.
                is_own = _MODULES in names and not (has_part and _WEIGHTS.fullmatch(name))
                if is_own or _COMPANION.fullmatch(name) or name.endswith((".py", ".jinja")):
                    found[f"{path}/{name}"] = self._read("", f"{path}/{name}")
        code = {name for name in files if name.endswith(".py")}
        while used := [name for name in code - found.keys() if _is_referred_to(name, found)]:
            found |= {name: self._read(home, name) for name in used}
        return dict(sorted(found.items()))

    def left_behind(self) -> list[str]:
        """The files that are neither weights that were read nor companions. Folders end in /."""
        if self.folder is None:
            return []
        read = {source.name for source in self.document.sources}
        return list(_unused(self.folder, "", read | (self._carried if self.companions else set())))

    def adopt(self, other: ModelFolder, names: Collection[str]) -> None:
        """Take these companions of `other`, in place of those that they outdate."""
        for name in names:
            self.companions[name] = other.companions[name]
            self.originals[name] = other.originals.get(name, "")
        for name in other.outdated_by(names):
            self.companions.pop(name, None)

    def outdated_by(self, names: Iterable[str]) -> Iterator[str]:
        """The files that it lacks, and that would override a tokenizer's config among `names`."""
        for name in names:
            folder, file = posixpath.split(name)
            if file == "tokenizer_config.json":
                overriding = ["special_tokens_map.json", "added_tokens.json"]
                if b'"chat_template"' in self.companions[name]:
                    overriding.append("chat_template.jinja")
                paths = (posixpath.join(folder, each) for each in overriding)
                yield from (path for path in paths if path not in self.companions)

    def config(self, path: str = "") -> dict[str, Any]:
        """That of the part in this subfolder. Empty if it has none that can be read."""
        with suppress(KeyError, CorruptError):
            return dict(_parsed(self.companions[posixpath.join(path, CONFIG)], CONFIG, dict))
        return {}

    def edit_config(self, change: Callable[[dict[str, Any]], object], path: str = "") -> None:
        """If there is one. A config that `change` leaves as it is keeps its bytes."""
        if (name := posixpath.join(path, CONFIG)) in self.companions:
            config = _parsed(self.companions[name], name, dict)
            before = json.dumps(config)
            change(config)
            if json.dumps(config) != before:
                self.companions[name] = json.dumps(config, indent=2).encode() + b"\n"

    def library_of(self, part: Part) -> Library | None:
        if library := library_named(part.name):
            return library
        if posixpath.join(part.path, _ADAPTER) in self.companions:
            return PEFT
        if posixpath.join(part.path, CONFIG) in self.companions:
            return DIFFUSERS if "_diffusers_version" in self.config(part.path) else TRANSFORMERS
        return None

    def file_name(self, part: Part, format: Format) -> str:
        """What the library calls these weights in `format`."""
        library = self.library_of(part)
        is_named = library is TRANSFORMERS and self.config(part.path).get(NAMED_WEIGHTS)
        if format is SAFETENSORS and is_named:
            return shards.indexed_name(posixpath.basename(str(is_named)))
        if library is None and format is SAFETENSORS and part.name.endswith(format.suffixes):
            return part.name
        return (library or TRANSFORMERS).file_name(format, variant_in(part.name))

    def record(self, part: Part, head: str, dtype: str | None) -> None:
        """Keep the config true of new weights, whose file or index is called `head`."""
        library = self.library_of(part)
        if library and library.dtype_keys and (dtype or NAMED_WEIGHTS in self.config(part.path)):
            self.edit_config(partial(_record, library, head, dtype), part.path)

    def _read(self, home: str, path: str) -> bytes:
        assert self.folder
        with closing(self.folder.open(posixpath.join(home, path))) as source:
            self._carried.add(source.name)
            self.originals[path] = source.path or self.folder.archive or ""
            return source.read(0, source.size)


def open_model(place: Place, stack: ExitStack, options: ReadOptions) -> ModelFolder:
    """The model in a file, a folder or an archive, which stays open as long as `stack`."""
    with about(places.name_of(place)):
        opened = open_place(place)
        content = opened if isinstance(opened, Folder) else open_content(opened, options)
        if isinstance(content, Document):
            return ModelFolder([Part.of("", stack.enter_context(content))])
        top = folder = stack.enter_context(content)
        is_archive = isinstance(top, ArchiveFolder) and top.is_top
        while is_archive and [entry.kind for entry in folder.entries()] == ["folder"]:
            folder = folder.child(folder.names()[0])
        below = _subfolders(folder, _named_subfolders(folder))
        found = [(path, each) for path, each in below if shards.has_model(each.names())]
        has_weights = any(map(library_named, map(shards.indexed_name, folder.names())))
        if has_weights or not found:
            found.insert(0, ("", folder))
        is_sound = not (isinstance(top, ArchiveFolder) and top.contents.damage)
        if is_archive and not (is_sound and (has_weights or found[-1][0])):
            document = stack.enter_context(only_checkpoint(top, options))
            return ModelFolder([Part.of("", document)], None, folder)
        parts = [Part.of(path, stack.enter_context(open_document(f, options))) for path, f in found]
        return ModelFolder(parts, None, folder)


def library_named(name: str) -> Library | None:
    """The one that calls its weights so, perhaps with a variant: `model.fp16.safetensors`."""
    stem = found[1] if (found := _VARIANT.fullmatch(name)) else None
    return next((each for each in _LIBRARIES if stem in (each.safetensors, each.bin)), None)


def variant_in(name: str) -> str:
    found = _VARIANT.fullmatch(name)
    return (found and library_named(name) and found[2]) or ""


def index_name(name: str) -> str:
    variant = variant_in(name)
    return f"{name.replace(variant, '', 1)}.index{variant}.json"


def main_dtype(tree: Node) -> str | None:
    """That of most of the weights, among those that a model can be built in."""
    counts: Counter[str] = Counter()
    for tensor in tensors_by_path(tree).values():
        if tensor.dtype.kind == "float" and tensor.dtype.itemsize > 1:
            counts[tensor.dtype.name] += prod(tensor.shape)
    return max(counts, key=counts.__getitem__, default=None)


def _record(library: Library, head: str, dtype: str | None, config: dict[str, Any]) -> None:
    if config.get(NAMED_WEIGHTS):
        config[NAMED_WEIGHTS] = head
        if ".safetensors" not in head:  # it can name nothing else
            del config[NAMED_WEIGHTS]
    pending = [config] if dtype else []
    for each in pending:
        each.update((key, dtype) for key in library.dtype_keys if isinstance(each.get(key), str))
        for name, inner in each.items():  # The dtype of a quantizer means something else.
            is_config = isinstance(inner, dict) and "quant" not in name
            if is_config and (name.endswith("_config") or "model_type" in inner):
                pending.append(inner)


def _named_subfolders(folder: Folder) -> list[str]:
    """The components of a diffusers pipeline, and the modules of sentence-transformers."""
    names, found = folder.names(), []
    if PIPELINE in names:  # a second VAE, say, is loaded by hand and goes unlisted
        folders = (entry for entry in folder.entries() if entry.kind == "folder")
        inside = {entry.name: folder.child(entry).names() for entry in folders}
        found += [
            n for n in inside if shards.is_model_folder(inside[n]) and not likely_checkpoints([n])
        ]
    for name, kind in ((PIPELINE, dict), (_MODULES, list)):
        if name in names:
            with about(folder.name), closing(folder.open(name)) as source:
                listed = _parsed(source.read(0, source.size), name, kind)
            found += [str(each.get("path") if type(each) is dict else each) for each in listed]
    return found


def _subfolders(folder: Folder, names: list[str]) -> Iterator[tuple[str, Folder]]:
    """Those of `names` that exist, and the folders in them."""
    wanted = {posixpath.normpath(name).partition("/")[0] for name in names}
    entries = folder.entries() if wanted else []
    for entry in (each for each in entries if each.kind == "folder" and each.name in wanted):
        for at in walk(folder.child(entry)):
            if at.error:
                raise at.error
            if not re.search(r"(^|/)(\.|__pycache__)", at.path):
                yield posixpath.join(entry.name, at.path).rstrip("/"), at.folder


def _files(folder: Folder) -> list[str]:
    return [e.name for e in folder.entries() if e.kind == "file" and not e.name.startswith(".")]


def _is_referred_to(module: str, companions: dict[str, bytes]) -> bool:
    """Whether a config names a class in it, as `auto_map` does, or such code imports it."""
    stem = re.escape(module.removesuffix(".py"))
    patterns = {
        ".json": rf'("|--){stem}\.[A-Z]\w*"|\[\s*"{stem}",',
        ".py": rf"(from|import)\s+\.{stem}\b|from\s+\.\s+import\s.*\b{stem}\b",
    }
    return any(
        name.endswith(suffix) and re.search(pattern.encode(), content)
        for name, content in companions.items()
        for suffix, pattern in patterns.items()
        if "vocab" not in name and not name.endswith("tokenizer.json")
    )


def _unused(folder: Folder, path: str, used: set[str]) -> Iterator[str]:
    for entry in folder.entries():
        if entry.kind != "folder":
            if places.child(folder.name, entry.name) not in used:
                yield path + entry.name
        elif any(name.startswith(places.child(folder.child(entry).name, "")) for name in used):
            yield from _unused(folder.child(entry), f"{path}{entry.name}/", used)
        else:
            yield f"{path}{entry.name}/"


def _parsed(content: bytes, name: str, kind: type) -> Any:
    try:
        if isinstance(parsed := json.loads(content), kind):
            return parsed
        cause = f"it is no {kind.__name__}"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise CorruptError(f"its {name} is damaged ({cause})", "Mend it, or name the weights' file")
