"""What a run measured, and its JSON file."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

OURS = "tilewise"


class Aim(NamedTuple):
    """A target for a ratio, in which more is always better."""

    against: Literal["limit", "peer"]
    over: Literal["each", "mean", "worst"]  # the cases of a section
    target: float
    goal: float | None = None


@dataclass
class Row:
    """The cost of one case to each contestant."""

    table: str
    section: str
    name: str
    dtype: str
    aims: tuple[Aim, ...] = ()
    unit: Literal["s", "B"] = "s"
    costs: dict[str, float] = field(default_factory=dict)  # the best of the warm calls
    first_calls: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    limit: float | None = None
    limit_name: str = ""
    flops: float = 0
    traffic: float = 0
    worst_first: bool = False  # whether its section is listed by share of the limit

    @property
    def ours(self) -> float | None:
        return None if OURS in self.failures else self.costs.get(OURS)

    @property
    def best_peer(self) -> float | None:
        return min((cost for name, cost in self.costs.items() if name != OURS), default=None)

    def ratio(self, against: str) -> float | None:
        """The cost of the limit or of the best peer, divided by ours."""
        other = self.limit if against == "limit" else self.best_peer
        return other / self.ours if other and self.ours else None


class Case(NamedTuple):
    """A row yet to be measured; nothing is allocated until then."""

    section: str
    name: str
    dtype: str
    measure: Callable[[Row], None]
    aims: tuple[Aim, ...] = ()
    precompile: Callable[[], None] | None = None


@dataclass
class Results:
    command: str
    machine: dict[str, Any]
    rows: list[Row] = field(default_factory=list)

    def sections(self) -> Iterable[tuple[str, list[Row]]]:
        for (section, dtype), rows in groupby(self.rows, lambda row: (row.section, row.dtype)):
            yield f"{section}, {dtype}" if dtype else section, list(rows)

    def save(self, path: Path) -> None:
        rows = ",\n".join(json.dumps(asdict(row)) for row in self.rows)
        head = f'"command": {json.dumps(self.command)},\n"machine": {json.dumps(self.machine)}'
        partial = path.with_name(f"{path.name}.partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(f'{{{head},\n"rows": [\n{rows}\n]}}\n')
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = json.loads(path.read_text())
        rows = [Row(**row | {"aims": tuple(Aim(*a) for a in row["aims"])}) for row in saved["rows"]]
        return cls(saved["command"], saved["machine"], rows)
