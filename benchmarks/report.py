"""Print saved benchmark results as Markdown."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean

from benchmarks.results import OURS, Aim, Results, Row

_UNITS = {
    "s": (("s", 1), ("ms", 1e-3), ("µs", 1e-6)),
    "B": (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)),
    "flops": (("TFLOP/s", 1e12), ("GFLOP/s", 1e9)),
    "traffic": (("TB/s", 1e12), ("GB/s", 1e9)),
}


def describe_error(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def describe_machine(machine: dict) -> str:
    if machine["device"] == "cuda":
        return machine["card"]
    threads = machine["threads"]
    return f"{machine['processor']}, {threads} thread{'s' * (threads > 1)}"


def quantity(value: float | None, unit: str) -> str:
    if value is None:
        return "–"
    name, size = next((u for u in _UNITS[unit] if value >= u[1]), _UNITS[unit][-1])
    return f"{value / size:.0f} {name}" if value / size >= 100 else f"{value / size:.3g} {name}"


def one_line(row: Row) -> str:
    ratios = f"{_ratio(row.ratio('peer'))} × peer, {_ratio(row.ratio('limit'))} × limit"
    failures = "".join(f"; {name} FAILED: {why}" for name, why in row.failures.items())
    return (
        f"{row.section}: {row.name} {row.dtype}: {quantity(row.ours, row.unit)}, {ratios}{failures}"
    )


def ratios(rows: Iterable[Row], against: str) -> list[float]:
    return [ratio for row in rows if (ratio := row.ratio(against))]


def markdown(results: Results, *, summary_only: bool = False) -> str:
    machine = results.machine
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    missing = f" Missing peers: {', '.join(machine['missing'])}." if machine["missing"] else ""
    parts = [f"## {describe_machine(machine)}", f"`{results.command}`", f"{versions}.{missing}"]
    if not summary_only:
        for title, rows in results.sections():
            parts += [f"### {title}", _section(rows)]
    lines = [line for title, rows in results.sections() for line in _verdicts(title, rows)]
    if lines:
        parts += [
            "### Targets",
            table(["Work", "Against", "Ratio", "Target", "Goal", "Met"], lines),
        ]
    failures = [
        f"- {title}: {row.name}: {name}: {why}"
        for title, rows in results.sections()
        for row in rows
        for name, why in row.failures.items()
    ]
    return "\n\n".join(parts + (["### Failures", "\n".join(failures)] if failures else []))


def _ratio(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}" if value < 10 else f"{value:.0f}"


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines))


def _limit_name(rows: Sequence[Row]) -> str:
    return next((row.limit_name for row in rows if row.limit_name), "limit")


def _section(rows: Sequence[Row]) -> str:
    def costs(name: str) -> list[str]:
        return [
            "failed" if name in r.failures else quantity(r.costs.get(name), r.unit) for r in rows
        ]

    def rate(row: Row) -> str:
        unit = "flops" if row.flops else "traffic"
        work = getattr(row, unit)
        return quantity(work / row.ours if work and row.ours else None, unit)

    if any(row.worst_first for row in rows):
        rows = sorted(rows, key=lambda row: row.ratio("limit") or 0)
    limit = _limit_name(rows)
    peers = dict.fromkeys(name for row in rows for name in row.costs | row.failures if name != OURS)
    columns = {
        "Case": [row.name for row in rows],
        OURS: costs(OURS),
        "Rate": [rate(row) for row in rows],
        "First call": [quantity(row.first_calls.get(OURS), "s") for row in rows],
        **{peer: costs(peer) for peer in peers},
        limit: [quantity(row.limit, row.unit) for row in rows],
    }
    means = ["Geometric mean", *[""] * (len(columns) - 1)]
    for against, title in (("peer", "Best peer ÷ ours"), ("limit", f"{limit} ÷ ours")):
        columns[title] = [_ratio(row.ratio(against)) for row in rows]
        means.append(_ratio(geometric_mean(found)) if (found := ratios(rows, against)) else "")
    pooled = len(rows) > 1 and all(aim.over != "each" for row in rows for aim in row.aims)
    shown = [
        [title, *cells, *[mean] * pooled]
        for (title, cells), mean in zip(columns.items(), means, strict=True)
        if set(cells) != {"–"}
    ]
    header, *lines = zip(*shown, strict=True)
    return table(header, lines)


def _verdicts(title: str, rows: Sequence[Row]) -> Iterator[list[str]]:
    def verdict(label: str, aim: Aim, among: Sequence[Row]) -> list[str]:
        found = ratios(among, aim.against)
        value = (min if aim.over == "worst" else geometric_mean)(found) if found else None
        met = "–" if value is None else "yes" if value >= aim.target else "**no**"
        met = "**failed**" if any(OURS in row.failures for row in among) else met
        against = "best peer" if aim.against == "peer" else _limit_name(among)
        return [f"{title}: {label}", against, *map(_ratio, (value, aim.target, aim.goal)), met]

    for aim in dict.fromkeys(aim for row in rows for aim in row.aims if aim.over != "each"):
        among = [row for row in rows if aim in row.aims]
        yield verdict(f"{aim.over} of {len(among)}", aim, among)
    for row in rows:
        yield from (verdict(row.name, aim, [row]) for aim in row.aims if aim.over == "each")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="RESULTS.json")
    parser.add_argument("--summary", action="store_true", help="only the table of targets")
    arguments = parser.parse_args()
    runs = map(Results.load, arguments.files)
    print("\n\n".join(markdown(run, summary_only=arguments.summary) for run in runs))


if __name__ == "__main__":
    main()
