"""What is worth telling about a file's bytes: each cause of size, its fix, and what that loses.

What a fix loses is derived from the words of its command, so the two cannot disagree.
"""

from __future__ import annotations

import glob
import os
import shlex
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, pairwise
from typing import NamedTuple

from tensorkeep.analysis.classify import QuantizedLayers, Used
from tensorkeep.core.report import count_text, size_text
from tensorkeep.core.tree.nodes import Node, is_array, is_tensor
from tensorkeep.core.tree.paths import walk
from tensorkeep.core.tree.scratch import DECLARATION
from tensorkeep.core.tree.selection import Matcher
from tensorkeep.errors import UsageError, listing
from tensorkeep.files import places
from tensorkeep.formats.catalog import ZIP, Format
from tensorkeep.formats.document import Document
from tensorkeep.formats.held import Held
from tensorkeep.tools.explain.accounting import ByteEntry, wasted_as_text
from tensorkeep.tools.transforms.optimizers import drop_words
from tensorkeep.tools.write.conversion import Conversion, lossless_format

NOTHING = "Nothing."
# Every flag that a fix may have is here, so a new one cannot pass for harmless.
_LOSSES = {
    "--drop-optimizer": "The ability to resume training exactly.",
    "--keep-optimizer": "The ability to resume training from older steps. The newest step that can "
    "be resumed keeps it, and so does the best.",
    "--keep-last": "The older steps, with their weights. The newest, the best and the last that "
    "can be resumed stay.",
    "--drop-scratch": "The last batch's activations and gradients. The next batch makes new ones.",
    "--dedupe": "No values, but the copies become tied: once loaded, a change to one changes both.",
    "--dtype": "All but 2 to 3 significant digits of each weight.",
    "--remove": "No bytes, but every file in the folder, checkpoint or not, moves into the "
    "archive. Other programs can read them, and a trainer resume, only after `tensorkeep extract`. "
    "Beside a running job, add --keep-last 2.",
    "--force": "This cannot be undone.",
    "--in-place": "",
    "--add": "",
    "-o": "",
}
_LONGEST_STEM = 200  # bytes; a file's name may have 255


class Fix(NamedTuple):
    text: str  # to run
    loses: str


def command_fix(*commands: Sequence[str], also_loses: Sequence[str] = ()) -> Fix:
    """Commands of ours, each as the words after `tensorkeep`, to be run one after another."""
    lines = (" ".join(["tensorkeep", *map(_quoted, words)]) for words in commands)
    losses = [*also_loses, *(loss for words in commands for loss in _losses(words))]
    return Fix(" && ".join(lines), " ".join(filter(None, dict.fromkeys(losses))) or NOTHING)


def _losses(words: Sequence[str]) -> Iterator[str]:
    """No path or pattern is a word that begins with a dash, so each such word is a flag."""
    dropped = []
    for word, following in pairwise([*words, ""]):
        flag, joined, value = word.partition("=")
        if flag == "--drop":
            dropped.append(value if joined else following)
        elif flag.startswith("-"):
            yield _LOSSES[flag]
    if dropped:
        yield f"The values at {listing(dropped, 3)}."


class _Converted(NamedTuple):
    tree: Node
    had_modules: bool
    losses: list[str]


