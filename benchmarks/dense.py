"""Dense contractions: GEMM, the ladder term, the TCCG set, and a long sum of 16-bit products."""

from collections.abc import Iterator, Mapping
from functools import partial
from math import ceil, prod

import numpy as np
import torch

import tilewise as tw
from benchmarks.families import Shape
from benchmarks.machine import HALVES, TUNED, Machine
from benchmarks.race import Call, copy_limit, flops_per_term, gemm_calls, gemm_limit, race, rates
from benchmarks.results import OURS, Aim, Case, Row

# Springer and Bientinesi's set, as C-A-B with the fastest index first.
TCCG = (
    "abcde-efbad-cf", "abcde-efcad-bf", "abcd-dbea-ec", "abcde-ecbfa-fd", "abcd-deca-be",
    "abc-bda-dc", "abcd-ebad-ce", "abcdef-dega-gfbc", "abcdef-dfgb-geac", "abcdef-degb-gfac",
    "abcdef-degc-gfab", "abc-dca-bd", "abcd-ea-ebcd", "abcd-eb-aecd", "abcd-ec-abed",
    "abc-adec-ebd", "ab-cad-dcb", "ab-acd-dbc", "abc-acd-db", "abc-adc-bd", "ab-ac-cb",
    "abcd-aebf-fdec", "abcd-eafd-fbec", "abcd-aebf-dfce",
)  # fmt: skip
# Microseconds on an H200: the bytes at its copy rate, then DeepGEMM's published times without
# atomics and with them.
BMK = {
    (129, 128, 384, 128): (4, 23.9, 9.1),
    (129, 384, 128, 384): (12, 35.2, 17.5),
    (4096, 128, 384, 128): (126, 149.2, 133.7),
    (4096, 256, 256, 256): (252, 281.2, 254.2),
    (8192, 384, 128, 384): (757, 806.9, 774),
}


def einsum_calls(
    machine: Machine, subscripts: str, a: torch.Tensor, b: torch.Tensor
) -> dict[str, Call]:
    """Each library's way to a fresh, contiguous result."""
    x, y, peers = machine.native(a), machine.native(b), machine.peers
    calls: dict[str, Call] = {
        OURS: partial(tw.einsum, subscripts, machine.shared(a), machine.shared(b)),
        "PyTorch": lambda: torch.einsum(subscripts, a, b).contiguous(),
    }
    if "NumPy" in peers:
        calls["NumPy"] = lambda: np.ascontiguousarray(np.einsum(subscripts, x, y, optimize=True))
    if "pytblis" in peers:
        calls["pytblis"] = lambda: peers["pytblis"].contract(subscripts, x, y)
    if cupy := peers.get("CuPy"):
        calls["CuPy"] = lambda: cupy.ascontiguousarray(cupy.einsum(subscripts, x, y))
    if cutensor := peers.get("cuTENSOR"):
        left, right, result = subscripts.replace("->", ",").split(",")
        extents = dict(zip(left + right, x.shape + y.shape, strict=True))
        modes = [cutensor.create_mode(*term) for term in (left, right, result)]
        fresh = partial(cupy.empty, [extents[index] for index in result], x.dtype)
        calls["cuTENSOR"] = lambda: cutensor.contraction(
            1, x, modes[0], y, modes[1], 0, fresh(), modes[2]
        )
    return calls


def operands(
    machine: Machine, row: Row, subscripts: str, extents: Mapping[str, int]
) -> list[torch.Tensor]:
    """Random factors for a contraction, whose work is noted in ``row``."""
    shapes = Shape(subscripts, extents).shapes
    factors = [machine.random(shape, row.dtype) for shape in shapes[:2]]
    row.flops = flops_per_term(row.dtype) * prod(extents.values())
    row.traffic = sum(map(prod, shapes)) * factors[0].itemsize
    return factors


def set_roof(machine: Machine, row: Row) -> None:
    gemm_rate, copy_rate = rates(machine, row.dtype, row.section)
    row.limit, row.limit_name = max(row.flops / gemm_rate, row.traffic / copy_rate), "Roof"


def gemm(machine: Machine) -> Iterator[Case]:
    aims = (Aim("peer", "mean", 0.99 if machine.on_gpu else 0.98, 1),)
    sizes = machine.choose((1024, 1535, 2048), (2048, 3071, 4096), (4096, 6143, 8192))
    for dtype in machine.types(TUNED):
        for n in sizes if dtype == "float64" or machine.asked_types else sizes[:1]:
            n = machine.extent(n, 2)
            yield Case("Dense GEMM", f"n = {n}", dtype, partial(_gemm, machine, n), aims)


def _gemm(machine: Machine, n: int, row: Row) -> None:
    a, b = operands(machine, row, "ik,kj->ij", dict.fromkeys("ijk", n))
    c = machine.empty((n, n), row.dtype)
    A, B, C = map(machine.shared, (a, b, c))

    def ours() -> None:
        C["i,j"] = A["i,k"] * B["k,j"]

    race(machine, row, {OURS: ours, **gemm_calls(machine, a, b, c)}, out=c)


def ladder(machine: Machine) -> Iterator[Case]:
    occupied, virtual = (
        machine.extent(n, 4) for n in machine.choose((16, 80), (16, 80), (40, 200))
    )
    extents = dict.fromkeys("ij", occupied) | dict.fromkeys("abcd", virtual)
    for dtype in machine.types():
        name, aims = f"{occupied} occupied, {virtual} virtual", (Aim("limit", "each", 0.95, 0.99),)
        yield Case("Ladder", name, dtype, partial(_ladder, machine, extents), aims)


