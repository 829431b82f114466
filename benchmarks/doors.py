"""Each way into the library, on a new layout (cold) and on a known one (warm), on one thread.

Dense arrays have three axes with extents from 2 to 32, and stand beside NumPy. Charged ones are
sites of a matrix product state with U(1) and a bond of about 32, beside TeNPy's np_conserved.
A time is the geometric mean over the layouts. Each door has layouts of its own, and two more
beforehand load its kernels. With ``--device``, the peers stay on the CPU.
"""

import argparse
import re
import sys
import time
from statistics import geometric_mean

from benchmarks.__main__ import give_peers_their_best, positive
from benchmarks.report import quantity, table

give_peers_their_best(threads=1)

import numpy as np  # noqa: E402
import tenpy.linalg.np_conserved as npc  # noqa: E402
from tenpy.linalg.truncation import svd_theta  # noqa: E402

import tilewise as tw  # noqa: E402


def assigned(names, expression):
    result = tw.Array()
    result[names] = expression
    return result


def both(door):
    return lambda *x: door(tw, *x), lambda *x: door(np, *x)


def peer_svd(A, _):
    matrix = A.combine_legs([0, 1], qconj=1)
    U, s, *_ = svd_theta(matrix, {"chi_max": 16, "svd_min": None, "trunc_cut": None})
    U.split_legs(0)
    return np.sort(s / s.max())


def our_svd(A, _):
    s = tw.linalg.svd(A, rows=(0, 1), max_rank=16).s.to_numpy()
    return np.sort(s / s.max())


def peer_qr(A, _):
    Q, R = npc.qr(A.combine_legs([0, 1], qconj=1))
    Q.split_legs(0)
    return R


# Each door takes A[a,s,b] and B[b,t,c]. Dense ones also get a matrix M[b,c] and a symmetric S[b,b].
DENSE = {
    "expression": (
        lambda A, B, *_: assigned("a,s,t,c", A["a,s,b"] * B["b,t,c"]),
        lambda A, B, *_: np.einsum("asb,btc->astc", A, B, optimize=True),
    ),
    "einsum of three": both(
        lambda xp, A, B, M, S: xp.einsum("asb,bd,dc->asc", A, S, M, optimize=True)
    ),
    "tensordot": both(lambda xp, A, B, *_: xp.tensordot(A, B, 1)),
    "@": both(lambda xp, A, B, M, S: S @ M),
    "2*A + A": both(lambda xp, A, *_: 2 * A + A),
    "exp": both(lambda xp, A, *_: np.exp(A)),
    "sum over an axis": both(lambda xp, A, *_: A.sum(axis=1)),
    "norm": both(lambda xp, A, *_: xp.linalg.norm(A)),
    "slice": both(lambda xp, A, *_: A[1:, :, :-1]),
    "transposed copy": both(lambda xp, A, *_: A.transpose(2, 0, 1).copy()),
    "reshape": both(lambda xp, A, *_: A.reshape(-1, A.shape[2])),
    "take": both(lambda xp, A, *_: xp.take(A, [1, 0], axis=2)),
    "zeros": both(lambda xp, A, *_: xp.zeros(A.shape[::-1])),
    "qr": (
        lambda A, B, M, S: tw.linalg.qr(M, mode="economic")[1],
        lambda A, B, M, S: np.linalg.qr(M)[1],
    ),
    "svd": both(lambda xp, A, B, M, S: xp.linalg.svd(M, full_matrices=False)[1]),
    "eigh": both(lambda xp, A, B, M, S: xp.linalg.eigh(S)[0]),
}
CHARGED = {
    "tensordot": (lambda A, B: tw.tensordot(A, B, 1), lambda A, B: npc.tensordot(A, B, 1)),
    "with a conjugate": (
        lambda A, _: assigned("b,c", A["a,s,b"].conj() * A["a,s,c"]),
        lambda A, _: npc.tensordot(A.conj(), A, ((0, 1), (0, 1))),
    ),
    "2*A + A": (lambda A, _: 2 * A + A,) * 2,
    "norm": (lambda A, _: tw.linalg.norm(A), lambda A, _: npc.norm(A)),
    "transposed copy": (
        lambda A, _: A.transpose(2, 0, 1).copy(),
        lambda A, _: A.transpose([2, 0, 1]),
    ),
    "fuse_axes": (lambda A, _: tw.fuse_axes(A, (0, 1)), lambda A, _: A.combine_legs([0, 1])),
    "ones": (
        lambda A, _: tw.ones(A.shape[::-1], tiles=A.axes[::-1], rule=tw.Rule((-1, 1, 1))),
        lambda A, _: npc.Array.from_func(np.ones, A.legs[::-1]),
    ),
    "qr": (lambda A, _: tw.linalg.qr(A, rows=(0, 1))[1], peer_qr),
    "truncated svd": (our_svd, peer_svd),
}
TARGETS = {
    "dense tensordot": 0.33,
    "dense qr": 0.33,
    "charged tensordot": 2,
    "charged truncated svd": 2,
}


