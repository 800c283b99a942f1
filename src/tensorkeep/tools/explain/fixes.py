"""Spells out each fix that `explain` offers, and tells from its words what it loses."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count, pairwise
from typing import NamedTuple

from tensorkeep.core.tree.nodes import Node
from tensorkeep.core.tree.paths import walk
from tensorkeep.core.tree.selection import Matcher
from tensorkeep.errors import UsageError, listing
from tensorkeep.files import places
from tensorkeep.formats.catalog import ZIP, Format
from tensorkeep.formats.document import Document
from tensorkeep.formats.held import Held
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
        self._source = as_argument(name := document.name)
        # Beside a local file, and in the current folder for a URL or a member of an archive.
        beside = named_path(name) if os.path.exists(name) else places.base_name(name)
        self._stem, self._suffix = os.path.splitext(beside.replace("*", "all"))
        self._new_names: dict[str, str] = {}

    def shrink(self, *flags: str, drop: Sequence[str] = ()) -> Fix:
        """By way of `convert` where `shrink` cannot do it alone."""
        format = self._shrunk_format()
        if format is None or ("--dedupe" in flags and not format.holds_ties):
            return self.convert(*flags, drop=drop)
        if self._document.has_unused_optimizer and "--drop-optimizer" not in flags:
            flags += ("--drop-optimizer",)  # without which `shrink` refuses it
        if self._home and format.same_loader:  # so that its config and tokenizer go with it
            stem = (
                named_path(self._home)
                if os.path.exists(self._home)
                else places.base_name(self._home)
            )
            small = f"{self._new_name('.small', stem)}/"
            return command_fix(
                ["shrink", as_argument(self._home), "-o", small, *flags, *_drop_words(drop)]
            )
        is_usual = self._suffix in format.suffixes and self._suffix != ".tar"
        small = self._new_name(".small" + (self._suffix if is_usual else format.suffixes[0]))
        return command_fix(["shrink", self._source, "-o", small, *flags, *_drop_words(drop)])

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
        if options := [*flags, *_drop_words([p for p in drop if p not in matcher.unused])]:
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
        return Fix(text, command_fix([*flags, *_drop_words(drop)]).loses)

    convert = shrink  # an object has no extra records or trailing bytes to be rid of


Fixes = FileFixes | LiveFixes


def as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def named_path(path: str) -> str:
    """A local path that ends in a name, so that a suffix can be put on it."""
    path = os.path.normpath(path)
    return os.path.abspath(path) if os.path.basename(path) in ("", ".", "..") else path


def free_name(stem: str, ending: str, taken: set[str]) -> str:
    """A local name for a new file, as an argument. No fix needs `--force` to write one."""
    folder, name = os.path.split(stem)
    stem = os.path.join(folder, os.fsdecode(os.fsencode(name)[:_LONGEST_STEM]))
    names = (f"{stem}{f'-{n}' if n > 1 else ''}{ending}" for n in count(1))
    taken.add(name := next(n for n in names if n not in taken and not os.path.lexists(n)))
    return as_argument(name)


def _drop_words(patterns: Sequence[str]) -> list[str]:
    spelled = ([f"--drop={p}"] if p.startswith("-") else ["--drop", p] for p in patterns)
    return [word for words in spelled for word in words]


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
