"""The results as a Markdown table and a chart."""

from statistics import median

from benchmarks.rows import ROWS, STATES

HEADER = (
    "| work | warmed, ms (range): our speed-up | unwarmed | extra MiB |\n| --- | --- | --- | --- |"
)
_CHARTED = ["save", "sync", "load", "save-small", "load-small", "save-gpt2", "load-gpt2", "views"]
_COLOURS = {"tensorkeep": "#1f6feb", "safetensors": "#e3a008", "torch": "#8b949e"}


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
                    yield f"{name}, {state}: {gain:.2f}x {rival}, where the target is {least:.2g}"


def line(row, results):
    cells = [_cell(results.get(state, {})) for state in STATES]
    extra = [
        f"{name} {median(result['extra_bytes']) / 2**20:.0f}"
        for name, result in next(iter(results.values()), {}).items()
        if name in ("tensorkeep", "torch")
    ]
    return f"| {' | '.join([row.title, *cells, '<br>'.join(extra)])} |"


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
