"""The choice among the ways of running a contraction, by their estimated times."""

from collections.abc import Callable
from functools import lru_cache
from math import inf, prod

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cuda.contract.box import box_route
from tilewise.compute.cuda.contract.direct import direct_route
from tilewise.compute.cuda.contract.gemm import gemm_route
from tilewise.compute.cuda.contract.panels import panel_route
from tilewise.compute.cuda.contract.permuted import permuted_route
from tilewise.compute.cuda.contract.pieces import pieces_route
from tilewise.compute.cuda.contract.route import (
    CYCLES_PER_MICROSECOND,
    KEPT_FORMS,
    Route,
    form_of,
    is_asked,
    memory_cycles,
    no_gain,
    terms_per_cycle,
)
from tilewise.compute.cuda.contract.slices import halves, in_turn, index_to_cut
from tilewise.compute.cuda.contract.thin import in_parts, thin_route
from tilewise.compute.cuda.gpu import Gpu
from tilewise.tables import Contraction

ROUTES: dict[str, Callable[[Gpu, Contraction, Settings], Route | str]] = {
    "cublas gemm": gemm_route,
    "permute then gemm": permuted_route,
    "direct contract": direct_route,
    "thin contract": thin_route,
    "panel contract": panel_route,
    "box contract": box_route,
    "gemm in pieces": pieces_route,
}
# The estimates of the other routes leave out more than these do.
_HANDICAPS = {
    "cublas gemm": 0.92,
    "box contract": 0.96,
    "panel contract": 0.95,
    "direct contract": 0.98,
    "permute then gemm": 1.02,
}
# Weighing a route takes longer than a small product, so one that cannot win is left out. These are
# the microseconds under which none of each one's estimates lies, in the order of weighing.
_FLOORS = {"thin contract": 0, "direct contract": 5, "cublas gemm": 27, "permute then gemm": 27}
_SEARCHED = ("panel contract", "box contract")
# One of those has to promise so much on each run, or a quarter of a run that takes twice as long.
_WORTH_A_SEARCH = 10 * CYCLES_PER_MICROSECOND


def prepare_sliced(gpu: Gpu, table: Contraction, settings: Settings) -> Launch | str:
    if index_to_cut(table) is None:
        return "one launch can index it"
    return prepare_fastest(gpu, table, settings)


def prepare_fastest(gpu: Gpu, table: Contraction, settings: Settings) -> Launch:
    if table.rounds and index_to_cut(table):  # slices of a sum are added up before it is rounded
        return in_parts(gpu, table, 1, lambda into: prepare_fastest(gpu, into, settings))
    chosen = [(_fastest(gpu, piece, settings)[0], piece) for piece in _slices(table)]
    return in_turn([_built(name, gpu, piece, settings) for name, piece in chosen])


def prepare_route(name: str, gpu: Gpu, table: Contraction, settings: Settings) -> Launch | str:
    """Accept a table if no other route is estimated to be faster, or if the user asked for this."""
    if index_to_cut(table) is not None:
        return "it is too large for one launch"
    route = _routes(gpu, form_of(table), settings)[name]
    if isinstance(route, str):
        return route
    fastest, best = _fastest(gpu, table, settings)
    if fastest == name or is_asked(name, settings):
        return _built(name, gpu, table, settings)
    return no_gain(route.cycles, fastest, best.cycles)


def faster_route(
    name: str, gpu: Gpu, table: Contraction, settings: Settings, cycles: float
) -> str | None:
    """Why a kernel that is no route should decline a table that would take it so long."""
    if is_asked(name, settings) or index_to_cut(table) is not None:
        return None
    fastest, best = _fastest(gpu, table, settings)
    return no_gain(cycles, fastest, best.cycles) if best.cycles < cycles else None


def _built(name: str, gpu: Gpu, table: Contraction, settings: Settings) -> Launch:
    if any(table.offsets):
        route = ROUTES[name](gpu, table, settings)
    else:
        route = _routes(gpu, form_of(table), settings)[name]
    assert isinstance(route, Route)
    return route.build()


@lru_cache(maxsize=KEPT_FORMS)
def _routes(gpu: Gpu, table: Contraction, settings: Settings) -> dict[str, Route | str]:
    routes: dict[str, Route | str] = {}
    roof = max(
        memory_cycles(gpu.card, table.traffic),
        prod(table.sizes) / terms_per_cycle(gpu.card, table.dtype, True) / gpu.card.multiprocessors,
    )
    near = min(roof + _WORTH_A_SEARCH, max(4 / 3 * roof, 2 * _WORTH_A_SEARCH))
    for name in dict.fromkeys([*_FLOORS, *ROUTES]):
        best = min((x.cycles for x in routes.values() if isinstance(x, Route)), default=inf)
        enough = near if name in _SEARCHED else _FLOORS.get(name, 0) * CYCLES_PER_MICROSECOND
        if best < enough and not is_asked(name, settings):
            routes[name] = "another route is so near the limit that weighing this would not pay"
        else:
            routes[name] = ROUTES[name](gpu, table, settings)
    return routes


def _fastest(gpu: Gpu, table: Contraction, settings: Settings) -> tuple[str, Route]:
    routes = _routes(gpu, form_of(table), settings).items()
    possible = [(name, route) for name, route in routes if isinstance(route, Route)]
    return min(possible, key=lambda named: named[1].cycles * _HANDICAPS.get(named[0], 1))


def _slices(table: Contraction) -> list[Contraction]:
    if (cut := index_to_cut(table)) is None:
        return [table]
    return [piece for half in halves(table, cut) for piece in _slices(half)]