class FileFixes:
    """The fixes of a stored checkpoint. Each writes a new file, and leaves the old one."""

    def __init__(self, document: Document, held: Held, taken: set[str], home: str) -> None:
        """`taken` has the names that other fixes of the same report write."""
        self._document, self._held, self._taken, self._home = document, held, taken, home
        self._source = as_argument(document.name)
        self._stem, self._suffix = os.path.splitext(_beside(document.name).replace("*", "all"))
        self._new_names: dict[str, str] = {}

    def shrink(self, *flags: str, drop: Sequence[str] = ()) -> Fix:
        """By way of `convert` where `shrink` cannot do it alone."""
        format = self._shrunk_format()
        if format is None or ("--dedupe" in flags and not format.holds_ties):
            return self.convert(*flags, drop=drop)
        if self._document.has_unused_optimizer and "--drop-optimizer" not in flags:
            flags += ("--drop-optimizer",)  # without which `shrink` refuses it
        if self._home and format.same_loader:  # so that its config and tokenizer go with it
            small = f"{self._new_name('.small', _beside(self._home))}/"
            return command_fix(
                ["shrink", as_argument(self._home), "-o", small, *flags, *drop_words(drop)]
            )
        is_usual = self._suffix in format.suffixes and self._suffix != ".tar"
        small = self._new_name(".small" + (self._suffix if is_usual else format.suffixes[0]))
        return command_fix(["shrink", self._source, "-o", small, *flags, *drop_words(drop)])

    def convert(self, *flags: str, drop: Sequence[str] = ()) -> Fix:
        """Convert it, and then shrink that for whatever the conversion has not removed."""
        if isinstance(converted := self._converted, UsageError):
            return Fix(f"No command can do it: {converted.cause}.", NOTHING)
        small = self._new_name(".small.pt")
        commands = [["convert", self._source, "-o", small]]
        if converted.had_modules:
            flags = tuple(flag for flag in flags if flag != "--drop-scratch")
        matcher = Matcher(drop)
        for visit in walk(converted.tree) if drop else ():
            matcher(visit.path)
        if options := [*flags, *drop_words([p for p in drop if p not in matcher.unused])]:
            commands.append(["shrink", small, "-o", self._new_name(".smaller.pt"), *options])
        return command_fix(*commands, also_loses=converted.losses)

    def _shrunk_format(self) -> Format | None:
        """None if `shrink` refuses the checkpoint, or would not look inside its bytes."""
        try:
            format = lossless_format(self._document, "shrink", drop_optimizer=True)
        except UsageError:
            return None
        return None if self._held.paths else format

    @cached_property
    def _converted(self) -> _Converted | UsageError:
        """A dry run of `convert`, which reads no tensor."""
        try:
            conversion = Conversion(self._document, ZIP)
            plain = conversion.without_modules(self._held.tree)
            tree = conversion.flattened(plain, sharded=False)
        except UsageError as refusal:
            return refusal
        losses = []
        if had_modules := plain is not self._held.tree:
            losses.append("Classes and their plain attributes: a module becomes its state dict.")
        if left_out := sorted(conversion.left_out, key=lambda each: not each.is_tensor):
            losses.append(f"What `convert` leaves out: {listing(each.path for each in left_out)}.")
        if self._held.paths:
            losses.append(f"The form of {listing(self._held.paths, 3)}, which is no longer bytes.")
        return _Converted(tree, had_modules, losses)

    def _new_name(self, ending: str, stem: str = "") -> str:
        if ending not in self._new_names:
            self._new_names[ending] = free_name(stem or self._stem, ending, self._taken)
        return self._new_names[ending]


class LiveFixes:
    """The fixes of an object in memory, as Python. They lose what the same flags do."""

    def shrink(self, *flags: str, drop: Sequence[str] = ()) -> Fix:
        saving = ["obj", "path", *([f"drop={list(drop)!r}"] if drop else [])]
        shrinking: list[str] = []
        for flag, following in pairwise([*flags, ""]):
            if flag.startswith("--"):
                value = following if flag == "--dtype" else True
                keyword = f"{flag[2:].replace('-', '_')}={value!r}"
                (saving if flag == "--drop-scratch" else shrinking).append(keyword)
        text = f"tensorkeep.save({', '.join(saving)})"
        if shrinking:
            text += f"; tensorkeep.shrink(path, small_path, {', '.join(shrinking)})"
        return Fix(text, command_fix([*flags, *drop_words(drop)]).loses)

    convert = shrink  # an object has no extra records or trailing bytes to be rid of


Fixes = FileFixes | LiveFixes


def as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def named_path(path: str) -> str:
    """A local path that ends in a name, so that a suffix can be put on it."""
    path = os.path.normpath(path)
    return os.path.abspath(path) if os.path.basename(path) in ("", ".", "..") else path


def _beside(place: str) -> str:
    """A new name goes beside a local file, and otherwise into the current folder."""
    return named_path(place) if os.path.exists(place) else places.base_name(place)


