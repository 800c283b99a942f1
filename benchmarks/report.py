"""The results as Markdown, ready to paste, and as a chart."""

import platform
import textwrap
from importlib.metadata import version
from statistics import median

from benchmarks.rows import ROWS
from tensorkeep.files.threads import cores

_HEADLINES = [
    *("save", "save-loop", "load", "save-small", "load-small", "views", "load-dicts"),
    *("save-over", "save-files", "load-files", "mmap"),
]
_CHARTED = ["save", "sync", "load", "save-small", "load-small", "save-gpt2", "load-gpt2", "views"]
_COLOURS = {"tensorkeep": "#1f6feb", "safetensors": "#e3a008", "torch": "#8b949e"}


def _cells(*cells):
    return f"| {' | '.join(cells)} |".replace("|  |", "| |")


def caption(command, rounds):
    libraries = " and ".join(f"{name} {version(name)}" for name in ("torch", "safetensors"))
    text = (
        f"One run of `{command}` on {cores()} cores, with Python {platform.python_version()}, "
        f"{libraries}. A cell has the median of {rounds} rounds in ms, the range and our speed-up."
    )
    return textwrap.fill(text, 100, break_on_hyphens=False)


def header(states):
    names = ["work", *states, "extra MiB"]
    return f"{_cells(*names)}\n{_cells(*['---'] * len(names))}"


def _times(result):
    seconds = result["seconds"]
    return f"{median(seconds) * 1e3:,.0f} ({min(seconds) * 1e3:,.0f}-{max(seconds) * 1e3:,.0f})"


def _gain(results, rival):
    return median(results[rival]["seconds"]) / median(results["tensorkeep"]["seconds"])


def _cell(results):
    """Everyone's time in one state, with our speed-up over each rival."""
    lines = []
    for name, result in results.items():
        gain = "" if name == "tensorkeep" else f": **{_gain(results, name):.2f}x**"
        lines.append(f"{name} {_times(result)}{gain}")
    return "<br>".join(lines)


def misses(results):
    """A line for each target that was not met."""
    for name, states in results.items():
        row = ROWS[name]
        for state, times in states.items():
            targets = row.unwarmed_targets if state == "unwarmed" else None
            for rival, least in (targets or row.targets).items():
                if rival in times and (gain := _gain(times, rival)) < least:
                    yield f"- `{name}`, {state}: {gain:.2f}x {rival}, for a target of {least:.2g}"


def line(row, results, states):
    cells = [_cell(results.get(state, {})) for state in states]
    extra = [
        f"{name} {median(result['extra_bytes']) / 2**20:.0f}"
        for name, result in next(iter(results.values()), {}).items()
        if name in ("tensorkeep", "torch")
    ]
    return _cells(row.title, *cells, "<br>".join(extra))


def headlines(results):
    """The short table of unwarmed speed-ups, rounded from the figures of the long one."""
    rivals = ("torch", "safetensors")
    yield _cells("work", *rivals)
    yield _cells("---", "---", "---")
    for name in _HEADLINES:
        if times := results.get(name, {}).get("unwarmed"):
            gains = (f"{round(_gain(times, r), 2):.1f}" if r in times else "" for r in rivals)
            yield _cells(ROWS[name].title, *gains)


def chart(results, path):
    """Of the unwarmed times, which are what a user sees."""
    from matplotlib.figure import Figure

    results = {name: row["unwarmed"] for name, row in results.items() if "unwarmed" in row}
    names = [name for name in _CHARTED if name in results]
    figure = Figure(figsize=(8, 0.62 * len(names) + 1), layout="constrained")
    axes = figure.subplots()
    for at, (contestant, colour) in enumerate(_COLOURS.items()):
        rows = [index for index, name in enumerate(names) if contestant in results[name]]
        seconds = [median(results[names[index]][contestant]["seconds"]) for index in rows]
        places = [index + (at - 1) * 0.27 for index in rows]
        bars = axes.barh(places, seconds, 0.25, color=colour, label=contestant)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(names)), [ROWS[name].title for name in names])
    axes.invert_yaxis()
    axes.set_xlabel("seconds, unwarmed, median (shorter is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})