def dense(rng, n):
    (a, s, t, c), b = rng.integers(2, 33, 4).tolist(), 2 + 12 * n % 31  # so that no S repeats
    S = rng.normal(size=(b, b))
    arrays = [*(rng.normal(size=shape) for shape in ((a, s, b), (b, t, c), (b, c))), S + S.T]
    return [tw.asarray(x.copy()) for x in arrays], arrays


def charged(rng, _):
    spin, info = ([1, 1], [-1, 1]), npc.ChargeInfo([1])
    # Five and six sectors in turn, with the largest in the middle.
    bonds = [
        ((1 + rng.multinomial(32 - n, shares / shares.sum())).tolist(), [*range(1 - n, n, 2)])
        for n in (5, 6, 5)
        for shares in [np.hanning(n + 2)[1:-1]]
    ]
    ours, peers = [], []
    for sides in (bonds[0], spin, bonds[1]), (bonds[1], spin, bonds[2]):
        legs = [
            npc.LegCharge.from_qind(info, np.cumsum([0, *sizes]), np.c_[charges], sign)
            for (sizes, charges), sign in zip(sides, (1, 1, -1), strict=True)
        ]
        peers.append(npc.Array.from_func(rng.standard_normal, legs, shape_kw="size"))
        axes = [tw.Axis(sizes, charges=charges) for sizes, charges in sides]
        ours.append(tw.asarray(peers[-1].to_ndarray(), tiles=axes, rule=tw.Rule((1, 1, -1))))
    return ours, peers


def _seconds(door, case, waits=False):
    start = time.perf_counter()
    door(*case)
    if waits:
        tw.synchronize()
    return time.perf_counter() - start


def _size(result):
    """The same for every order and gauge."""
    if isinstance(result, tw.Array):
        return np.linalg.norm(result.to_numpy())
    return np.linalg.norm(result.to_ndarray() if isinstance(result, npc.Array) else result)


def measure(doors, cases, on_card):
    """Our cold and warm time, and the peer's."""
    ours, peer = doors
    cold = [_seconds(ours, mine, on_card) for mine, _ in cases]
    theirs = [_seconds(peer, other) for _, other in cases]
    warm = [min(_seconds(ours, mine, on_card) for _ in range(2)) for mine, _ in cases]
    for mine, other in cases:
        if not np.isclose(_size(ours(*mine)), _size(peer(*other)), 1e-10):
            raise AssertionError("the results differ")
    return [geometric_mean(times[2:]) for times in (cold, warm, theirs)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.doors", description=__doc__)
    parser.add_argument("--cases", type=re.compile, default="", help='a regex, such as "dense qr"')
    parser.add_argument("--count", type=positive, default=29, help="layouts for each door")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    tw.configure(threads=1, device=arguments.device)
    on_card = arguments.device != "cpu"
    rng, rows = np.random.default_rng(arguments.seed), []
    for draw, doors in (dense, DENSE), (charged, CHARGED):
        for name, pair in doors.items():
            if arguments.cases.search(title := f"{draw.__name__} {name}"):
                cases = [draw(rng, n) for n in range(arguments.count + 2)]
                cold, warm, peer = measure(pair, cases, on_card)
                target = "" if on_card else str(TARGETS.get(title, ""))
                ratios = f"{peer / cold:.2f}", target, f"{peer / warm:.2f}"
                rows.append([title, *(quantity(t, "s") for t in (cold, warm, peer)), *ratios])
    print(table(["Door", "Cold", "Warm", "Peer", "Peer ÷ cold", "Target", "Peer ÷ warm"], rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