def free_name(stem: str, ending: str, taken: set[str]) -> str:
    """A local name for a new file, as an argument. No fix needs `--force` to write one."""
    folder, name = os.path.split(stem)
    stem = os.path.join(folder, os.fsdecode(os.fsencode(name)[:_LONGEST_STEM]))
    names = (f"{stem}{f'-{n}' if n > 1 else ''}{ending}" for n in count(1))
    taken.add(name := next(n for n in names if n not in taken and not os.path.lexists(n)))
    return as_argument(name)


def _quoted(word: str) -> str:
    """Reports spell control characters out, and only `$'...'` makes a shell read them back."""
    if word.isprintable():
        return shlex.quote(word)
    try:
        data = os.fsencode(word)
    except UnicodeError:  # a key that no command line can carry
        data = word.encode(errors="backslashreplace")
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in data) + "'"


class _Waste(NamedTuple):
    title: str  # with its size
    cause: str  # `{}` stands for what is particular to the case
    flags: tuple[str, ...] = ()  # of the `shrink` that fixes it
    remark: str = ""  # on what its fix loses


# The findings that are about size. The others say that a file is suspiciously small.
WASTES = {
    "optimizer": _Waste(
        "{} of optimizer state",
        "Only training needs it. Adam, for one, keeps two more numbers for every weight.",
        ("--drop-optimizer",),
    ),
    "scratch": _Waste(
        "{} of scratch", "Work buffers that modules kept from the last batch.", ("--drop-scratch",)
    ),
    "gradient": _Waste(
        "{} of gradients",
        "Gradients of the weights, from the last training step.",
        remark="Inference needs no gradients. To train again, resize each to its weight's shape.",
    ),
    "candidate": _Waste(
        "{} that may be scratch",
        "A plain attribute of a module, neither parameter nor buffer. {}",
        remark="A cache is made again, but a mask, an anchor or an unregistered weight is needed. "
        f"If it is a cache, name it in the module's {DECLARATION}.",
    ),
    "unreached": _Waste(
        "{} that no tensor reaches",
        "A view of a larger tensor was saved, and all of that tensor's memory came with it.",
    ),
    "duplicate": _Waste(
        "{} of identical copies", "The same bytes as {}, stored again.", ("--dedupe",)
    ),
    "pickled": _Waste(
        "{} of pickled data", "Data that is not a tensor, and so sits in the pickle: {}."
    ),
    "array_text": _Waste(
        "{} from numpy arrays spelled as text",
        "Pickle's protocol 2 takes up to two bytes for each of an array's, and is read whole.",
    ),
    "extra": _Waste(
        "{} in an extra record",
        "A record of the zip file that the saved object does not use.",
        remark="Another program may rely on such a record.",
    ),
    "trailing": _Waste(
        "{} after the checkpoint",
        "More follows the checkpoint, as when several are saved to one open file.",
        remark="The rest is everything after the first checkpoint.",
    ),
    "container": _Waste("{} of headers", "{} small tensors, each with its own header and padding."),
}
_AS_RECORDS = Fix(
    'tensorkeep.save(obj, path, arrays="records")',
    "No values, but stock torch loads the file only with weights_only=False.",
)
_JOIN_TENSORS = Fix(
    "Before saving, join the small tensors with torch.stack or torch.cat.",
    "No values, but the code that loads them has to change.",
)
_LEAST_WORTH_TELLING = 4 << 10  # of pickled data and headers, which every file has some of
_SMALL_TENSORS = 100  # fewer cannot make the headers matter


@dataclass(frozen=True)
class Finding:
    kind: str
    path: str
    bytes: int
    cause: str
    fix: str
    loses: str


