"""Draw saved benchmark results: tilewise and the best peer, as shares of the machine's limit."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.report import describe_machine
from benchmarks.results import Results, Row

_OURS, _PEER, _INK, _RULE = "#1f6feb", "#b4bcc6", "#24292f", "#e3e7eb"
_SEEDED = {"random": "Random shapes", "gates": "Random gates", "half": "Random and layers"}
_STYLE = {
    "font.size": 9,
    "text.color": _INK,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "svg.hashsalt": "tilewise",  # the same results give the same file
}


class Bar(NamedTuple):
    label: str
    ours: float
    peer: float


def bars(rows: Sequence[Row]) -> Iterator[Bar]:
    """Geometric means over the cases of each kind of work, with the seeded families first."""
    groups: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.table not in _SEEDED):
        if (label := _label(row)) and row.ours and row.best_peer:
            groups.setdefault(label, []).append(row)
    for label, among in groups.items():
        # The limit of a GEMM is the vendor's own.
        ours = geometric_mean((row.limit or row.best_peer) / row.ours for row in among)
        peer = geometric_mean((row.limit or row.best_peer) / row.best_peer for row in among)
        yield Bar(label, ours, peer)


def _label(row: Row) -> str | None:
    if row.table in _SEEDED:
        return f"{_SEEDED[row.table]}, {row.dtype}"
    if row.dtype != "float64":
        return None
    if row.section.startswith("Block-sparse"):
        return "Block-sparse, 10% stored"
    return {
        "gemm": "Dense GEMM",
        "tccg": "TCCG contractions",
        "permutation": "Permutations",
        "vector": "Vector operations",
    }.get(row.table)


def _panel(axes: Axes, title: str, shown: Sequence[Bar], slots: int) -> None:
    places = range(len(shown))
    axes.barh(
        [y - 0.19 for y in places], [b.ours for b in shown], 0.36, color=_OURS, label="tilewise"
    )
    axes.barh(
        [y + 0.19 for y in places], [b.peer for b in shown], 0.36, color=_PEER, label="best peer"
    )
    right = max(1, *(max(bar.ours, bar.peer) for bar in shown))
    for y, bar in enumerate(shown):
        ratio = bar.ours / bar.peer
        text = f"{ratio:.2f}×" if ratio < 2 else f"{ratio:.1f}×"
        axes.text(1.2 * right, y, text, ha="right", va="center", weight="bold")
    axes.set_yticks(places, [bar.label for bar in shown])
    axes.set_xticks([0, 0.5, 1])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlim=(0, 1.2 * right), ylim=(slots - 0.5, -0.5), axisbelow=True)
    axes.set_title(title, loc="right", size=9, weight="bold")
    axes.grid(axis="x", color=_RULE)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(runs: Sequence[Results]) -> Figure:
    """A panel for each machine; where runs on it share a case, the last one counts."""
    machines: dict[str, dict[tuple, Row]] = {}
    for run in runs:
        rows = machines.setdefault(describe_machine(run.machine), {})
        rows |= {(row.section, row.name, row.dtype): row for row in run.rows}
    panels = {
        title: shown for title, rows in machines.items() if (shown := [*bars([*rows.values()])])
    }
    if not panels:
        raise SystemExit("these results hold no case that the chart shows")
    slots = max(map(len, panels.values()))
    figure = Figure((4.6 * len(panels), 1.2 + 0.36 * slots), layout="constrained")
    for axes, title in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        _panel(axes, title, panels[title], slots)
    figure.legend(
        *axes.get_legend_handles_labels(),
        loc="outside lower center",
        ncols=2,
        frameon=False,
        title="Share of the machine's GEMM or copy rate, and speed against the best peer",
    )
    figure.get_layout_engine().set(wspace=0.06, w_pad=0.12, h_pad=0.08)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="RESULTS.json")
    parser.add_argument("-o", "--output", type=Path, required=True, help="an .svg or .png file")
    arguments = parser.parse_args()
    with matplotlib.rc_context(_STYLE):
        figure = draw([Results.load(path) for path in arguments.files])
        figure.savefig(arguments.output, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    main()
