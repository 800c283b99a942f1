"""`explain` of one checkpoint: its report, as text and as a page with a treemap."""

from __future__ import annotations

import json
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tensorkeep.core.report import Line, Report, columns, share_text, size_text
from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import printable
from tensorkeep.formats.catalog import Format
from tensorkeep.formats.document import Document
from tensorkeep.formats.held import open_held
from tensorkeep.formats.zip.writer import ZipFile
from tensorkeep.frameworks.capture import capture
from tensorkeep.pickling.numpy_arrays import with_arrays
from tensorkeep.pickling.writer import write_pickle
from tensorkeep.tools.describe import shortened
from tensorkeep.tools.explain import accounting
from tensorkeep.tools.explain.accounting import CATEGORIES, ByteEntry
from tensorkeep.tools.explain.findings import WASTES, FileFixes, Finding, Findings, LiveFixes
from tensorkeep.tools.live import LIVE
from tensorkeep.tools.transforms.optimizers import OptimizerState

_MOST_TILES = 20_000
_MOST_ADVICE = 50
_LONGEST_PATH = 400
_BAR = 30
_MOST_TOLD = 8
_WIDTH = 96
_LONGEST_FIX = 4000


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


def _largest(tiles: Sequence[Tile]) -> list[Tile]:
    ordered = sorted(tiles, key=lambda tile: -tile.nbytes)
    rest: Counter[tuple[str, str]] = Counter()
    for tile in ordered[_MOST_TILES:]:
        rest[tile.category, tile.file] += tile.nbytes
    merged = [
        Tile("", category, n, "smaller tensors", file) for (category, file), n in rest.items()
    ]
    return ordered[:_MOST_TILES] + merged


@dataclass(frozen=True, repr=False)
class ExplainReport(Report):
    file: str
    format: str  # "live" for an object in memory
    file_bytes: int
    categories: dict[str, int]  # adds up to `file_bytes`
    findings: list[Finding]  # largest first
    notes: list[str]
    _tiles: list[Tile]

    def to_html(self) -> str:
        """One self-contained page with a treemap of the bytes."""
        # The page's script puts these in as text nodes, so nothing from a file becomes markup.
        tiles = [
            (printable(path[:_LONGEST_PATH]), category, nbytes, printable(text), printable(file))
            for path, category, nbytes, text, file in _largest(self._tiles)
        ]
        advice = [
            {key: printable(v) if isinstance(v, str) else v for key, v in item._asdict().items()}
            for item in self._advice()[:_MOST_ADVICE]
        ]
        data = {
            "title": printable(self._title()),
            "categories": CATEGORIES,
            "tiles": tiles,
            "advice": advice,
            "allClear": self._all_clear(),
            "notes": [printable(note) for note in self.notes],
        }
        template = Path(__file__).with_name("treemap.html").read_text("utf-8")
        return template.replace("__DATA__", json.dumps(data).replace("<", "\\u003c"))

    def _advice(self) -> list[Advice]:
        return list(_advice(self.findings))

    def _all_clear(self) -> str:
        return "Nothing in it is wasted."

    def _breakdown(self) -> Iterable[str | Line]:
        return ()

    def _title(self) -> str:
        form = "as torch.save would write it" if self.format == "live" else self.format
        return f"{self.file}: {size_text(self.file_bytes)} ({form})"

    def _lines(self) -> Iterator[str | Line]:
        total = self.file_bytes
        yield from (Line(self._title(), "heading"), "")
        yield from columns(
            (
                (CATEGORIES[key], size_text(n), share_text(n, total), "#" * round(_BAR * n / total))
                for key, n in self.categories.items()
                if n
            ),
            "<>><",
        )
        yield from self._breakdown()
        told = self._advice()
        for advice in told[:_MOST_TOLD]:
            yield from ("", Line(advice.title, "heading" if advice.nbytes else "bad"))
            yield from _paragraph("", advice.cause)
            # A command stays on one line, to be copied, and a part of one must not be.
            fix = advice.fix if len(advice.fix) <= _LONGEST_FIX else "a long command; see --json"
            yield from [f"  Fix:   {fix}"] if advice.nbytes else _paragraph("", advice.fix)
            yield from _paragraph("Loses: ", advice.loses) if advice.nbytes else ()
        if rest := told[_MOST_TOLD:]:
            size = size_text(sum(advice.nbytes for advice in rest))
            yield from ("", f"{len(rest):,} smaller findings, {size} in all, are listed by --json.")
        if not told:
            yield from ("", Line(self._all_clear(), "good"))
        for note in self.notes:
            yield from ("", Line(note, "faint"))