class Findings:
    def __init__(self, entries: list[ByteEntry], used: Sequence[Used], fixes: Fixes) -> None:
        self._entries = entries
        self._used = used
        self._fixes = fixes
        self._total = sum(entry.nbytes for entry in entries)

    def all(self) -> list[Finding]:
        """Largest first."""
        groups: dict[tuple[str, str], list[ByteEntry]] = {}
        for entry in self._entries:
            kind = "candidate" if entry.kind == "attribute" else entry.kind
            if kind in WASTES and entry.nbytes:
                groups.setdefault((kind, _place(entry)), []).append(entry)
        made = (self._finding(kind, path, entries) for (kind, path), entries in groups.items())
        others = [self._array_text(), *self._too_small()]
        return sorted(filter(None, [*made, *others]), key=lambda found: -found.bytes)

    def precision_note(self) -> str | None:
        """A cast trades precision for size, so it is a note and not a finding."""
        weights = [e for e in self._entries if e.kind == "weight"]
        quantized = QuantizedLayers([used.visit for used in self._used])
        sizes: Counter[str] = Counter()
        for entry in weights:
            visit = entry.users[0].visit
            is_castable = is_tensor(visit.value) and not is_array(visit.value)
            if is_castable and quantized.layer_of(visit) is None:
                sizes[visit.tensor.dtype.name] += entry.nbytes
        saving = sizes["float32"] // 2 + sizes["float64"] * 3 // 4
        if saving < max(self._total // 10, _LEAST_WORTH_TELLING):
            return None
        fix = self._fixes.shrink("--dtype", "bfloat16")
        return f"16-bit weights would save {size_text(saving)}. Loses: {fix.loses} Fix: {fix.text}"

    def doubt_note(self) -> str | None:
        """What may be someone's only weights is never offered for removal."""
        if not (entries := [entry for entry in self._entries if entry.kind == "uncertain"]):
            return None
        return (
            f"{size_text(_size(entries))} in or beside an optimizer may be weights that the file "
            f"holds nowhere else, so they count as weights and --drop-optimizer keeps them: "
            f"{listing((entry.path for entry in entries), 3)}."
        )

    @cached_property
    def _has_whole_weights(self) -> bool:
        """Under ZeRO-3 or FSDP they are missing, empty or inside the optimizer."""
        weights = [u.visit.value for u in self._used if u.use == "weight"]
        tensors = [weight for weight in weights if is_tensor(weight)]
        has_values = any(tensor.nbytes for tensor in tensors)
        is_in_doubt = any(entry.kind == "uncertain" for entry in self._entries)
        return has_values and not is_in_doubt and not any(tensor.is_meta for tensor in tensors)

    def _finding(self, kind: str, path: str, entries: list[ByteEntry]) -> Finding | None:
        """None where it is too small to tell."""
        waste, size = WASTES[kind], _size(entries)
        detail, remark = entries[0].original, waste.remark
        match kind:
            case "gradient":
                fix = self._fixes.shrink(drop=self._gradient_patterns)
            case "candidate":
                detail = " ".join(self._evidence(entries))
                fix = self._drop({user.place.path: None for e in entries for user in e.users})
            case "pickled" if path:
                detail, fix = entries[0].text, self._drop([path])
            case "extra" | "trailing" if kind == "trailing" or size >= _LEAST_WORTH_TELLING:
                fix = self._fixes.convert()
            case "container" if 4 * size >= self._total and len(self._used) >= _SMALL_TENSORS:
                detail, fix = f"{len(self._used):,}", _JOIN_TENSORS
            case "pickled" | "extra" | "container":
                return None
            case _:
                fix = self._fixes.shrink(*waste.flags)
        if kind == "optimizer" and self._has_whole_weights:
            remark = "Inference and fine-tuning do not use it."
        loses = fix.loses if fix.loses == NOTHING else f"{fix.loses} {remark}".rstrip()
        return Finding(kind, path, size, waste.cause.format(detail), fix.text, loses)

    def _drop(self, paths: Collection[str]) -> Fix:
        """A pattern covers flat keys too, so dropping "vocab" would take "vocab.weight" along."""
        for path in paths:
            at = bisect_left(self._weight_paths, f"{path}.")
            for weight in self._weight_paths[at : at + 1]:
                if weight.startswith(f"{path}."):
                    text = f"Remove it before saving, as a pattern would drop {weight!r} too."
                    return Fix(text, "That value.")
        return self._fixes.shrink(drop=[glob.escape(path) for path in paths])

    @cached_property
    def _weight_paths(self) -> list[str]:
        return sorted(u.visit.path for u in self._used if u.use in ("weight", "uncertain"))

    def _array_text(self) -> Finding | None:
        if (size := wasted_as_text(self._used)) < _LEAST_WORTH_TELLING:
            return None
        return Finding("array_text", "", size, WASTES["array_text"].cause, *_AS_RECORDS)

    @cached_property
    def _gradient_patterns(self) -> list[str]:
        """Short patterns such as `*.gradWeight`, if those match nothing but gradients."""
        paths = [used.place.path for used in self._used if used.use == "gradient"]
        patterns = {f"*.{p.rpartition('.')[2]}" if "." in p else p: None for p in paths}
        endings = tuple(pattern[1:] for pattern in patterns if pattern[0] == "*")
        others = (used.visit.path for used in self._used if used.use != "gradient")
        if any(end + "." in path + "." for path in others for end in endings):
            return [glob.escape(path) for path in dict.fromkeys(paths)]
        return list(patterns)

    def _evidence(self, entries: list[ByteEntry]) -> Iterator[str]:
        first = entries[0].users[0]
        tensors = [e.users[0].visit.value for e in entries if is_tensor(e.users[0].visit.value)]
        more = f" and {count_text(len(entries) - 1, 'more tensor')}" if len(entries) > 1 else ""
        yield f"It holds {entries[0].text}{more}."
        sources = [first.place.path + ending for ending in ("_orig", "_v")]
        if source := next((path for path in sources if path in self._paths), None):
            yield f"It looks computed from {source}, as by pruning or a weight norm."
        elif any(tensor.requires_grad for tensor in tensors):
            yield "It requires a gradient: it is the result of a forward pass, or a weight."
        elif tensors and all(tensor.dtype.kind in ("bool", "int") for tensor in tensors):
            yield "It is not floating point, like a mask or an index."
        if _size(entries) > self._weight_bytes > 0:
            yield f"It is larger than all the weights together ({size_text(self._weight_bytes)})."

    @cached_property
    def _paths(self) -> set[str]:
        return {used.visit.path for used in self._used}

    @cached_property
    def _weight_bytes(self) -> int:
        return _size([entry for entry in self._entries if entry.kind == "weight"])

    def _too_small(self) -> Iterator[Finding]:
        weights = [u.visit for u in self._used if u.use == "weight" and is_tensor(u.visit.value)]
        meta = [visit for visit in weights if visit.tensor.is_meta]
        if not self._used and any(
            entry.kind == "trailing" and entry.nbytes for entry in self._entries
        ):
            return  # they may be in what follows
        if not self._used:
            yield _warning(
                "no_tensors", "", "It holds no tensors.",
                "If you meant to save a model, save model.state_dict(), with the parentheses. "
                "An optimizer has no state before its first step.",
            )  # fmt: skip
        elif meta:
            everything = len(meta) == len(weights)
            others = f"and {len(meta) - 1:,} more are" if len(meta) > 1 else "is"
            some = f"Its tensor {meta[0].path} {others}"
            which = "All its tensors are" if everything else some
            yield _warning(
                "all_meta" if everything else "some_meta", "" if everything else meta[0].path,
                f"{which} on the meta device, with shapes but no values.",
                "Load or initialize the weights, and bring back any that are offloaded, before "
                "you save.",
            )  # fmt: skip
        elif weights and all(not visit.tensor.nbytes for visit in weights):
            yield _warning(
                "all_empty", "", "All its tensors are empty.",
                "Under ZeRO-3 or FSDP, gather the full state dict before you save.",
            )  # fmt: skip


def _warning(kind: str, path: str, cause: str, fix: str) -> Finding:
    return Finding(kind, path, 0, cause, fix, NOTHING)


def _place(entry: ByteEntry) -> str:
    """The path under which an entry is told: a whole optimizer or attribute is one finding."""
    if entry.kind not in ("optimizer", "scratch", "attribute") or not entry.users:
        return entry.path
    place = entry.users[0].place
    if entry.kind == "optimizer" and is_tensor(place.value):  # its keys are flat
        return place.path.partition(".state.")[0] if ".state." in place.path else ""
    return place.path


def _size(entries: list[ByteEntry]) -> int:
    return sum(entry.nbytes for entry in entries)
