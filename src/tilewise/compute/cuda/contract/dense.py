"""The choice among the ways of running a contraction, by their estimated times."""

from collections.abc import Callable
from functools import lru_cache

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cuda.contract.direct import direct_route
from tilewise.compute.cuda.contract.gemm import gemm_route
from tilewise.compute.cuda.contract.permuted import permuted_route
from tilewise.compute.cuda.contract.route import CYCLES_PER_MICROSECOND, Route
from tilewise.compute.cuda.contract.slices import halves, in_turn, index_to_cut
from tilewise.compute.cuda.contract.thin import thin_route
from tilewise.compute.cuda.gpu import Gpu
from tilewise.tables import Contraction

ROUTES: dict[str, Callable[[Gpu, Contraction, Settings], Route | str]] = {
    "cublas gemm": gemm_route,
    "permute then gemm": permuted_route,
    "direct contract": direct_route,
    "thin contract": thin_route,
}
# Estimates are rough, so a plain GEMM leaves cuBLAS only for a clear gain.
_HANDICAPS = {"cublas gemm": 0.9}


def prepare_sliced(gpu: Gpu, table: Contraction, settings: Settings) -> Launch | str:
    if index_to_cut(table) is None:
        return "one launch can index it"
    return prepare_fastest(gpu, table, settings)


def prepare_fastest(gpu: Gpu, table: Contraction, settings: Settings) -> Launch:
    launches = [_fastest(gpu, piece, settings)[1].build() for piece in _slices(table)]
    return in_turn(launches) if len(launches) > 1 else launches[0]


def prepare_route(name: str, gpu: Gpu, table: Contraction, settings: Settings) -> Launch | str:
    """Accept a table if no other route is estimated to be faster, or if the user asked for this."""
    if index_to_cut(table) is not None:
        return "it is too large for one launch"
    route = _routes(gpu, table, settings)[name]
    if isinstance(route, str):
        return route
    fastest, best = _fastest(gpu, table, settings)
    if fastest == name or name in dict(settings.kernels).get("cuda", ()):
        return route.build()
    own, other = (each.cycles / CYCLES_PER_MICROSECOND for each in (route, best))
    return f"estimated at {own:,.1f} µs, no clear gain on the {other:,.1f} µs of {fastest}"


@lru_cache(maxsize=8)  # each kernel asks in turn about the same table
def _routes(gpu: Gpu, table: Contraction, settings: Settings) -> dict[str, Route | str]:
    return {name: route(gpu, table, settings) for name, route in ROUTES.items()}


def _fastest(gpu: Gpu, table: Contraction, settings: Settings) -> tuple[str, Route]:
    routes = _routes(gpu, table, settings).items()
    possible = [(name, route) for name, route in routes if isinstance(route, Route)]
    return min(possible, key=lambda named: named[1].cycles * _HANDICAPS.get(named[0], 1))


def _slices(table: Contraction) -> list[Contraction]:
    if (cut := index_to_cut(table)) is None:
        return [table]
    return [piece for half in halves(table, cut) for piece in _slices(half)]