def explain_live(obj: object) -> ExplainReport:
    tree = capture(obj)
    pickled = write_pickle(tree)
    tree = with_arrays(tree)
    used = OptimizerState(tree).used
    entries = accounting.tensor_entries(tree, used)
    entries += accounting.pickle_entries(tree, used, len(pickled.data))
    entries = _with_container(entries, ZipFile(pickled).size)
    findings = Findings(entries, used, LiveFixes())
    return _report(f"<{type(obj).__name__}>", LIVE, entries, findings, [])


def explain_document(
    document: Document, taken: set[str], *, copies: bool = True, home: str = ""
) -> ExplainReport:
    """Without `copies` it does not look for equal tensors, and so reads none.

    `taken` has the names of the files that the fixes of other checkpoints write. `home` is
    the folder whose model it is.
    """
    held = open_held(document)
    tree: Node = held.tree
    used = OptimizerState(tree).used
    entries = accounting.tensor_entries(tree, used, copies)
    if document.format.may_be_text:
        entries = accounting.rescaled(entries, document.file_bytes - document.structure_bytes)
    if document.format.holds_trees:  # or else its header is all container
        entries += accounting.pickle_entries(
            tree, used, max(document.structure_bytes - held.tensor_bytes, 0)
        )
    entries += [
        ByteEntry("extra", name, accounting.stored_bytes(record), "a record of the zip file")
        for name, record in document.extras.items()
    ]
    entries += accounting.unused_entries(document.unused)
    entries.append(
        ByteEntry("trailing", "", document.trailing_bytes, "what follows the checkpoint")
    )
    entries = _with_container(entries, document.file_bytes)

    size = document.stored_bytes
    notes = [f"{note}." for note in (*document.notes, *held.notes)]
    if size != document.file_bytes:
        entries = accounting.rescaled(entries, size)
        notes.append(
            f"It is compressed, from {size_text(document.file_bytes)}. The sizes above are each "
            "part's share of that, scaled to the size on disk."
        )
    if document.has_unused_optimizer:
        notes.append("The files that hold its optimizer state hold its weights too. Keep them all.")
    findings = Findings(entries, used, FileFixes(document, held, taken, home))
    return _report(document.name, document.format, entries, findings, notes)


def _with_container(entries: list[ByteEntry], total: int) -> list[ByteEntry]:
    rest = total - sum(entry.nbytes for entry in entries)
    if rest < 0:  # something is stored in fewer bytes than it has, as a deflated pickle is
        return accounting.rescaled(entries, total)
    return [*entries, ByteEntry("container", "", rest, "headers, padding and checksums")]


def _report(
    name: str, format: Format, entries: list[ByteEntry], findings: Findings, notes: list[str]
) -> ExplainReport:
    categories = dict.fromkeys(CATEGORIES, 0)
    for entry in entries:
        categories[entry.category] += entry.nbytes
    if doubt := findings.doubt_note():
        notes = [*notes, doubt]
    if format.holds_bfloat16 and (note := findings.precision_note()):
        notes = [*notes, note]
    size, tiles = sum(categories.values()), [_tile(entry) for entry in entries if entry.nbytes]
    return ExplainReport(name, format.name, size, categories, findings.all(), notes, tiles)


def _tile(entry: ByteEntry) -> Tile:
    text = f"{entry.text}, a copy of {entry.original}" if entry.kind == "duplicate" else entry.text
    return Tile(entry.path, entry.category, entry.nbytes, text)


def _advice(findings: list[Finding]) -> Iterator[Advice]:
    """Findings that have one fix are told together, and a file that is too small is told first."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.kind, finding.fix), []).append(finding)
    sizes = {key: sum(finding.bytes for finding in group) for key, group in groups.items()}
    for key in sorted(groups, key=lambda key: (key[0] in WASTES, -sizes[key])):
        first, *others = groups[key]
        where = shortened(first.path, 80) + (f" and {len(others):,} more" if others else "")
        waste = WASTES.get(first.kind)
        title = waste.title.format(size_text(sizes[key])) if waste else "Is something missing?"
        title += f": {where.strip()}" if where and sizes[key] else ""
        yield Advice(title, sizes[key], first.cause, first.fix, first.loses)


def _paragraph(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=f"  {label}",
        subsequent_indent=" " * (2 + len(label)),
        replace_whitespace=False,
        break_long_words=False,
        break_on_hyphens=False,
    )