def _ladder(machine: Machine, extents: Mapping[str, int], row: Row) -> None:
    amplitudes, integrals = operands(machine, row, "ijcd,abcd->ijab", extents)
    r = torch.empty_like(amplitudes)
    t, V, R = map(machine.shared, (amplitudes, integrals, r))

    def ours() -> None:
        R["i,j,a,b"] = t["i,j,c,d"] * V["a,b,c,d"]

    # No peer can do better than the one GEMM that this term is.
    a, b, c = (x.flatten(2).flatten(0, 1) for x in (amplitudes, integrals, r))
    contestants = {OURS: ours, **gemm_calls(machine, a, b.T, c)}
    race(machine, row, contestants, gemm_limit(machine, row.dtype, row.flops), out=r)


def tccg_case(machine: Machine, name: str, dtype: str, less: int = 0) -> tuple[str, dict[str, int]]:
    """The row-major subscripts of a TCCG case, and its extents."""
    terms = name.split("-")
    elements = (200 if machine.on_gpu else 32) * 2**20 / np.dtype(dtype).itemsize / machine.shrink
    mean = round(elements ** (1 / max(map(len, terms))), 9)
    contiguous = {term[0] for term in terms}
    extents = {
        index: (24 * ceil(mean / 24) if index in contiguous else 4 * max(1, round(mean / 4))) - less
        for index in "".join(terms)
    }
    c, a, b = (term[::-1] for term in terms)
    return f"{a},{b}->{c}", extents


def tccg(machine: Machine) -> Iterator[Case]:
    for dtype in machine.types(TUNED):
        if dtype != "float64":
            aims = (Aim("peer", "mean", 1.2, 2),)
        elif machine.on_gpu:
            aims = (Aim("peer", "mean", 2), Aim("peer", "worst", 0.9))
        else:
            aims = (Aim("peer", "mean", 1.5, 2), Aim("peer", "worst", 0.9))
        sections = (
            ("TCCG", "TCCG less one") if dtype == "float64" or machine.asked_types else ("TCCG",)
        )
        for less, section in enumerate(sections):
            share = Aim("limit", "mean", 0.6, 0.85) if less else Aim("limit", "mean", 0.82, 0.9)
            own = (share, *aims) if machine.on_gpu and dtype == "float64" else aims
            for name in TCCG:
                case = machine, *tccg_case(machine, name, dtype, less)
                measure, precompile = partial(_contraction, *case), partial(prepare, *case, dtype)
                yield Case(section, name, dtype, measure, own, precompile)


def prepare(machine: Machine, subscripts: str, extents: Mapping[str, int], dtype: str) -> None:
    """Compile a contraction's kernels."""
    factors = (machine.empty(shape, dtype) for shape in Shape(subscripts, extents).shapes[:2])
    tw.explain(subscripts, *map(machine.shared, factors))


def _contraction(machine: Machine, subscripts: str, extents: Mapping[str, int], row: Row) -> None:
    factors = operands(machine, row, subscripts, extents)
    set_roof(machine, row)
    race(machine, row, einsum_calls(machine, subscripts, *factors))


def bmk(machine: Machine) -> Iterator[Case]:
    shapes = list(BMK) if machine.on_gpu else list(BMK)[:1]
    for dtype in machine.types(["bfloat16"], among=HALVES):
        for deterministic in (True, False) if machine.on_gpu else (True,):
            for b, m, n, k in shapes:
                copying, target, goal = BMK[b, m, n, k]
                aimed = machine.on_gpu and deterministic
                aims = (Aim("limit", "each", copying / target, copying / goal),) if aimed else ()
                extents = {"b": machine.extent(b, 1), "m": m, "n": n, "k": k}
                section = "bmk,bnk->mn" if deterministic else "bmk,bnk->mn with atomics"
                name = ", ".join(map(str, extents.values()))
                yield Case(
                    section, name, dtype, partial(_bmk, machine, extents, deterministic), aims
                )


def _bmk(machine: Machine, extents: Mapping[str, int], deterministic: bool, row: Row) -> None:
    subscripts = "bmk,bnk->mn"
    a, b = operands(machine, row, subscripts, extents)
    row.flops, row.traffic = 0, a.nbytes + b.nbytes
    A, B = machine.shared(a), machine.shared(b)
    contestants: dict[str, Call] = {OURS: partial(tw.einsum, subscripts, A, B, dtype="float32")}
    if machine.on_gpu:
        product = partial(torch.mm, out_dtype=torch.float32)
        contestants["PyTorch"] = lambda: product(*_as_matrices(a, b))
        contestants["PyTorch bmm + sum"] = lambda: torch.bmm(a, b.mT, out_dtype=torch.float32).sum(
            0
        )
    else:
        contestants["PyTorch"] = lambda: torch.einsum(subscripts, a.float(), b.float()).contiguous()
    expected = torch.mm(*(x.float() for x in _as_matrices(a, b)))
    with tw.options(deterministic=deterministic):
        limit = copy_limit(machine, row.traffic)
        # Tensor cores truncate as they add, and these sums have millions of terms.
        race(machine, row, contestants, limit, expected=expected, tolerance=1e-2, rounds=2)


def _as_matrices(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return a.transpose(0, 1).flatten(1), b.transpose(0, 1).flatten(1).T
